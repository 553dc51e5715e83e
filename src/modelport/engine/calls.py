"""Serve a worker's calls to other models, and its questions to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from modelport.core import frames
from modelport.core.errors import Code, ServingError
from modelport.core.frames import Frame, Tag
from modelport.core.messages import Request, Response
from modelport.core.tensor import Buffer
from modelport.engine.job import Job

if TYPE_CHECKING:
    from modelport.engine.instance import Instance
    from modelport.engine.model import Model


@dataclass(frozen=True)
class Services:
    find: Callable[[str, int | None], "Model"]
    questions: Mapping[str, Callable[..., object]]


class Calls:
    """The open calls of one instance."""

    def __init__(self, instance: "Instance", services: Services) -> None:
        self._instance = instance
        self._services = services
        self.open: dict[int, Job] = {}

    def receive(self, frame: Frame) -> None:
        tag, body, buffers = frame
        if tag == Tag.CALL:
            (request,) = frames.unpack_requests(body[3], buffers)
            key = request.key
            try:
                self._call(key, body[0], body[1], body[2], request)
            except ServingError as error:
                self._respond(key, Response(error=error))
        elif tag == Tag.ASK:
            self._ask(*body)
        elif tag == Tag.CREDIT and body[0] in self.open:
            self.open[body[0]].acknowledge(body[1])
        elif tag == Tag.CANCEL and body in self.open:
            self.open[body].cancel()
            self._respond(
                body, Response(error=ServingError("the call was cancelled", Code.CANCELLED))
            )

    def cancel_all(self) -> None:
        while self.open:
            self.open.popitem()[1].cancel()

    def _call(
        self, key: int, name: str, version: int | None, stream: bool, request: Request
    ) -> None:
        caller = self._instance
        target = self._services.find(name, version)
        if target.spec.streams and not stream:
            raise ServingError("it is decoupled; call it with decoupled=True").about(name)
        if caller.batch is not None and _all_wait_for(target, {caller}):
            raise ServingError(
                f"every instance of it is waiting for `{caller.launch.name}`, which is calling it; "
                "raise `count` in its instance_group",
                Code.UNAVAILABLE,
            ).about(name)
        self.open[key] = target.submit(request, partial(self._respond, key))
        for job in caller.held.values():  # we cannot tell which of them made the call
            job.repeatable = False

    def _respond(self, key: int, response: Response) -> None:
        if response.final:
            self.open.pop(key, None)
        buffers: list[Buffer] = []
        self._instance.link.send(Tag.PART, (key, frames.pack_response(response, buffers)), buffers)

    def _ask(self, key: int | None, question: str, arguments: tuple[object, ...]) -> None:
        value, problem = None, None
        try:
            value = self._services.questions[question](*arguments)
        except ServingError as error:
            problem = error.message
        if key is not None:
            self._instance.link.send(Tag.ANSWER, (key, value, problem))


def _all_wait_for(model: "Model", stuck: set["Instance"]) -> bool:
    """Whether no instance of `model` can come free before those in `stuck` do."""
    return len(model.instances) == model.size and all(_waits_for(i, stuck) for i in model.instances)


def _waits_for(instance: "Instance", stuck: set["Instance"]) -> bool:
    if instance in stuck:
        return True
    stuck = stuck | {instance}
    return instance.batch is not None and any(
        _all_wait_for(job.model, stuck)
        if job.instance is None
        else job in (job.instance.batch or ()) and _waits_for(job.instance, stuck)
        for job in instance.calls.open.values()
    )

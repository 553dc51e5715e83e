"""A request that a front has read, on its way to the engine and back. Both ends are here."""

import pickle
from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import Any

from modelport.core import mlserver_terms
from modelport.core.errors import retrying
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.trace_context import TraceContext
from modelport.core.versions import Version
from modelport.engine.engine import Engine
from modelport.engine.scheduling.job import Deliver, Job
from modelport.ipc import frames
from modelport.server.frontends.channel import Channel
from modelport.transport.failures import public

Wanted = tuple[str, Version | None]  # a model's name, and its version if the caller gave one


class RemoteEngine:
    """In the front, it stands for the engine, but only for requests to a model that it `has`.

    A spec serves to read a request and to write its answer. The engine looks the model up afresh.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.open: dict[int, Deliver] = {}
        self._models: dict[Wanted, _Model] = {}  # stale ones too: a helper may be reading for one
        self._fresh: set[Wanted] = set()
        channel.on("model", self._learn)
        channel.on("changed", self._forget)
        channel.on("response", self._respond)

    def has(self, wanted: Wanted) -> bool:
        """If not, it may the next time."""
        if wanted in self._fresh:
            return True
        self.channel.send("describe", wanted)
        return False

    def model(self, name: str, version: Version | None) -> "_Model":
        return self._models[name, version]

    def knows(self, name: str) -> bool:
        return (name, None) in self._fresh

    def _learn(self, wanted: Wanted, spec: bytes) -> None:
        self._models[wanted] = _Model(self, wanted, pickle.loads(spec))
        self._fresh.add(wanted)

    def _forget(self, name: str) -> None:
        self._fresh = {wanted for wanted in self._fresh if wanted[0] != name}

    def _respond(self, key: int, packed: Any, version: int | None) -> None:
        response = frames.unpack_response(packed, self.channel.incoming)
        response.version = version
        if deliver := self.open.pop(key, None) if response.final else self.open.get(key):
            deliver(response)


class _Model:
    def __init__(self, directory: RemoteEngine, wanted: Wanted, spec: ModelSpec) -> None:
        self._directory, self._wanted, self.spec = directory, wanted, spec

    def submit(self, request: Request, deliver: Deliver) -> "_Job":
        """What the engine refuses comes as a response."""
        channel = self._directory.channel
        key = next(channel.keys)
        self._directory.open[key] = deliver
        packed = frames.pack_requests([request], channel.outgoing)
        origin = request.trace_context and tuple(request.trace_context)
        channel.send("submit", key, self._wanted, packed, request.deadline, origin)
        return _Job(self._directory, key)


class _Job:
    __slots__ = ("_directory", "_key")

    def __init__(self, directory: RemoteEngine, key: int) -> None:
        self._directory, self._key = directory, key

    def cancel(self) -> None:
        if self._directory.open.pop(self._key, None) is not None:
            self._directory.channel.send("cancel", self._key)

    def acknowledge(self, count: int = 1) -> None:
        if self._key in self._directory.open:
            self._directory.channel.send("acknowledge", self._key, count)


class JobReceiver:
    """In the main process, for one front."""

    def __init__(self, channel: Channel, engine: Engine) -> None:
        self._channel, self._engine = channel, engine
        self._jobs: dict[int, Job] = {}
        self._waiting: dict[int, Callable[[], None]] = {}  # for their models: what withdraws each
        channel.on("describe", self._describe)
        channel.on("submit", self._unpack)
        channel.on("cancel", self._cancel)
        channel.on("acknowledge", self._acknowledge)
        channel.on_close(self._cancel_all)

    def _describe(self, wanted: Wanted) -> None:
        if (spec := self._engine.serving(*wanted)) is not None:
            self._channel.send("model", wanted, pickle.dumps(spec))

    def _unpack(self, key: int, wanted: Wanted, packed: Any, deadline: int, origin: Any) -> None:
        (request,) = frames.unpack_requests(packed, self._channel.incoming)
        request.deadline, request.trace_context = deadline, origin and TraceContext(*origin)
        retrying(partial(self._submit, key, wanted, request), partial(setitem, self._waiting, key))

    def _submit(self, key: int, wanted: Wanted, request: Request) -> None:
        self._waiting.pop(key, None)
        try:
            model = self._engine.model(*wanted)
            deliver: Deliver = partial(self._deliver, key, model.spec.version)
            if model.spec.traits.mlserver:
                deliver = partial(_name_version, mlserver_terms.version_name(model.spec), deliver)
            self._jobs[key] = model.submit(request, deliver)
        except Exception as error:
            self._deliver(key, None, Response(error=public(error)))

    def _deliver(self, key: int, version: int | None, response: Response) -> None:
        if response.final:
            self._jobs.pop(key, None)
        packed = frames.pack_response(response, self._channel.outgoing)
        self._channel.send("response", key, packed, response.version or version)

    def _acknowledge(self, key: int, count: int) -> None:
        if key in self._jobs:
            self._jobs[key].acknowledge(count)

    def _cancel(self, key: int) -> None:
        if key in self._jobs:
            self._jobs.pop(key).cancel()
        elif key in self._waiting:
            self._waiting.pop(key)()

    def _cancel_all(self) -> None:
        for key in [*self._jobs, *self._waiting]:
            self._cancel(key)


def _name_version(name: str, deliver: Deliver, response: Response) -> None:
    """A version's number does not tell the front its name, which a new load may have changed."""
    response.parameters = {**(response.parameters or {}), mlserver_terms.RESPONDER: name}
    deliver(response)

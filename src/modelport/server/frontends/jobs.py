"""Carry a decoded request from a front end to the engine, and back. Both sides are here."""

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
from modelport.system.children import Channel
from modelport.transport.failures import public

ModelKey = tuple[str, Version | None]  # a model's name, and its version if the client gave one


class RemoteEngine:
    """A front end's `ModelFinder`, for requests to a model that it `has`.

    A spec serves to read a request and to write its response. The engine finds the model anew.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.open: dict[int, Deliver] = {}
        self._models: dict[ModelKey, _Model] = {}  # stale ones too: a body may be waiting for one
        self._fresh: set[ModelKey] = set()
        channel.on("model", self._store)
        channel.on("changed", self._invalidate)
        channel.on("response", self._respond)

    def has(self, model_key: ModelKey) -> bool:
        """Whether the model's spec is current here. If not, it is fetched for the next time."""
        if model_key in self._fresh:
            return True
        self.channel.send("describe", model_key)
        return False

    def model(self, name: str, version: Version | None) -> "_Model":
        return self._models[name, version]

    def knows(self, name: str) -> bool:
        return (name, None) in self._fresh

    def _store(self, model_key: ModelKey, spec: bytes) -> None:
        self._models[model_key] = _Model(self, model_key, pickle.loads(spec))
        self._fresh.add(model_key)

    def _invalidate(self, name: str) -> None:
        self._fresh = {model_key for model_key in self._fresh if model_key[0] != name}

    def _respond(self, key: int, packed: Any, version: int | None) -> None:
        response = frames.unpack_response(packed, self.channel.incoming)
        response.version = version
        if deliver := self.open.pop(key, None) if response.final else self.open.get(key):
            deliver(response)


class _Model:
    def __init__(self, engine: RemoteEngine, model_key: ModelKey, spec: ModelSpec) -> None:
        self._engine, self._model_key, self.spec = engine, model_key, spec

    def submit(self, request: Request, deliver: Deliver) -> "_Job":
        """Send a request to the engine, whose errors come back as responses."""
        channel = self._engine.channel
        key = next(channel.keys)
        self._engine.open[key] = deliver
        packed = frames.pack_requests([request], channel.outgoing)
        trace = request.trace_context and tuple(request.trace_context)
        channel.send("submit", key, self._model_key, packed, request.deadline, trace)
        return _Job(self._engine, key)


class _Job:
    __slots__ = ("_engine", "_key")

    def __init__(self, engine: RemoteEngine, key: int) -> None:
        self._engine, self._key = engine, key

    def cancel(self) -> None:
        if self._engine.open.pop(self._key, None) is not None:
            self._engine.channel.send("cancel", self._key)

    def acknowledge(self, count: int = 1) -> None:
        if self._key in self._engine.open:
            self._engine.channel.send("acknowledge", self._key, count)


class JobReceiver:
    """The main process's side, which submits the requests of one front end."""

    def __init__(self, channel: Channel, engine: Engine) -> None:
        self._channel, self._engine = channel, engine
        self._jobs: dict[int, Job] = {}
        self._waiting: dict[int, Callable[[], None]] = {}  # for a load, with what cancels each
        channel.on("describe", self._describe)
        channel.on("submit", self._unpack)
        channel.on("cancel", self._cancel)
        channel.on("acknowledge", self._acknowledge)
        channel.on_close(self._cancel_all)

    def _describe(self, model_key: ModelKey) -> None:
        if (spec := self._engine.serving(*model_key)) is not None:
            self._channel.send("model", model_key, pickle.dumps(spec))

    def _unpack(
        self, key: int, model_key: ModelKey, packed: Any, deadline: int, trace: Any
    ) -> None:
        (request,) = frames.unpack_requests(packed, self._channel.incoming)
        request.deadline, request.trace_context = deadline, trace and TraceContext(*trace)
        retrying(
            partial(self._submit, key, model_key, request), partial(setitem, self._waiting, key)
        )

    def _submit(self, key: int, model_key: ModelKey, request: Request) -> None:
        self._waiting.pop(key, None)
        try:
            model = self._engine.model(*model_key)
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
    """Add the version's name, which a load may change, so the front end cannot look it up."""
    response.parameters = {**(response.parameters or {}), mlserver_terms.RESPONDER: name}
    deliver(response)

"""One request's way through an ensemble. Each step starts as soon as its inputs are there."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from modelport.core.errors import Code, Reason, ServingError
from modelport.core.messages import Request, Response
from modelport.core.reorder_buffer import ReorderBuffer
from modelport.core.spec import ModelSpec, TensorSpec, fits
from modelport.core.tensor import Tensor
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.model import ModelVersion
from modelport.formats.triton.ensembles import Graph, Level, Plan, Stage
from modelport.ipc.frames import STREAM_WINDOW
from modelport.system import clock

Values = dict[str, Tensor | None]  # None for a tensor that its source left out


class _Ensemble(Protocol):
    spec: ModelSpec
    graph: Graph
    steps: Sequence[ModelVersion]
    steps_without_backpressure: set[int]

    def emit(self, job: Job, response: Response) -> None: ...


@dataclass(eq=False)
class _Scope:
    """The work for the request itself, or for one response of a decoupled step."""

    level: Level
    stage: Stage
    todo: dict[int, int]  # the steps that have not started, and how many tensors each lacks
    unread: dict[str, int]  # for each transient tensor, the steps that have yet to finish with it
    parent: "_Scope | None" = None
    source: Job | None = None  # the decoupled step, which gets credit once this is passed on
    open: int = 0  # its steps that run, and its inner scopes
    values: Values = field(default_factory=dict)
    ready: deque[int] = field(default_factory=deque)

    def put(self, values: Values) -> None:
        """These tensors have been made. One that nothing will read is not kept."""
        for name, tensor in values.items():
            if self.unread.get(name) != 0:
                self.values[name] = tensor
            for number in self.stage.readers.get(name, ()):
                self.todo[number] -= 1
                if not self.todo[number]:
                    self.ready.append(number)

    def finish(self, number: int) -> None:
        """The step will not run again. Drop the tensors of which it was the last reader."""
        for name in self.stage.waits[number]:
            if name in self.unread:
                self.unread[name] -= 1
                if not self.unread[name]:
                    del self.values[name]


class EnsembleRun:
    """One request to an ensemble. A decoupled step stays at most a window ahead of its reader."""

    def __init__(self, ensemble: _Ensemble, job: Job, plan: Plan) -> None:
        self._ensemble = ensemble
        self._job = job
        self._plan = plan
        self._has_rows = ensemble.graph.has_rows
        self.jobs: dict[Job, int] = {}  # the steps that run now, with their numbers
        self._timers: dict[Job, clock.Timer] = {}
        self._scopes: set[_Scope] = set()
        self._line = ReorderBuffer[_Scope, None](self._pass_on)
        self._ready: list[Response] = []
        self._owed: deque[Job] = deque()
        self._unread = 0
        self._done = False

    def start(self) -> None:
        """Submit the first steps, or raise if one is rejected. It delivers nothing."""
        values: Values = dict.fromkeys(self._ensemble.spec.inputs or ())
        values |= {tensor.name: tensor for tensor in self._job.request.inputs}
        try:
            self._open((), values, None, None)
        except ServingError:
            self.cancel()
            raise

    def cancel(self) -> None:
        jobs, self.jobs = self.jobs, {}
        for job in jobs:
            job.cancel()
        while self._timers:
            self._timers.popitem()[1].cancel()
        while self._scopes:
            self._scopes.pop().values.clear()

    def taken(self, count: int) -> None:
        self._unread -= count
        while self._owed and self._unread < STREAM_WINDOW:
            self._owed.popleft().acknowledge()

    def later(self) -> Iterator[ModelVersion]:
        """The steps that have yet to start."""
        return (self._ensemble.steps[number] for scope in self._scopes for number in scope.todo)

    def flush(self) -> None:
        ready, self._ready = self._ready, []
        if self._done:
            ready = ready or [Response()]
            ready[-1].final = True
        self._unread += len(ready)
        for response in ready:
            self._ensemble.emit(self._job, response)
        self.taken(0)

    def _open(
        self, level: Level, values: Values, parent: _Scope | None, source: Job | None
    ) -> None:
        stage = self._plan.stages.get(level) or Stage({}, {}, {})
        todo = {number: len(names) for number, names in stage.waits.items()}
        scope = _Scope(level, stage, todo, dict(stage.transient), parent, source)
        scope.ready.extend(number for number, lacking in todo.items() if not lacking)
        scope.put(values)
        self._scopes.add(scope)
        if parent is not None:
            parent.open += 1
        if level == self._plan.level:
            self._line.join(scope)
        self._advance(scope)

    def _advance(self, scope: _Scope) -> None:
        while scope.ready:
            del scope.todo[number := scope.ready.popleft()]
            self._start_step(scope, number)
        if not scope.open:
            self._scopes.discard(scope)
            self._line.put(scope, None)

    def _pass_on(self, scope: _Scope, _: None) -> None:
        """The scope's work is done, and so is that of the responses before it."""
        spec = self._ensemble.spec
        if scope.level == self._plan.level:
            outputs = [
                _adapt(tensor, self._has_rows[name], name, spec)
                for name in self._plan.outputs
                if (tensor := scope.values.get(name)) is not None
            ]
            if outputs or not spec.streams:
                self._ready.append(Response(outputs, final=False))
        if scope.source is not None:
            self._owed.append(scope.source)
        if scope.parent is None:
            self._done = True
        else:
            self._leave(scope.parent)

    def _leave(self, scope: _Scope) -> None:
        scope.open -= 1
        self._advance(scope)

    def _start_step(self, scope: _Scope, number: int, tried: int = 0) -> None:
        step, model = self._ensemble.graph.steps[number], self._ensemble.steps[number]
        inputs = [
            _adapt(tensor, self._has_rows[name], key, model.spec)
            for key, name in step.reads.items()
            if (tensor := scope.values[name]) is not None
        ]
        if scope.level and _lacks_inputs(inputs, model.spec):  # a stream's response may be partial
            scope.put(dict.fromkeys(step.writes.values()))
            scope.finish(number)
            return
        if model.down is not None:
            raise ServingError(model.down, Code.UNAVAILABLE).about(step.model)
        outer = self._job.request
        request = Request(inputs, outer.id, outer.parameters, tuple(step.writes))
        request.deadline, request.trace_context = outer.deadline, outer.trace_context
        job: Job = model.submit(request, lambda reply: self._receive(scope, job, tried, reply))
        self.jobs[job] = number
        scope.open += 1
        if step.timeout:
            self._timers[job] = clock.Timer(step.timeout, partial(self._overrun, scope, job, tried))

    def _overrun(self, scope: _Scope, job: Job, tried: int) -> None:
        step = self._ensemble.graph.steps[self.jobs[job]]
        job.cancel()
        message = f"it did not respond within {step.timeout:g} s"
        late = ServingError(message, Code.DEADLINE_EXCEEDED, reason=Reason.EXECUTION_TIMEOUT)
        self._receive(scope, job, tried, Response(error=late.about(step.model)))

    def _receive(self, scope: _Scope, job: Job, tried: int, response: Response) -> None:
        number = self.jobs.pop(job) if response.final else self.jobs[job]
        if self._timers and job in self._timers:
            self._timers.pop(job).cancel()
        try:
            if response.error is not None:
                if tried == self._ensemble.graph.steps[number].retries:
                    raise response.error
                self._start_step(scope, number, tried + 1)
                scope.open -= 1
                return
            made = {tensor.name: tensor for tensor in response.outputs or ()}
            writes = self._ensemble.graph.steps[number].writes
            values: Values = {name: made.get(key) for key, name in writes.items()}
            if not job.model.spec.streams:
                scope.put(values)
            elif made:
                source = None if number in self._ensemble.steps_without_backpressure else job
                self._open((*scope.level, number), scope.values | values, scope, source)
                if source is None:
                    job.acknowledge()
            else:
                job.acknowledge()
            if response.final:
                scope.finish(number)
                self._leave(scope)
        except ServingError as error:
            self.cancel()
            self._done = True
            self._ready.append(Response(error=error.about(self._ensemble.spec.name)))
        self.flush()


def _lacks_inputs(inputs: list[Tensor], spec: ModelSpec) -> bool:
    required = {tensor.name for tensor in (spec.inputs or {}).values() if not tensor.optional}
    return not inputs or not required <= {tensor.name for tensor in inputs}


def _adapt(tensor: Tensor, has_rows: bool, name: str, spec: ModelSpec) -> Tensor:
    """As in Triton, a single row passes between a model that batches and one that does not."""
    declared = (spec.inputs or {}).get(name) or (spec.outputs or {}).get(name) or TensorSpec(name)
    shape = tensor.shape
    if declared.dims is not None and has_rows != spec.batched:
        if spec.batched and fits(shape, declared.dims):
            shape = (1, *shape)
        elif not spec.batched and shape[:1] == (1,) and fits(shape[1:], declared.dims):
            shape = shape[1:]
    return Tensor(name, tensor.datatype, shape, tensor.data)

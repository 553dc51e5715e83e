"""Which sequence has which slot, and which of its steps runs next. It has no clock."""

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from modelport.core.errors import ServingError, clip
from modelport.core.tensor import Tensor
from modelport.engine.limits import QueueLimits
from modelport.engine.scheduling.batcher import Batcher
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.sequence import controls
from modelport.engine.scheduling.sequence.controls import SequenceId
from modelport.formats.triton.sequences import SequenceSettings


class SlotBatcher:
    """The ready steps of one worker under the direct strategy, in which a sequence has a row."""

    def __init__(self, min_ready: int, delay_ns: int) -> None:
        self._min_ready = min_ready
        self._delay_ns = delay_ns
        self.jobs: dict[Job, int] = {}  # each with its row

    def take(self, now: int, draining: bool) -> list[Job | None] | int:
        """The rows up to the last that has a step, or the time at which to ask again.

        Only steps of the oldest one's batch key run. The other rows are None.
        """
        oldest = min(self.jobs, key=lambda job: job.arrived)
        due = oldest.arrived + self._delay_ns
        if len(self.jobs) < self._min_ready and now < due and not draining:
            return due
        rows = {row: job for job, row in self.jobs.items() if job.batch_key == oldest.batch_key}
        for job in rows.values():
            del self.jobs[job]
        return [rows.get(row) for row in range(max(rows) + 1)]

    def remove(self, job: Job) -> None:
        del self.jobs[job]


@dataclass(eq=False)
class Sequence:
    """The requests with one `sequence_id`."""

    id: SequenceId
    waiting: deque[Job] = field(default_factory=deque)
    current: Job | None = None  # the one step that is ready to run, or running
    slot: int | None = None  # its row times the number of instances, plus its instance
    open: bool = True  # more steps may come
    begun: bool = False  # its instance has seen a step, and may hold state
    state: dict[str, Tensor] = field(default_factory=dict)  # as inputs, by their outputs' names


@dataclass
class SequenceStep:
    """One request of a sequence."""

    sequence: Sequence
    start: bool
    end: bool
    inputs: list[Tensor]  # the client's own
    batch_key: Hashable
    wanted: tuple[str, ...] = ()  # the outputs that the client gets


def step_of(job: Job) -> SequenceStep:
    """What a job is in its sequence, from `SequenceQueue.add` on."""
    step: SequenceStep = job.step
    return step


class SequenceQueue:
    """The waiting steps of all sequences. A method that returns jobs has dropped them for good."""

    def __init__(self, rules: SequenceSettings, instances: int, limits: QueueLimits) -> None:
        self._rules = rules
        self._instances = instances
        self._limits = limits
        self.jobs: dict[Job, None] = {}  # all that wait
        self.bytes = 0
        self.live: dict[SequenceId, Sequence] = {}
        self._backlog: OrderedDict[Sequence, None] = OrderedDict()  # those that wait for a slot
        self._idle: OrderedDict[Sequence, int] = OrderedDict()  # with the time at which each ends
        self._freed: list[int] = []  # a heap of places; those from `_unused` on are free too
        self._unused = 0
        self._closed: dict[int, list[int]] = {}  # instances that take no new one, and their places
        self._next_timeout = 0
        self._own_ids = itertools.count(1)
        self._ready: list[SlotBatcher | Batcher] = [
            SlotBatcher(rules.min_ready, rules.batching.delay_ns)
            if rules.direct
            else Batcher(rules.batching, QueueLimits())
            for _ in range(instances)
        ]

    def awaits(self, id: object) -> bool:
        return isinstance(id, SequenceId) and id in self.live and self.live[id].open

    def add(self, job: Job) -> None:
        """Raises unless the job is the first step of a sequence, or the next of an open one."""
        request = job.request
        parameters = request.parameters = dict(request.parameters or {})
        if self._rules.iterative and (
            self._rules.start_is_implied or not parameters.get("sequence_id")
        ):
            parameters |= {"sequence_id": self._new_id(), "sequence_start": True}
        id, start = parameters.get("sequence_id"), bool(parameters.get("sequence_start"))
        if not id or not isinstance(id, SequenceId):
            raise ServingError(
                "it takes sequences; expected a `sequence_id` that is not 0 or empty"
            )
        controls.check_id(self._rules, id)
        if job.rows != 1:
            raise ServingError(f"the batch size is {job.rows}; expected 1 in a sequence")
        if not (start or self._rules.start_is_implied or self.awaits(id)):
            raise ServingError(
                f"sequence `{clip(id)}` was never started, or has ended or been idle too long; "
                "its first request must have the START flag, `sequence_start`"
            )
        self._limits.check(len(self.jobs), self.bytes, job.size)
        if id not in self.live:
            self.live[id] = Sequence(id)
            self._backlog[self.live[id]] = None
        sequence, end = self.live[id], bool(parameters.get("sequence_end"))
        sequence.open = not end
        job.step = SequenceStep(sequence, start, end, request.inputs, job.batch_key)
        timeout = request.number("timeout") * 1000
        job.expiry = timeout and job.arrived + timeout
        self._enqueue(job)
        sequence.waiting.append(job)
        self._idle.pop(sequence, None)
        self._promote(sequence)
        self._assign_slots()
        if job.expiry and sequence.slot is None:
            self._next_timeout = min(self._next_timeout or job.expiry, job.expiry)

    def take(self, worker: int, now: int, draining: bool) -> list[Job | None] | int:
        """The instance's next batch, which may be empty, or the time at which to ask again."""
        ready = self._ready[worker]
        taken = ready.take(now, draining) if ready.jobs else []
        if isinstance(taken, int):
            return taken
        for job in filter(None, taken):
            self._dequeue(job)
            step_of(job).sequence.begun = True
        return list(taken)

    def release(self, job: Job, again: bool, now: int) -> None:
        """The step has run. If it was rescheduled, it comes `again`, with no flags."""
        step, sequence = step_of(job), step_of(job).sequence
        if sequence.current is not job:
            return
        sequence.current = None
        if again:
            step.start = step.end = False
            parameters = (job.request.parameters or {}).items()
            job.request.parameters = {
                k: v for k, v in parameters if k not in ("sequence_start", "sequence_end")
            }
            self._enqueue(job)
            sequence.waiting.appendleft(job)
        if not sequence.waiting and (not sequence.open or self._rules.iterative):
            self.end(sequence)
        elif not sequence.waiting:
            self._idle[sequence] = now + self._rules.idle_ns
        elif step.end:  # its id was used again, for a sequence that waits its turn as any other
            self._vacate(sequence)
            self._backlog[sequence] = None
            self._assign_slots()
        else:
            self._promote(sequence)

    def end(self, sequence: Sequence) -> list[Job]:
        """A step that is running goes on; its instance takes no other batch until that is over."""
        dropped, current = list(sequence.waiting), sequence.current
        if current is not None and current in self.jobs and sequence.slot is not None:
            ready = self._ready[sequence.slot % self._instances]
            ready.remove(current)
            dropped.insert(0, current)
        for job in dropped:
            self._dequeue(job)
        sequence.waiting.clear()
        sequence.current = None
        del self.live[sequence.id]
        self._idle.pop(sequence, None)
        self._backlog.pop(sequence, None)
        self._vacate(sequence)
        self._assign_slots()
        return dropped

    def end_all_on(self, worker: int, unbegun_too: bool) -> list[Job]:
        """The instance has died, and with it what it knew of its sequences."""
        lost = [sequence for sequence in self.on_worker(worker) if sequence.begun or unbegun_too]
        return [job for sequence in lost for job in self.end(sequence)]

    def take_back(self, job: Job) -> list[Job]:
        """The step was taken, and never ran. If it was its sequence's first, that ends.

        Returns the sequence's steps, which may then be added again.
        """
        sequence = step_of(job).sequence
        return [job, *self.end(sequence)] if step_of(job).start and sequence.current is job else []

    def extend_idle(self, pause: int, now: int) -> None:
        """The server could read no request for `pause` nanoseconds, so no client was idle then."""
        for sequence, due in self._idle.items():
            self._idle[sequence] = min(due + pause, now + self._rules.idle_ns)

    def on_worker(self, worker: int) -> list[Sequence]:
        return [
            sequence
            for sequence in self.live.values()
            if sequence.slot is not None and sequence.slot % self._instances == worker
        ]

    def close(self, worker: int, closed: bool) -> None:
        """Whether the instance is to get no further sequence."""
        if closed:
            self._closed.setdefault(worker, [])
            return
        for slot in self._closed.pop(worker, ()):
            heapq.heappush(self._freed, slot)
        self._assign_slots()

    def expire(self, now: int, closing: bool) -> list[Job]:
        """End the sequences that were idle too long, or waited too long for a slot.

        While the model is `closing`, no sequence may sit idle in a slot that another waits for.
        """
        while self._idle:
            sequence, due = next(iter(self._idle.items()))
            if due > now and not (closing and self._backlog):
                break
            self.end(sequence)
        dropped = []
        if 0 < self._next_timeout <= now:
            self._next_timeout = 0
            for sequence in list(self._backlog):
                due = min((job.expiry for job in sequence.waiting if job.expiry), default=0)
                if 0 < due <= now:
                    dropped += self.end(sequence)
                elif due:
                    self._next_timeout = min(self._next_timeout or due, due)
        return dropped

    @property
    def next_expiry(self) -> int:
        """When `expire` is next due; 0 for never."""
        return min(
            filter(None, (next(iter(self._idle.values()), 0), self._next_timeout)), default=0
        )

    def _new_id(self) -> SequenceId:
        as_text = self._rules.id_input is not None and self._rules.id_input.datatype == "BYTES"
        ids = (str(number) if as_text else number for number in self._own_ids)
        return next(id for id in ids if id not in self.live)

    def _enqueue(self, job: Job) -> None:
        self.jobs[job] = None
        self.bytes += job.size

    def _dequeue(self, job: Job) -> None:
        del self.jobs[job]
        self.bytes -= job.size

    def _vacate(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            heapq.heappush(self._freed, sequence.slot)
            sequence.slot, sequence.begun = None, False

    def _assign_slots(self) -> None:
        """Lowest slot first, which spreads sequences over instances and keeps batches short."""
        while self._backlog and (self._freed or self._unused < self._rules.slots * self._instances):
            if self._freed:
                slot = heapq.heappop(self._freed)
            else:
                slot, self._unused = self._unused, self._unused + 1
            if slot % self._instances in self._closed:
                self._closed[slot % self._instances].append(slot)
                continue
            sequence = self._backlog.popitem(last=False)[0]
            sequence.slot = slot
            self._promote(sequence)

    def _promote(self, sequence: Sequence) -> None:
        """Make its next step ready, with the controls and the state as they are now."""
        if sequence.slot is None or sequence.current is not None:
            return
        job = sequence.current = sequence.waiting.popleft()
        step = step_of(job)
        if step.start:
            sequence.state = dict(self._rules.states)
        added = controls.controls(self._rules, sequence.id, step.start, step.end)
        added += sequence.state.values()
        names = {tensor.name for tensor in added}
        job.request.inputs = [*(t for t in step.inputs if t.name not in names), *added]
        job.batch_key = (
            step.batch_key,
            tuple((t.datatype, t.shape) for t in sequence.state.values()),
        )
        row, worker = divmod(sequence.slot, self._instances)
        ready = self._ready[worker]
        if isinstance(ready, SlotBatcher):
            ready.jobs[job] = row
        else:
            ready.add(job)

"""An ensemble's graph: check it against its models, and plan which steps a request runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from modelport.core.errors import SetupError, listing
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.core.tensor import Shape
from modelport.formats.artifact import Artifact

# The decoupled steps that lead to a tensor, outermost first. The tensor is made anew for each
# response of the last of them.
Level = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """One call of a model in an ensemble."""

    model: str
    version: int | None
    reads: dict[str, str]  # by the model's input: the ensemble's tensor
    writes: dict[str, str]  # by the model's output
    retries: int = 0
    timeout: float = 0  # for each try; 0 for no limit


@dataclass(frozen=True)
class Stage:
    """The steps of one level, indexed so that each tensor costs only as much as it has readers."""

    waits: dict[int, frozenset[str]]  # each step's number, and the tensors that it waits for
    readers: dict[str, list[int]]  # the same, by tensor
    # The tensors that no output or inner level needs, with the number of steps that wait for each.
    transient: dict[str, int]


@dataclass(frozen=True)
class Plan:
    """What a request for some of the outputs has to do."""

    outputs: tuple[str, ...]
    level: Level  # of its responses
    stages: dict[Level, Stage]


def steps_of(artifact: Artifact) -> list[Step]:
    return [
        Step(
            step.model_name,
            step.model_version if step.model_version > 0 else None,
            dict(sorted(step.input_map.items())),
            dict(sorted(step.output_map.items())),
            *artifact.step_limits.get(step.model_name, ()),
        )
        for step in artifact.config.ensemble_scheduling.step
    ]


class Graph:
    """An ensemble's steps. Raises SetupError unless they fit their models' `specs`."""

    def __init__(self, artifact: Artifact, spec: ModelSpec, specs: Sequence[ModelSpec]) -> None:
        self._origin = artifact.config_file
        self._spec = spec
        self._specs = specs
        self.steps = steps_of(artifact)
        self._makers = self._find_makers()
        self._levels: dict[str, Level] = dict.fromkeys(spec.inputs or (), ())
        self._step_levels: dict[int, Level] = {}  # in an order in which the steps can run
        self._sort()
        self._check_tensors()
        self._deepest(spec.outputs or (), "the outputs")
        # Whether each tensor comes with a first dimension of rows.
        self.has_rows = dict.fromkeys(spec.inputs or (), spec.batched)
        self.has_rows |= {name: specs[number].batched for name, number in self._makers.items()}
        self.streams = any(step.streams for step in specs)

    def plan(self, wanted: Collection[str]) -> Plan:
        """Plan a request for some outputs, without the steps that only the others need."""
        outputs = tuple(name for name in self._spec.outputs or () if not wanted or name in wanted)
        needed = set(self._step_levels)
        if len(outputs) < len(self._spec.outputs or ()):
            needed = {self._makers[name] for name in outputs if name in self._makers}
            for number in reversed(self._step_levels):
                if number in needed:
                    reads = self.steps[number].reads.values()
                    needed.update(self._makers[name] for name in reads if name in self._makers)
        level = self._deepest(outputs, "the outputs")
        waits = {n: set(self.steps[n].reads.values()) for n in sorted(needed)}
        # A response's steps see the outer tensors as they were when its stream began. So a
        # decoupled step also waits for those that will be read after it.
        readers = [(self._step_levels[n], tuple(names)) for n, names in waits.items()]
        for reader, names in [*readers, (level, outputs)]:
            for name in names:
                depth = len(self._levels[name])
                if depth < len(reader):
                    waits[reader[depth]].add(name)
        steps: dict[Level, dict[int, frozenset[str]]] = {
            each: {} for each in ((), *self._levels.values(), *self._step_levels.values())
        }
        for number, awaited in waits.items():
            steps[self._step_levels[number]][number] = frozenset(awaited)
        stages = {each: self._stage(each, inner, outputs) for each, inner in steps.items()}
        return Plan(outputs, level, stages)

    def _stage(
        self, level: Level, waits: dict[int, frozenset[str]], outputs: tuple[str, ...]
    ) -> Stage:
        readers: dict[str, list[int]] = {}
        for number, names in waits.items():
            for name in names:
                readers.setdefault(name, []).append(number)
        local = (
            name for name, made in self._levels.items() if made == level and name not in outputs
        )
        return Stage(waits, readers, {name: len(readers.get(name, ())) for name in local})

    def _find_makers(self) -> dict[str, int]:
        makers: dict[str, int] = {}
        for number, step in enumerate(self.steps):
            for name in step.writes.values():
                if name in makers or name in (self._spec.inputs or ()):
                    raise self._error(f"tensor `{name}` has two sources", step, name)
                makers[name] = number
        known = {*makers, *(self._spec.inputs or ())}
        for step in self.steps:
            for name in step.reads.values():
                if name not in known:
                    message = f"step `{step.model}` reads `{name}`, which no input or step gives"
                    raise self._error(message, step, name)
        for name in self._spec.outputs or ():
            if name not in known:
                raise self._origin.error(f"no step writes output `{name}`", "output", name)
        return makers

    def _sort(self) -> None:
        sources = {
            number: [self._makers[name] for name in step.reads.values() if name in self._makers]
            for number, step in enumerate(self.steps)
        }
        try:
            order = list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            stuck = [self.steps[number] for number in sorted(set(error.args[1]))]
            names = listing(dict.fromkeys(step.model for step in stuck))
            raise self._error(f"there is a cycle among steps {names}", stuck[0]) from None
        for number in order:
            step = self.steps[number]
            level = self._deepest(step.reads.values(), f"the inputs of step `{step.model}`")
            self._step_levels[number] = level
            made = (*level, number) if self._specs[number].streams else level
            self._levels |= dict.fromkeys(step.writes.values(), made)

    def _deepest(self, names: Collection[str], what: str) -> Level:
        levels = [self._levels[name] for name in names]
        deepest = max(levels, key=len, default=())
        if any(deepest[: len(level)] != level for level in levels):
            raise self._origin.error(
                f"{what} come from different decoupled models, whose responses cannot be paired",
                "ensemble_scheduling",
            )
        return deepest

    def _check_tensors(self) -> None:
        ensemble = self._spec
        uses: dict[str, list[tuple[ModelSpec, TensorSpec]]] = {}
        for tensor in (*(ensemble.inputs or {}).values(), *(ensemble.outputs or {}).values()):
            inner = tensor.dims if tensor.reshape is None else tensor.reshape
            seen = TensorSpec(tensor.name, tensor.datatype, inner)
            uses.setdefault(tensor.name, []).append((ensemble, seen))
        for step, spec in zip(self.steps, self._specs, strict=True):
            if 0 < spec.max_rows < ensemble.max_rows:
                raise self._error(
                    f"`max_batch_size` is {ensemble.max_rows}, but step `{step.model}` takes "
                    f"at most {spec.max_rows}",
                    step,
                )
            for side, mapped, declared in (
                ("input", step.reads, spec.inputs),
                ("output", step.writes, spec.outputs),
            ):
                for key, name in mapped.items() if declared is not None else ():
                    if declared is not None and key not in declared:
                        message = f"`{step.model}` has no {side} `{key}`; it has "
                        raise self._error(message + listing(declared), step, key)
                    uses.setdefault(name, []).append((spec, (declared or {})[key]))
            for tensor in (spec.inputs or {}).values():
                if not tensor.optional and tensor.name not in step.reads:
                    message = f"step `{step.model}` maps nothing to its input `{tensor.name}`"
                    raise self._error(message, step)
        for name, users in uses.items():
            for other in users[1:]:
                if not _agree(*users[0], *other):
                    raise self._origin.error(
                        f"tensor `{name}` is {_describe(*users[0])}, and {_describe(*other)}",
                        "ensemble_scheduling",
                        name,
                    )

    def _error(self, message: str, step: Step, *words: str) -> SetupError:
        return self._origin.error(message, "ensemble_scheduling", step.model, *words)


def _agree(spec: ModelSpec, tensor: TensorSpec, other_spec: ModelSpec, other: TensorSpec) -> bool:
    """Whether two uses of a tensor agree. As in Triton, shapes may do so with or without rows."""
    types = {tensor.datatype, *tensor.also}, {other.datatype, *other.also}
    if None not in types[0] | types[1] and types[0].isdisjoint(types[1]):
        return False
    with_rows = spec.shape_of(tensor), other_spec.shape_of(other)
    return _alike(tensor.dims, other.dims) or _alike(*with_rows)


def _alike(first: Shape | None, second: Shape | None) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(
        a == b or -1 in (a, b) for a, b in zip(first, second, strict=True)
    )


def _describe(spec: ModelSpec, tensor: TensorSpec) -> str:
    return f"{tensor.datatype or 'ANY'} {list(spec.shape_of(tensor) or ())} in `{spec.name}`"

"""A model that is a graph of other models."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from time import monotonic_ns

from modelport.core.messages import Response
from modelport.core.reshape import Reshaper
from modelport.core.spec import ModelSpec
from modelport.engine.scheduling.ensemble_run import EnsembleRun
from modelport.engine.scheduling.job import Job
from modelport.engine.scheduling.model import EngineContext, ModelVersion
from modelport.formats.artifact import Artifact
from modelport.formats.triton.ensembles import Graph


class Ensemble(ModelVersion):
    """A model made of steps. It holds the versions that it was checked against, until `close`."""

    def __init__(
        self,
        artifact: Artifact,
        spec: ModelSpec,
        steps: Sequence[ModelVersion],
        context: EngineContext,
    ) -> None:
        self.graph = Graph(artifact, spec, [step.spec for step in steps])
        streams = self.graph.streams
        if streams and artifact.config.response_cache.enable:
            raise artifact.config_file.error(
                "an ensemble with a decoupled step cannot use the `response_cache`",
                "response_cache",
            )
        config = spec.config | {"model_transaction_policy": {"decoupled": streams}}
        context = replace(context, limits=context.limits.for_model(artifact))
        super().__init__(replace(spec, streams=streams, config=config), context)
        self.steps = steps
        self.schedulers = tuple(scheduler for step in steps for scheduler in step.schedulers)
        uses = Counter(scheduler for scheduler in self.schedulers if scheduler.spec.streams)
        # The steps whose senders must not wait, since other steps may wait for their instances.
        self.steps_without_backpressure = {
            number for number, step in enumerate(steps) if any(uses[p] > 1 for p in step.schedulers)
        }
        self.runs: dict[Job, EnsembleRun] = {}
        self._plan = lru_cache(64)(self.graph.plan)
        self._shaping = Reshaper(spec)
        for step in steps:
            step.holders += 1

    @property
    def down(self) -> str | None:  # type: ignore[override]
        return next(
            (f"step `{p.spec.name}` is down: {p.down}" for p in self.schedulers if p.down), None
        )

    def close(self) -> None:
        for step in self.steps:
            step.holders -= 1

    def acknowledge(self, job: Job, count: int) -> None:
        if job in self.runs:
            self.runs[job].taken(count)

    def emit(self, job: Job, response: Response) -> None:
        """A run has a response for the client."""
        now = monotonic_ns()
        self._shaping.outgoing(job.request, response)
        if response.final:
            self.runs.pop(job, None)
            self.counts.last_inference = time.time()
            if response.error is None:
                self.counts.compute.add((0, now - job.arrived, 0))
                self.counts.execution.observe(now - job.arrived)
        self.respond(job, response, now)

    def _accept(self, job: Job) -> None:
        self._shaping.incoming([job.request])
        run = EnsembleRun(self, job, self._plan(frozenset(job.request.outputs)))
        run.start()
        self.runs[job] = run
        if not run.jobs:  # the outputs that were asked for are inputs
            self._loop.call_soon(run.flush)

    def _withdraw(self, job: Job) -> None:
        self.runs.pop(job).cancel()

    def _open_jobs(self) -> Iterable[Job]:
        return self.runs

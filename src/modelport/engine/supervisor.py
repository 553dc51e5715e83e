"""Bring up a model's instances, replace those that die, and stop them."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from modelport.core.contract import Launch
from modelport.core.errors import SetupError
from modelport.engine import machine
from modelport.engine.calls import Services
from modelport.engine.instance import Instance
from modelport.engine.model import Limits, Model
from modelport.engine.processes import Templates
from modelport.formats import completion, placement, schema, warmup
from modelport.formats.artifact import Artifact, LoadOptions

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds between starts that keep failing
_SETTLED = 1.0  # a worker that dies sooner than this, holding no request, failed to start


class Supervisor:
    def __init__(
        self,
        artifact: Artifact,
        gpus: int,
        options: LoadOptions,
        limits: Limits,
        templates: Templates,
        services: Services,
    ) -> None:
        self._artifact = artifact
        self._options = options
        self._limits = limits
        self._services = services
        places = placement.place(artifact, options, gpus)
        threads = options.threads or max(1, machine.cores() // len(places))
        self._fork = partial(templates.fork, artifact.runtime, threads, bool(options.threads))
        described = bool(artifact.config.input and artifact.config.output)
        trial = not described and options.max_batch_size not in (0, 1)
        self._launches = [
            Launch(
                runtime=artifact.runtime,
                name=artifact.name,
                version=artifact.version,
                path=str(artifact.path),
                bare=artifact.folder is None,
                config=schema.to_json(artifact.config),
                instance=place.name,
                kind=place.kind,
                gpu=place.gpu,
                gpu_required=place.gpu_required,
                threads=threads,
                first=False,
                auto_complete=options.auto_complete,
                trial=trial,
            )
            for place in places
        ]
        self.model = Model(limits, len(places))
        self._described = asyncio.Event()
        self._warmup: list[warmup.Sample] = []
        self._started: set[Instance] = set()
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns when every instance is warm. After a SetupError, call `stop`."""
        launches = [replace(self._launches[0], first=True), *self._launches[1:]]
        try:
            async with asyncio.TaskGroup() as group:
                starts = [group.create_task(self._start(launch)) for launch in launches]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        for launch, start in zip(self._launches, starts, strict=True):
            self.model.add(start.result())
            self._keepers.append(asyncio.create_task(self._keep(launch, start.result())))

    async def stop(self, patience: float) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(instance.stop(patience) for instance in self._started))

    async def _start(self, launch: Launch) -> Instance:
        instance = Instance(self.model, launch, self._services)
        try:
            async with asyncio.timeout(self._limits.load_timeout):
                signature, edited = await instance.open(self._fork)
                if launch.first:
                    spec = completion.complete(self._artifact, signature, edited, self._options)
                    self._warmup = warmup.samples(self._artifact, spec)
                    self.model.describe(spec)
                    self._described.set()
                await self._described.wait()
                await instance.start(self.model.spec, self._warmup)
        except BaseException as error:
            instance.kill()
            if isinstance(error, TimeoutError):
                limit = self._limits.load_timeout
                raise SetupError(
                    f"it did not load within {limit:g} s; raise --load-timeout"
                ) from None
            if isinstance(error, OSError):
                raise SetupError(f"its worker could not be started: {error.strerror}") from None
            raise
        self._started.add(instance)
        return instance

    async def _keep(self, launch: Launch, instance: Instance) -> None:
        """Keep one instance alive. Requests wait for a replacement, unless it fails to start."""
        model, clock, pause = self.model, asyncio.get_running_loop().time, 0.0
        while True:
            began = clock()
            await instance.gone.wait()
            self._started.discard(instance)
            how = await asyncio.shield(instance.link.process.exited)
            log.error(
                "Model `%s`: the worker of instance %s %s; starting another",
                launch.name,
                launch.instance,
                how,
            )
            model.stats().restarts += 1
            pause = _longer(pause) if clock() - began < _SETTLED and instance.batch is None else 0
            while True:
                await asyncio.sleep(pause)
                try:
                    instance = await self._start(launch)
                    break
                except SetupError as error:
                    pause = _longer(pause)
                    log.error(
                        "Model `%s` failed to restart: %s; trying again in %g s",
                        launch.name,
                        error,
                        pause,
                    )
                    if not model.instances:
                        model.refuse_all(
                            "its worker died and has not restarted; the server's log says why"
                        )
            model.add(instance)


def _longer(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)

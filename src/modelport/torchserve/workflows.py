"""The registered workflows. Each is an ensemble, whose steps are models of the registry."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from modelport.core.errors import ServingError, SetupError, clip
from modelport.engine.scheduling.model import ModelVersion
from modelport.formats.sources import Described
from modelport.formats.torchserve import archive, workflow
from modelport.formats.torchserve.archive import Archive
from modelport.formats.torchserve.errors import NamedError
from modelport.formats.torchserve.model_settings import ModelSettings
from modelport.formats.torchserve.workflow import Workflow
from modelport.system.tasks import in_thread
from modelport.torchserve import register
from modelport.torchserve.model_store import ModelStore
from modelport.torchserve.register import RegisterRequest
from modelport.torchserve.registry import TorchServeRegistry
from modelport.torchserve.version import ArchiveSource, RegisteredVersion


@dataclass
class RegisteredWorkflow:
    """A workflow, with its archive and the model of each node."""

    workflow: Workflow
    source: ArchiveSource
    members: dict[str, RegisteredVersion] = field(default_factory=dict)  # by node

    @property
    def key(self) -> str:
        """Its name in the engine."""
        return f"{self.workflow.name} (workflow)"


class Workflows:
    """The registered workflows, by name. The methods raise NamedError."""

    def __init__(self, registry: TorchServeRegistry) -> None:
        config = registry.config
        folder = Path(config.workflow_store or config.model_store).absolute()
        self._registry = registry
        self._store = ModelStore(folder, config.allowed_urls, "Workflow")
        self._changing: set[str] = set()
        self.running: dict[str, RegisteredWorkflow] = {}

    def find(self, name: str) -> RegisteredWorkflow:
        if name not in self.running:
            raise NamedError("WorkflowNotFound", f"Workflow not found: {clip(name)}")
        return self.running[name]

    def model(self, name: str) -> ModelVersion:
        running = self.find(name)
        for member in running.members.values():
            member.model()  # which raises, if that one has been scaled down or is gone
        return self._registry.engine.model(running.key, None)

    async def register(self, request: RegisterRequest) -> str:
        """Register a workflow, and return its name once it serves. A failure leaves no model."""
        new = await in_thread(self._open, request)
        name, nodes = new.workflow.name, new.workflow.nodes
        if name in self.running or name in self._changing:
            await in_thread(new.source.release)
            raise NamedError("ConflictStatus", f"Workflow {name} is already registered.")
        self._changing.add(name)
        try:
            starts = (self._start(new, node, request.settings) for node in nodes)
            if failures := list(filter(None, await asyncio.gather(*starts))):
                raise ServingError(", ".join(failures))
            keys = {node: member.key for node, member in new.members.items()}
            describe = partial(workflow.ensemble, new.workflow, new.key, keys)
            ensemble = Described(new.key, name, new.workflow.folder, describe)
            await self._registry.engine.external.add(ensemble)
        except ServingError as error:
            await self._clear(new)
            message = f"Workflow {name} has failed to register. Failures: [{error}]"
            raise NamedError("Workflow", message) from None
        finally:
            self._changing.discard(name)
        self.running[name] = new
        return name

    async def unregister(self, name: str) -> None:
        registered, registry = self.find(name), self._registry
        del self.running[name]
        self._changing.add(name)
        try:
            timeout = registry.config.unregister_model_timeout
            await registry.engine.external.remove(registered.key, timeout)
            await self._clear(registered)
        finally:
            self._changing.discard(name)

    def close(self) -> None:
        for each in self.running.values():
            each.source.release()  # no snapshot lists it, so a download would be in the way

    def _open(self, request: RegisterRequest) -> RegisteredWorkflow:
        path, downloaded = self._store.locate(request.url, False, request.signed)
        source, folder = ArchiveSource(request.url, path, None, downloaded), path
        try:
            folder, lease = archive.unpack(path, self._registry.engine.archive_limit)
            source = replace(source, lease=lease)
            flow = workflow.read(folder)
            flow = replace(flow, name=request.name or flow.name)
            for name in (flow.name, *flow.nodes):
                register.check_name(name, "The name of the workflow or of a node")
        except (SetupError, NamedError) as error:
            raise register.reject(error, "InvalidWorkflow", source, folder) from None
        return RegisteredWorkflow(flow, source)

    async def _start(self, new: RegisteredWorkflow, node: str, asked: ModelSettings) -> str | None:
        """Register and start one node's model. Returns why that failed, if it did."""
        registry, flow = self._registry, new.workflow
        name, step = f"{flow.name}__{node}", flow.nodes[node]
        try:
            if step.url:
                model, source = await registry.open(RegisterRequest(step.url, name))
            else:
                model = Archive(flow.folder, name, handler=f"{flow.handler}:{node}")
                source = ArchiveSource()
            size, delay = step.batch_size, step.max_batch_delay
            batches = ModelSettings(batch_size=size, max_batch_delay=delay)
            settings = register.settings(model, batches.over(asked), registry.config)
            member = new.members[node] = await registry.add(model, source, settings)
            member.in_workflow = True
            min_workers = model.config.min_workers or max(step.min_workers, step.max_workers)
            await member.scale(min_workers, model.config.max_workers)
        except ServingError as error:
            return f"Workflow Node {name} failed to register. Details: {error}"
        return None

    async def _clear(self, registered: RegisteredWorkflow) -> None:
        await asyncio.gather(*map(self._registry.remove, registered.members.values()))
        await in_thread(registered.source.release)

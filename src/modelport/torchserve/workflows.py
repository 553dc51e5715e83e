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
        gone, registry = self.find(name), self._registry
        del self.running[name]
        self._changing.add(name)
        try:
            timeout = registry.config.unregister_model_timeout
            await registry.engine.external.remove(gone.key, timeout)
            await self._clear(gone)
        finally:
            self._changing.discard(name)

    def close(self) -> None:
        for each in self.running.values():
            each.source.release()  # no snapshot lists it, so a download would be in the way

    def _open(self, request: RegisterRequest) -> RegisteredWorkflow:
        path, downloaded = self._store.locate(request.url, False, request.signed)
        origin, folder = ArchiveSource(request.url, path, None, downloaded), path
        try:
            folder, lease = archive.unpack(path, self._registry.engine.archive_limit)
            origin = replace(origin, lease=lease)
            found = workflow.read(folder)
            found = replace(found, name=request.name or found.name)
            for name in (found.name, *found.nodes):
                register.check_name(name, "The name of the workflow or of a node")
        except (SetupError, NamedError) as error:
            raise register.refusal(error, "InvalidWorkflow", origin, folder) from None
        return RegisteredWorkflow(found, origin)

    async def _start(self, new: RegisteredWorkflow, node: str, asked: ModelSettings) -> str | None:
        """Register and start one node's model. Returns why that failed, if it did."""
        registry, flow = self._registry, new.workflow
        name, own = f"{flow.name}__{node}", flow.nodes[node]
        try:
            if own.url:
                found, origin = await registry.open(RegisterRequest(own.url, name))
            else:
                found = Archive(flow.folder, name, handler=f"{flow.handler}:{node}")
                origin = ArchiveSource()
            batches = ModelSettings(batch_size=own.batch_size, max_batch_delay=own.max_batch_delay)
            settings = register.settings(found, batches.over(asked), registry.config)
            member = new.members[node] = await registry.add(found, origin, settings)
            member.in_workflow = True
            least = found.config.min_workers or max(own.min_workers, own.max_workers)
            await member.scale(least, max(least, found.config.max_workers))
        except ServingError as error:
            return f"Workflow Node {name} failed to register. Details: {error}"
        return None

    async def _clear(self, gone: RegisteredWorkflow) -> None:
        await asyncio.gather(*map(self._registry.remove, gone.members.values()))
        await in_thread(gone.source.release)

"""The management API in plain values. HTTP and gRPC only translate it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from modelport.core.errors import ServingError, SetupError, clip
from modelport.core.messages import Parameters
from modelport.engine.repository.loader import LoadError
from modelport.formats.torchserve import archive
from modelport.formats.torchserve.errors import NamedError
from modelport.formats.torchserve.model_settings import MOST_WORKERS, ModelSettings
from modelport.system.tasks import in_thread
from modelport.torchserve import register
from modelport.torchserve.management import description
from modelport.torchserve.register import RegisterRequest
from modelport.torchserve.registry import TorchServeRegistry
from modelport.torchserve.snapshots import SnapshotStore
from modelport.torchserve.version import RegisteredVersion
from modelport.torchserve.workflows import Workflows

Json = dict[str, Any]
T = TypeVar("T")
_Number = Annotated[int, Meta(gt=-(2**31), lt=2**31)]  # below 0 it is unset
_Workers = Annotated[int, Meta(gt=-(2**31), le=MOST_WORKERS)]
_PAGE = 100


class Status(NamedTuple):
    """The result of a management call: its message, and its HTTP status."""

    text: str
    code: int = 200


_UNDER_WAY = Status("Processing worker updates...", 202)


class _Register(msgspec.Struct):
    url: str = ""
    model_name: str = ""
    workflow_name: str = ""
    handler: str = ""
    runtime: str = "python"
    batch_size: _Number = -1
    max_batch_delay: _Number = -1
    response_timeout: _Number = -1
    startup_timeout: _Number = -1
    initial_workers: _Workers = -1
    synchronous: bool = True
    s3_sse_kms: bool = False


class _Scale(msgspec.Struct):
    min_worker: Annotated[int, Meta(ge=0, le=MOST_WORKERS)] = 1
    max_worker: _Workers = -1
    synchronous: bool = False


class _Page(msgspec.Struct):
    limit: _Number = _PAGE
    next_page_token: _Number = 0


class ManagementService:
    """The management calls. Their `parameters` are text or typed. They raise ServingError."""

    def __init__(
        self, registry: TorchServeRegistry, snapshots: SnapshotStore, workflows: Workflows
    ) -> None:
        self.registry = registry
        self.snapshots = snapshots
        self.workflows = workflows

    def healthy(self) -> bool:
        defaults = self.registry.defaults.values()
        return not self.registry.engine.stopping and all(each.healthy for each in defaults)

    def list_models(self, given: Mapping[str, object]) -> Json:
        defaults = self.registry.defaults
        rows = [
            {"modelName": name, "modelUrl": defaults[name].source.url}
            for name in self.registry.names()
        ]
        return _page("models", rows, given)

    async def describe(
        self, name: str, version: str | None, asking: Parameters | None
    ) -> list[Json]:
        """Describe versions. With a request's `headers`, the handler describes itself too."""
        registry = self.registry
        chosen = registry.versions(name) if version == "all" else [registry.find(name, version)]
        own = None
        if asking is not None and version != "all":
            own = {"customizedMetadata": await description.ask_handler(chosen[0], asking)}
        rows = [description.of_model(each, registry) for each in chosen]
        await in_thread(description.measure_workers, rows)
        return [row | (own or {}) for row in rows]

    async def register(self, given: Mapping[str, object]) -> Status:
        self._check_enabled()
        asked, registry = _read(given, _Register), self.registry
        request = _request(asked, asked.model_name, given)
        found, origin = await registry.open(request)
        settings = register.settings(found, request.settings, registry.config)
        new = await registry.add(found, origin, settings)
        default = registry.config.default_workers_per_model
        initial = default if asked.initial_workers < 0 else asked.initial_workers
        least = found.config.min_workers or initial
        done = f'Model "{new.name}" Version: {new.version} registered with {least} initial workers'
        if not least:
            await self.snapshots.save()
            return Status(f"{done}. Use scale workers API to add workers for the model.")
        try:
            return await self._scale(new, least, found.config.max_workers, asked.synchronous, done)
        except ServingError:
            await registry.remove(new)
            await self.snapshots.save()
            raise

    async def scale(self, name: str, version: str | None, given: Mapping[str, object]) -> Status:
        asked = _read(given, _Scale)
        least, most = asked.min_worker, asked.max_worker
        if 0 <= most < least:
            raise NamedError("BadRequest", "max_worker cannot be less than min_worker.")
        done = f"Workers scaled to {least} for model: {name}"
        done += f", version: {version}" if version else ""
        registered = self.registry.find(name, version)
        return await self._scale(registered, least, most, asked.synchronous, done)

    async def set_default(self, name: str, version: str) -> Status:
        self.registry.set_default(name, version)
        await self.snapshots.save()
        return Status(f'Default version successfully updated for model "{name}" to "{version}"')

    async def unregister(self, name: str, version: str | None) -> Status:
        self._check_enabled()
        registry = self.registry
        is_known = name in registry.defaults and version is None
        if is_known or not self.snapshots.forget(name, version):
            gone = registry.find(name, version)
            if gone is registry.defaults[name] and len(registry.versions(name)) > 1:
                message = f"Cannot remove default version for model {name}"
                raise NamedError("InvalidModelVersion", message)
            await registry.remove(gone)
        await self.snapshots.save()
        return Status(f'Model "{name}" unregistered')

    def list_workflows(self, given: Mapping[str, object]) -> Json:
        rows = [
            {"workflowName": name, "workflowUrl": running.source.url}
            for name, running in sorted(self.workflows.running.items())
        ]
        return _page("workflows", rows, given)

    def describe_workflow(self, name: str) -> list[Json]:
        return [description.of_workflow(self.workflows.find(name))]

    async def register_workflow(self, given: Mapping[str, object]) -> Status:
        asked = _read(given, _Register)
        name = await self.workflows.register(_request(asked, asked.workflow_name, given))
        return Status(f"Workflow {name} has been registered and scaled successfully.")

    async def unregister_workflow(self, name: str) -> Status:
        await self.workflows.unregister(name)
        return Status(f'Workflow "{name}" unregistered')

    async def _scale(
        self, each: RegisteredVersion, least: int, most: int, wait: bool, done: str
    ) -> Status:
        if not wait:
            each.scale_soon(least, max(least, most))
        else:
            try:
                await each.scale(least, max(least, most))
            except ServingError as error:
                failed = f"Failed to start workers for model {each.name} version: {each.version}"
                cause = error.cause if isinstance(error, LoadError) else error.message
                raise NamedError("InternalServer", f"{failed}: {cause}") from None
        await self.snapshots.save()
        return Status(done) if wait else _UNDER_WAY

    def _check_enabled(self) -> None:
        if not self.registry.config.enable_model_api:
            raise NamedError(
                "MethodNotAllowed",
                "Requested method is not allowed: registering and unregistering need "
                "--enable-model-api",
            )


def _read(given: Mapping[str, object], kind: type[T]) -> T:
    present = {name: value for name, value in given.items() if value not in ("", None)}
    try:
        return msgspec.convert(present, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).removesuffix("`").partition(" - at `$.")
        message = f"Parameter {name} is `{clip(given.get(name))}`: {problem}"
        raise NamedError("BadRequest", message) from None


def _request(asked: _Register, name: str, given: Mapping[str, object]) -> RegisterRequest:
    if given.get("url") is None:
        raise NamedError("BadRequest", "Parameter url is required.")
    try:
        archive.check_runtime(asked.runtime)
    except SetupError:
        message = f"Invalid RuntimeType value: {clip(asked.runtime)}"
        raise NamedError("BadRequest", message) from None
    settings = ModelSettings(
        batch_size=max(0, asked.batch_size),
        max_batch_delay=max(-1, asked.max_batch_delay),
        response_timeout=max(0, asked.response_timeout),
        startup_timeout=max(0, asked.startup_timeout),
    )
    return RegisterRequest(asked.url, name, asked.handler, settings, signed=asked.s3_sse_kms)


def _page(key: str, rows: Sequence[Json], given: Mapping[str, object]) -> Json:
    """Return one page. As in TorchServe, a full one has a token, even if the next is empty."""
    asked = _read(given, _Page)
    first = max(0, asked.next_page_token)
    last = first + (asked.limit if 0 <= asked.limit <= _PAGE else _PAGE)
    token = {"nextPageToken": str(last)} if last <= len(rows) else {}
    return {**token, key: rows[first:last]}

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
from modelport.formats.torchserve.model_settings import MAX_WORKERS, ModelSettings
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
_Workers = Annotated[int, Meta(gt=-(2**31), le=MAX_WORKERS)]
_PAGE = 100


class Status(NamedTuple):
    """The result of a management call: its message, and its HTTP status."""

    text: str
    code: int = 200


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
    min_worker: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] = 1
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

    def list_models(self, parameters: Mapping[str, object]) -> Json:
        defaults, names = self.registry.defaults, self.registry.names()
        rows = [{"modelName": name, "modelUrl": defaults[name].source.url} for name in names]
        return _page("models", rows, parameters)

    async def describe(
        self, name: str, version: str | None, headers: Parameters | None
    ) -> list[Json]:
        """Describe versions. With a request's `headers`, the handler describes itself too."""
        registry = self.registry
        chosen = registry.versions(name) if version == "all" else [registry.find(name, version)]
        customized = None
        if headers is not None and version != "all":
            customized = {"customizedMetadata": await description.ask_handler(chosen[0], headers)}
        rows = [description.of_model(each, registry) for each in chosen]
        await in_thread(description.measure_workers, rows)
        return [row | (customized or {}) for row in rows]

    async def register(self, parameters: Mapping[str, object]) -> Status:
        self._check_enabled()
        options, registry = _read(parameters, _Register), self.registry
        request = _request(options, options.model_name, parameters)
        opened, source = await registry.open(request)
        settings = register.settings(opened, request.settings, registry.config)
        new = await registry.add(opened, source, settings)
        default = registry.config.default_workers_per_model
        initial = default if options.initial_workers < 0 else options.initial_workers
        count = opened.config.min_workers or initial
        done = f'Model "{new.name}" Version: {new.version} registered with {count} initial workers'
        if not count:
            await self.snapshots.save()
            return Status(f"{done}. Use scale workers API to add workers for the model.")
        try:
            return await self._scale(
                new, count, opened.config.max_workers, options.synchronous, done
            )
        except ServingError:
            await registry.remove(new)
            await self.snapshots.save()
            raise

    async def scale(
        self, name: str, version: str | None, parameters: Mapping[str, object]
    ) -> Status:
        options = _read(parameters, _Scale)
        min_workers, max_workers = options.min_worker, options.max_worker
        if 0 <= max_workers < min_workers:
            raise NamedError("BadRequest", "max_worker cannot be less than min_worker.")
        done = f"Workers scaled to {min_workers} for model: {name}"
        done += f", version: {version}" if version else ""
        registered = self.registry.find(name, version)
        return await self._scale(registered, min_workers, max_workers, options.synchronous, done)

    async def set_default(self, name: str, version: str) -> Status:
        self.registry.set_default(name, version)
        await self.snapshots.save()
        return Status(f'Default version successfully updated for model "{name}" to "{version}"')

    async def unregister(self, name: str, version: str | None) -> Status:
        self._check_enabled()
        registry = self.registry
        is_known = name in registry.defaults and version is None
        if is_known or not self.snapshots.forget(name, version):
            registered = registry.find(name, version)
            if registered is registry.defaults[name] and len(registry.versions(name)) > 1:
                message = f"Cannot remove default version for model {name}"
                raise NamedError("InvalidModelVersion", message)
            await registry.remove(registered)
        await self.snapshots.save()
        return Status(f'Model "{name}" unregistered')

    def list_workflows(self, parameters: Mapping[str, object]) -> Json:
        rows = [
            {"workflowName": name, "workflowUrl": running.source.url}
            for name, running in sorted(self.workflows.running.items())
        ]
        return _page("workflows", rows, parameters)

    def describe_workflow(self, name: str) -> list[Json]:
        return [description.of_workflow(self.workflows.find(name))]

    async def register_workflow(self, parameters: Mapping[str, object]) -> Status:
        options = _read(parameters, _Register)
        name = await self.workflows.register(_request(options, options.workflow_name, parameters))
        return Status(f"Workflow {name} has been registered and scaled successfully.")

    async def unregister_workflow(self, name: str) -> Status:
        await self.workflows.unregister(name)
        return Status(f'Workflow "{name}" unregistered')

    async def _scale(
        self, each: RegisteredVersion, min_workers: int, max_workers: int, wait: bool, done: str
    ) -> Status:
        if not wait:
            each.scale_soon(min_workers, max_workers)
        else:
            try:
                await each.scale(min_workers, max_workers)
            except ServingError as error:
                failed = f"Failed to start workers for model {each.name} version: {each.version}"
                cause = error.cause if isinstance(error, LoadError) else error.message
                raise NamedError("InternalServer", f"{failed}: {cause}") from None
        await self.snapshots.save()
        return Status(done) if wait else Status("Processing worker updates...", 202)

    def _check_enabled(self) -> None:
        if not self.registry.config.enable_model_api:
            raise NamedError(
                "MethodNotAllowed",
                "Requested method is not allowed: registering and unregistering need "
                "--enable-model-api",
            )


def _read(parameters: Mapping[str, object], struct: type[T]) -> T:
    present = {name: value for name, value in parameters.items() if value not in ("", None)}
    try:
        return msgspec.convert(present, struct, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).removesuffix("`").partition(" - at `$.")
        message = f"Parameter {name} is `{clip(parameters.get(name))}`: {problem}"
        raise NamedError("BadRequest", message) from None


def _request(options: _Register, name: str, parameters: Mapping[str, object]) -> RegisterRequest:
    if parameters.get("url") is None:
        raise NamedError("BadRequest", "Parameter url is required.")
    try:
        archive.check_runtime(options.runtime)
    except SetupError:
        message = f"Invalid RuntimeType value: {clip(options.runtime)}"
        raise NamedError("BadRequest", message) from None
    settings = ModelSettings(
        batch_size=max(0, options.batch_size),
        max_batch_delay=max(-1, options.max_batch_delay),
        response_timeout=max(0, options.response_timeout),
        startup_timeout=max(0, options.startup_timeout),
    )
    return RegisterRequest(options.url, name, options.handler, settings, signed=options.s3_sse_kms)


def _page(key: str, rows: Sequence[Json], parameters: Mapping[str, object]) -> Json:
    """Return one page. As in TorchServe, a full one has a token, even if the next is empty."""
    options = _read(parameters, _Page)
    first = max(0, options.next_page_token)
    last = first + (options.limit if 0 <= options.limit <= _PAGE else _PAGE)
    token = {"nextPageToken": str(last)} if last <= len(rows) else {}
    return {**token, key: rows[first:last]}

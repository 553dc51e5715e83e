"""From a request to register a model, to its files and its settings."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from modelport.core.errors import SetupError, clip
from modelport.formats import files, requirements
from modelport.formats.storage.archives import ArchiveLimit
from modelport.formats.torchserve import archive
from modelport.formats.torchserve.archive import Archive
from modelport.formats.torchserve.errors import NamedError
from modelport.formats.torchserve.model_settings import DEFAULTS, ModelSettings
from modelport.torchserve import model_store
from modelport.torchserve.config import TorchServeConfig
from modelport.torchserve.model_store import ModelStore
from modelport.torchserve.version import ArchiveSource


@dataclass(frozen=True)
class RegisterRequest:
    """A request to register a model or a workflow, from a call, a flag or a snapshot."""

    url: str
    name: str = ""
    handler: str = ""
    settings: ModelSettings = field(default_factory=ModelSettings)
    by_operator: bool = False  # it comes from a flag or a file, and not from a call
    signed: bool = False


def open_model(
    request: RegisterRequest, store: ModelStore, config: TorchServeConfig, limit: ArchiveLimit
) -> tuple[Archive, ArchiveSource]:
    """Fetch, unpack and read an archive. Blocks. A NamedError leaves nothing behind."""
    path, downloaded = store.locate(request.url, request.by_operator, request.signed)
    source = ArchiveSource(request.url, path, None, downloaded, request.handler)
    folder = path
    try:
        if path.is_file() and model_store.is_plain_file(path):
            files.recognise(path)
            model = Archive(path, model_store.default_name(request.url))
        else:
            folder, lease = archive.unpack(path, limit)
            source = replace(source, lease=lease)
            model = archive.read(folder)
        fallback = model_store.default_name(request.url) if request.by_operator else ""
        model = replace(
            model,
            name=request.name or model.name or fallback,
            handler=request.handler or model.handler or config.default_service_handler,
        )
        check_name(model.name, "Model name")
        check_name(model.version, "Model version")
        if not config.install_py_dep_per_model:
            return archive.without_requirements(model, "install_py_dep_per_model=true"), source
        if model.requirements is not None and not request.by_operator:
            _install(model.requirements, model)
        return model, source
    except (SetupError, NamedError) as error:
        raise reject(error, "InvalidModel", source, folder) from None


def reject(error: Exception, error_type: str, source: ArchiveSource, folder: Path) -> NamedError:
    """Release an archive that failed to open, and return an error that shows no path of ours."""
    assert source.path
    source.release()
    name = source.path.name
    if isinstance(error, NamedError):
        error_type = error.exception_name.removesuffix("Exception")
    message = str(error).replace(str(folder), name).replace(str(source.path), name)
    return NamedError(error_type, message)


def check_name(name: str, what: str) -> None:
    if not name:
        raise SetupError(f"{what} is not defined.")
    if "/" in name or not name.isprintable():
        raise SetupError(f"{what} is {clip(repr(name))}; expected no `/` and no control character")


def settings(model: Archive, asked: ModelSettings, config: TorchServeConfig) -> ModelSettings:
    """Merge a model's settings. As in TorchServe, a call wins for batches, the archive for
    timeouts.

    The workers are those of the archive, else those of `models`, and may be unset.
    """
    configured = config.models.get(model.name, {}).get(model.version, ModelSettings())
    batches = ModelSettings(batch_size=asked.batch_size, max_batch_delay=asked.max_batch_delay)
    timeouts = ModelSettings(
        response_timeout=config.default_response_timeout,
        startup_timeout=config.default_startup_timeout,
    )
    return batches.over(model.config, configured, asked, timeouts, DEFAULTS)


def _install(file: Path, model: Archive) -> None:
    """Install requirements now, so that a failure fails the call. Workers then use the cache."""
    try:
        if lease := requirements.installed(file, model.folder):
            lease.release()
    except SetupError as error:
        message = f"Custom pip package installation failed for model {model.name}: {error}"
        raise NamedError("Model", message) from None

"""MLServer's `model-settings.json`: find these files, and describe the versions in them."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from modelport.core import mlserver_terms, versions
from modelport.core.errors import SetupError, clip, listing
from modelport.formats import documents, files, mlflow
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import ModelConfig
from modelport.formats.triton import repository

log = logging.getLogger(__name__)

MARKER = "model-settings.json"
_SKLEARN, _MLFLOW = "mlserver_sklearn.SKLearnModel", "mlserver_mlflow.MLflowRuntime"
# The runtimes that ours stand in for, and the files that each looks for, in its order.
_DEFAULT_FILES = {
    _SKLEARN: ("model.joblib", "model.pickle", "model.pkl"),
    "mlserver_xgboost.XGBoostModel": ("model.bst", "model.json", "model.ubj"),
    "mlserver_lightgbm.LightGBMModel": ("model.bst",),
    "mlserver_catboost.CatboostModel": ("model.cbm", "model.bin"),
    _MLFLOW: (),
}
_CONTENT_TYPES = {
    "parameters": ("np", "pd", "str", "dict"),
    "inputs": ("np", "str", "datetime", "base64", "pd_json"),
    "outputs": ("np", "str"),
}
# A folder with one of these is a model of another kind, or a Python environment.
_NOT_SEARCHED = {"config.pbtxt", "MAR-INF", mlflow.MARKER, "pyvenv.cfg", "conda-meta"}


class _Tensor(msgspec.Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None


class _Parameters(msgspec.Struct):
    uri: str | None = None
    version: str | None = None
    content_type: str | None = None
    environment_path: str | None = None
    environment_tarball: str | None = None
    extra: dict[str, Any] | None = None


class _Fields(msgspec.Struct):
    implementation: str
    name: str = ""
    inputs: list[_Tensor] = []
    outputs: list[_Tensor] = []
    parameters: _Parameters | None = None
    max_batch_size: int = 0


class MLServerSettings:
    """A folder's `model-settings.json`. Raises SetupError if that is broken."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / MARKER
        self.written = documents.read_json(self.path)
        self.fields = documents.convert(self.written, _Fields, self.path)
        self.parameters = self.fields.parameters or _Parameters()
        self.name = self.fields.name or folder.name
        self.version = self.parameters.version or ""

    @property
    def target(self) -> Path | None:
        """The file or folder that `uri` names. None if that is not on this machine."""
        try:
            uri = urlsplit(self.parameters.uri or "", "file")
        except ValueError:
            return None
        return Path(os.path.normpath(self.folder / uri.path)) if uri.scheme == "file" else None

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self.path}: {message}")


def is_model(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def folders_in(top: Path) -> list[Path]:
    """Return the folders with a settings file, at any depth."""
    return sorted(map(Path, _search(str(top), set())))


def _search(folder: str, above: set[tuple[int, int]]) -> Iterator[str]:
    try:
        status = os.stat(folder)
        with os.scandir(folder) as scan:
            entries = {entry.name: entry for entry in scan}
    except OSError:
        return
    if (inode := (status.st_dev, status.st_ino)) in above:  # links may form a cycle
        return
    if MARKER in entries:
        yield folder
    if _NOT_SEARCHED.isdisjoint(entries):
        for name, entry in entries.items():
            if repository.may_hold_a_model(name) and os.path.isdir(entry):
                yield from _search(entry.path, above | {inode})


def only_model(top: Path, name: str, options: LoadOptions) -> list[Artifact]:
    """The versions of the model in an artifact. Empty if that has no settings file."""
    all_settings = [MLServerSettings(folder) for folder in folders_in(top)]
    chosen = [each for each in all_settings if each.name == options.default_model] or all_settings
    names = sorted({each.name for each in chosen})
    if len(names) > 1:
        raise SetupError(
            f"{top} holds the models {clip(listing(names), 300)}; expected one, "
            "or serve it as a repository"
        )
    return versions_of(chosen, name, options)


def versions_of(
    all_settings: Sequence[MLServerSettings], model: str, options: LoadOptions
) -> list[Artifact]:
    """Describe one model's versions, numbered so that MLServer's default is the highest."""
    by_version: dict[str, MLServerSettings] = {}
    for settings in all_settings:
        settings.name = model
        other = by_version.setdefault(settings.version, settings)
        if other is not settings:
            raise settings.error(
                f"{other.path} has the same name and version; "
                "give each its own `name` or `parameters.version`"
            )
    parsed = {name: versions.parse(name) for name in by_version}
    numbers = {name: number for name, number in parsed.items() if isinstance(number, int)}
    if len(numbers) < len(by_version):
        numbers = {name: at for at, name in enumerate(_oldest_first(by_version), 1)}
    ordered = sorted((number, name) for name, number in numbers.items())
    return [_version(by_version[name], number, options) for number, name in ordered]


def _oldest_first(by_version: dict[str, MLServerSettings]) -> list[str]:
    """Sort as MLServer 1.7 does: two numbers as numbers, others as text, and no name last."""
    numbers = sorted(filter(versions.is_number, by_version), key=int)
    texts = sorted(name for name in by_version if name and not versions.is_number(name))
    if "" in by_version:
        return [*numbers, *texts, ""]
    if not (numbers and texts) or texts[-1] > max(numbers):
        return [*numbers, *texts]
    if numbers[-1] > texts[-1]:
        return [*texts, *numbers]
    raise by_version[texts[-1]].error(
        f"none of the versions {listing([*numbers, *texts])} is newer than all the others; "
        "use numbers for all of them, or text for all"
    )


def _version(settings: MLServerSettings, number: int, options: LoadOptions) -> Artifact:
    _reject_variables(settings)
    parts = settings.fields.implementation.split(".")
    runtime = f"{parts[0]}.{parts[-1]}"  # it may be named with its module too
    is_ours = runtime in _DEFAULT_FILES
    artifact = _built_in(settings, runtime, options) if is_ours else _custom(settings)
    config, parameters = artifact.config, settings.parameters
    config.name = settings.name
    config.parameters[mlserver_terms.VERSION].string_value = settings.version
    declared = msgspec.to_builtins(_tensors(settings))
    config.parameters[mlserver_terms.DECLARED].string_value = json.dumps(declared)
    requirements, beside = artifact.requirements, settings.folder / "requirements.txt"
    if environment := parameters.environment_path or parameters.environment_tarball:
        extras = artifact.extras | {"environment": str(settings.folder / environment)}
        artifact, requirements = replace(artifact, extras=extras), None
    elif options.install_requirements and beside.is_file():
        requirements = beside
    artifact = replace(artifact, name=settings.name, version=number, requirements=requirements)
    return replace(artifact, config_file=ConfigFile(settings.path))


def _tensors(settings: MLServerSettings) -> dict[str, list[_Tensor]]:
    return {"inputs": settings.fields.inputs, "outputs": settings.fields.outputs}


def _reject_variables(settings: MLServerSettings) -> None:
    """Raise if MLServer would take what the file leaves out from the environment."""
    written = settings.written
    for fields, names in (
        (written, "name inputs outputs parameters"),
        (written.get("parameters") or {}, "uri version content_type extra"),
    ):
        for name in names.split():
            if name not in fields and os.environ.get(variable := f"MLSERVER_MODEL_{name.upper()}"):
                raise settings.error(
                    f"{variable} is set, and modelport does not read it; put `{name}` in this file"
                )


def _built_in(settings: MLServerSettings, runtime: str, options: LoadOptions) -> Artifact:
    content_types = _content_types(settings)
    target = settings.target
    if target is None:
        raise settings.error(
            "`parameters.uri` is a URL; expected a path. "
            "To load from a URL, put this file beside the model and serve that URL"
        )
    if not target.exists():
        raise settings.error(f"`parameters.uri` names {target}, which does not exist")
    extras: dict[str, Any] = {"mlserver": True, "content_types": content_types}
    if runtime == _MLFLOW:
        if not mlflow.is_model(target):
            raise settings.error(f"{target} has no {mlflow.MARKER} file; expected an MLflow model")
        artifact = mlflow.version_in(target, options)
    else:
        names = _DEFAULT_FILES[runtime]
        paths = [target / name for name in names] if target.is_dir() else [target]
        if (file := next(filter(Path.is_file, paths), None)) is None:
            raise settings.error(
                f"{target} has none of {listing(names)}; name the file in `parameters.uri`"
            )
        artifact = files.version_of(file)
        extras["default_output"] = "predict"
    method = (settings.parameters.extra or {}).get("predict_fn")
    if method is not None and runtime != _SKLEARN:
        log.warning("Model `%s`: `predict_fn` has no effect, as under %s", settings.name, runtime)
    elif method is not None:
        extras["default_output"] = documents.convert(method, str, f"{settings.path}: `predict_fn`")
    return replace(artifact, extras=artifact.extras | extras)


def _content_types(settings: MLServerSettings) -> dict[str, str]:
    """Return the inputs' content types. Raises SetupError for any that our runtimes lack."""
    declared = {"parameters": {"": settings.parameters.content_type}} | {
        side: {t.name: (t.parameters or {}).get("content_type") for t in tensors}
        for side, tensors in _tensors(settings).items()
    }
    for side, by_tensor in declared.items():
        for content_type in by_tensor.values():
            if content_type and content_type not in _CONTENT_TYPES[side]:
                raise settings.error(
                    f"`{side}` has the content type `{clip(content_type)}`, which is not "
                    f"supported; expected one of {listing(_CONTENT_TYPES[side])}"
                )
    return {name: content_type for name, content_type in declared["inputs"].items() if content_type}


def _custom(settings: MLServerSettings) -> Artifact:
    if settings.fields.max_batch_size > 1:
        log.warning(
            "Model `%s`: `max_batch_size` has no effect; an MLModel gets each request alone",
            settings.name,
        )
    extras = {"settings": json.dumps(settings.written | {"name": settings.name})}
    config, origin = ModelConfig(backend="mlserver"), ConfigFile(settings.path)
    return Artifact("", 1, "mlserver", settings.folder, config, origin, extras=extras)

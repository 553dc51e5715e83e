"""An MLflow model folder: read its `MLmodel` file, and choose the runtime for its flavor."""

import logging
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from modelport.core.errors import SetupError
from modelport.formats import documents, files
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import ModelConfig

log = logging.getLogger(__name__)

MARKER = "MLmodel"
_COLUMN_TYPES = ("boolean", "integer", "long", "float", "double", "string", "datetime")
_METHODS = ("predict", "predict_proba")


class _Signature(msgspec.Struct):
    """An MLflow signature. Each field is JSON, as text."""

    inputs: str | None = None
    params: str | None = None


class _MLmodel(msgspec.Struct):
    flavors: dict[str, dict[str, Any]]
    signature: _Signature | None = None


def is_model(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def version_in(folder: Path, options: LoadOptions) -> Artifact:
    """Describe the model. The common flavors get our own runtimes, and others `mlflow.pyfunc`."""
    path = folder / MARKER
    model = documents.convert(documents.parse_yaml(documents.text_of(path), path), _MLmodel, path)
    signature = model.signature or _Signature()
    columns = documents.parse_json(signature.inputs or "[]", path)
    inputs = documents.convert(columns, list[dict[str, Any]], path)
    has_params = bool(documents.parse_json(signature.params or "[]", path))
    artifact = None if has_params or not _is_a_table(inputs) else _native(folder, model.flavors)
    if artifact is None:
        if "python_function" not in model.flavors:
            raise SetupError(f"{path} has no `python_function` flavor, so MLflow cannot serve it")
        config = ModelConfig(backend="mlflow")
        artifact = Artifact("", 1, "mlflow", folder, config, ConfigFile(path))
    artifact.config.name = folder.name
    requirements = folder / "requirements.txt"
    installs = options.install_requirements and requirements.is_file()
    if not installs:
        _warn_of_other_versions(folder, model.flavors)
    return replace(
        artifact,
        name=folder.name,
        requirements=requirements if installs else None,
        extras=artifact.extras | {"mlflow_inputs": inputs},
    )


def _is_a_table(inputs: list[dict[str, Any]]) -> bool:
    """Whether a signature is absent, has columns of single values, or is one unnamed tensor."""
    if len(inputs) == 1 and inputs[0].get("type") == "tensor":
        return "name" not in inputs[0]
    return all(column.get("type") in _COLUMN_TYPES for column in inputs)


def _native(folder: Path, flavors: dict[str, dict[str, Any]]) -> Artifact | None:
    """The model as its own file, if `mlflow.pyfunc` would only call that file's `predict`."""
    pyfunc = flavors.get("python_function", {})
    for name in ("sklearn", "xgboost", "lightgbm", "catboost"):
        flavor, method = flavors.get(name, {}), pyfunc.get("predict_fn") or "predict"
        file = flavor.get("pickled_model") or flavor.get("data")
        is_plain = pyfunc.get("loader_module", f"mlflow.{name}") == f"mlflow.{name}"
        if not (file and is_plain and method in _METHODS):
            continue
        if flavor.get("save_format", "cbm") != "cbm":
            return None
        code = flavor.get("code") or pyfunc.get("code")
        extras = {
            "default_output": method,
            "estimator_class": flavor.get("model_class") or flavor.get("model_type") or "",
            "code": str(folder / str(code)) if code else "",
        }
        return replace(files.version_of(folder / str(file)), extras=extras)
    return None


def _warn_of_other_versions(folder: Path, flavors: dict[str, dict[str, Any]]) -> None:
    """Warn if another scikit-learn saved the model, for which that library makes no promise."""
    saved = flavors.get("sklearn", {}).get("sklearn_version")
    installed = next((d.version for d in metadata.distributions(name="scikit-learn")), saved)
    if saved and str(saved) != installed:
        log.warning(
            "Model `%s`: it was saved with scikit-learn %s, and runs on %s; "
            "--install-requirements installs its own versions",
            folder.name,
            saved,
            installed,
        )

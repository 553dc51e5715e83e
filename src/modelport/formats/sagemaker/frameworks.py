"""Tell which of SageMaker's containers a script was written for, without running it."""

import ast
import contextlib
import warnings
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import files

_BY_IMPORT = {  # the first that is there counts
    "sagemaker_xgboost_container": "xgboost",
    "sagemaker_huggingface_inference_toolkit": "huggingface",
    "transformers": "huggingface",
    "sentence_transformers": "huggingface",
    "diffusers": "huggingface",
    "torch": "pytorch",
    "torchvision": "pytorch",
    "xgboost": "xgboost",
    "sklearn": "sklearn",
    "joblib": "sklearn",
    "sagemaker_containers": "sklearn",
}
_BY_RUNTIME = {"sklearn": "sklearn", "xgboost": "xgboost", "lightgbm": "sklearn"}


def detect(script: Path | None, file: Path | None, pretrained: bool) -> str:
    """`file` is the folder's model file, and `pretrained` says that it is Hugging Face's."""
    if pretrained or script is None:
        return "huggingface"
    imported = _imports(script, set())
    framework = next((kind for name, kind in _BY_IMPORT.items() if name in imported), None)
    saved_by_torch = file is not None and file.suffix.lower() in files.TORCH_SUFFIXES
    in_its_container = "sagemaker_huggingface_inference_toolkit" in imported
    if saved_by_torch and framework in (None, "huggingface") and not in_its_container:
        return "pytorch"
    if framework == "xgboost" and _wraps_its_input(script):
        return "sklearn"
    if framework is None and file is not None:
        with contextlib.suppress(SetupError):
            framework = _BY_RUNTIME.get(files.recognise(file))
    return framework or "generic"


def _imports(script: Path, seen: set[Path]) -> set[str]:
    """The packages that it imports, itself or through the modules beside it."""
    seen.add(script)
    found = set()
    for node in ast.walk(_parse(script)):
        if isinstance(node, ast.Import):
            found |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            found.add(node.module.partition(".")[0])
    for sibling in [script.with_name(f"{name}.py") for name in found]:
        if sibling not in seen and sibling.is_file():
            found |= _imports(sibling, seen)
    return found


def _wraps_its_input(script: Path) -> bool:
    """A `predict_fn` that makes the DMatrix itself expects an array, as scikit-learn's gives."""
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name == "predict_fn"
        and "DMatrix(" in ast.unparse(node)
        for node in _parse(script).body
    )


def _parse(script: Path) -> ast.Module:
    """Empty for one that cannot be read: its worker gives the traceback."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])

"""Tell which of SageMaker's containers a script was written for, without running it."""

import contextlib
import os
import re
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import files
from modelport.formats.documents import read_text

# Not by `ast`: Python 3.11's fails now and then when two threads use it at once.
_IMPORT = re.compile(r"(?:^|;)[ \t]*(?:from +\.*(\w+)[\w.]* +import\b|import +([\w., ]+))", re.M)
_PREDICT_FN = re.compile(r"^def predict_fn\(.*?(?=^\w|\Z)", re.M | re.S)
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
    for single, several in _IMPORT.findall(read_text(script)):
        found |= {single, *re.findall(r"(?:^|,)\s*(\w+)", several)} - {""}
    for sibling in [script.with_name(f"{name}.py") for name in found]:
        if sibling not in seen and os.path.isfile(sibling):
            found |= _imports(sibling, seen)
    return found


def _wraps_its_input(script: Path) -> bool:
    """A `predict_fn` that makes the DMatrix itself expects an array, as scikit-learn's gives."""
    function = _PREDICT_FN.search(read_text(script))
    return function is not None and "DMatrix(" in function[0]

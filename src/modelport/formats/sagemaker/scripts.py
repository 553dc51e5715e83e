"""Find a folder's inference script, and describe the model that it makes."""

import contextlib
import os
import re
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import files, huggingface
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import ModelConfig
from modelport.formats.documents import read_text
from modelport.formats.script_options import ScriptOptions

_USUAL = "inference.py"
_TIMEOUT = 60.0  # the toolkit's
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


def is_model(folder: Path, given: ScriptOptions) -> bool:
    """By what it holds itself. A script that was submitted apart makes any folder one."""
    return bool(own(folder, given)) or huggingface.is_model(folder)


def own(folder: Path, given: ScriptOptions) -> Path | None:
    return _among([folder / "code", folder], given)


def versions(folder: Path, options: LoadOptions) -> list[Artifact]:
    """Empty if the folder is neither a script's nor a Hugging Face model."""
    given = options.script
    places = [folder / "code", folder]
    # The SDK packs a copy for the containers that fetch nothing, and may then allow no network.
    if given.submitted and not (given.submitted.remote and own(folder, given)):
        places.insert(0, given.submitted.folder(options.archive_limit))
    script = _among(places, given)
    is_pretrained = huggingface.is_model(folder) or given.hub_model
    if script is None and given.program:
        raise SetupError(
            f"SAGEMAKER_PROGRAM names `{given.program}`, which is in none of "
            + ", ".join(map(str, places))
        )
    if script is None and not is_pretrained:
        return []
    file = files.main_file(files.model_files(folder))
    framework = given.framework or detect(script, file, is_pretrained)
    code = [place for place in places if place != folder or (script and script.parent == folder)]
    requirements = next((p for at in code if (p := at / "requirements.txt").is_file()), None)
    artifact = Artifact(
        folder.name,
        1,
        f"sagemaker_{framework}",
        folder,
        ModelConfig(name=folder.name, backend=f"sagemaker_{framework}"),
        ConfigFile(script or folder),
        time_limit=given.timeout or _TIMEOUT,
        workers=given.workers,
        requirements=requirements,
        extras={
            "script": str(script or ""),
            "file": str(file or ""),
            "accept": given.default_accept,
            "log_level": str(given.log_level),
            "trusted": given.trusted,
        },
    )
    # Requirements may pin a transformers that is too old for anything but its pipeline.
    as_it_is = script or requirements or framework != "huggingface"
    return [artifact if as_it_is else huggingface.for_openai(artifact, options)]


def _among(places: list[Path], given: ScriptOptions) -> Path | None:
    name = (given.program or _USUAL).removesuffix(".py") + ".py"
    return next((place / name for place in places if (place / name).is_file()), None)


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

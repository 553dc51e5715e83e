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

_DEFAULT_SCRIPT = "inference.py"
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


def is_model(folder: Path, settings: ScriptOptions) -> bool:
    """Whether the folder itself holds a script or a Hugging Face model."""
    return bool(packed_script(folder, settings)) or huggingface.is_model(folder)


def packed_script(folder: Path, settings: ScriptOptions) -> Path | None:
    return _among([folder / "code", folder], settings)


def versions(folder: Path, options: LoadOptions) -> list[Artifact]:
    """Describe a script's folder or a Hugging Face model. Empty for any other folder."""
    settings = options.script
    folders = [folder / "code", folder]
    # The SDK packs a copy for the containers that fetch nothing, and may then allow no network.
    if settings.submitted and not (settings.submitted.remote and packed_script(folder, settings)):
        folders.insert(0, settings.submitted.folder(options.archive_limit))
    script = _among(folders, settings)
    is_pretrained = huggingface.is_model(folder) or settings.hub_model
    if script is None and settings.program:
        raise SetupError(
            f"SAGEMAKER_PROGRAM names `{settings.program}`, which is in none of "
            + ", ".join(map(str, folders))
        )
    if script is None and not is_pretrained:
        return []
    file = files.main_file(files.model_files(folder))
    framework = settings.framework or detect(script, file, is_pretrained)
    code = [each for each in folders if each != folder or (script and script.parent == folder)]
    requirements = next((p for at in code if (p := at / "requirements.txt").is_file()), None)
    artifact = Artifact(
        folder.name,
        1,
        f"sagemaker_{framework}",
        folder,
        ModelConfig(name=folder.name, backend=f"sagemaker_{framework}"),
        ConfigFile(script or folder),
        time_limit=settings.timeout or _TIMEOUT,
        workers=settings.workers,
        requirements=requirements,
        extras={
            "script": str(script or ""),
            "file": str(file or ""),
            "accept": settings.default_accept,
            "log_level": str(settings.log_level),
            "trusted": settings.trusted,
        },
    )
    # Requirements may pin a transformers that is too old for anything but its pipeline.
    as_it_is = script or requirements or framework != "huggingface"
    return [artifact if as_it_is else huggingface.with_own_runtime(artifact, options)]


def _among(folders: list[Path], settings: ScriptOptions) -> Path | None:
    name = (settings.program or _DEFAULT_SCRIPT).removesuffix(".py") + ".py"
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def detect(script: Path | None, file: Path | None, pretrained: bool) -> str:
    """Return the script's framework. `file` is the model file; `pretrained`, Hugging Face's."""
    if pretrained or script is None:
        return "huggingface"
    imported = _imports(script, set())
    framework = next((each for name, each in _BY_IMPORT.items() if name in imported), None)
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
    packages = set()
    for single, several in _IMPORT.findall(read_text(script)):
        packages |= {single, *re.findall(r"(?:^|,)\s*(\w+)", several)} - {""}
    for sibling in [script.with_name(f"{name}.py") for name in packages]:
        if sibling not in seen and os.path.isfile(sibling):
            packages |= _imports(sibling, seen)
    return packages


def _wraps_its_input(script: Path) -> bool:
    """Whether `predict_fn` makes the DMatrix itself, and so expects an array."""
    function = _PREDICT_FN.search(read_text(script))
    return function is not None and "DMatrix(" in function[0]

"""Find a folder's inference script, and describe the model that it makes."""

from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import files, huggingface
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import ModelConfig
from modelport.formats.sagemaker import frameworks
from modelport.formats.script_options import ScriptOptions

_USUAL = "inference.py"
_TIMEOUT = 60.0  # the toolkit's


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
    framework = given.framework or frameworks.detect(script, file, is_pretrained)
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

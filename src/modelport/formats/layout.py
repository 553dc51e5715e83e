"""Find the model in an artifact, however its maker packed it."""

from pathlib import Path

from modelport.formats import files, repository
from modelport.formats.sagemaker import scripts
from modelport.formats.sagemaker.options import ScriptOptions


def top(folder: Path, script: ScriptOptions) -> Path:
    """Past any folders that only wrap another."""
    path = folder
    while not (is_model(path, script) or is_repository(path) or files.model_files(path)):
        inside = repository.subfolders(path)
        if len(inside) != 1 or inside[0].is_symlink() or inside[0].name == "code":
            break
        path = inside[0]
    if not script.submitted:
        return path
    triton = repository.is_model_folder(path) or is_repository(path)
    # A script that was submitted apart knows its way from the very top.
    return path if triton or scripts.own(path, script) else folder


def is_model(folder: Path, script: ScriptOptions) -> bool:
    """A Triton model's folder, or a SageMaker model's. A repository may hold a stray script."""
    return repository.is_model_folder(folder) or (
        scripts.is_model(folder, script) and not is_repository(folder)
    )


def is_repository(folder: Path) -> bool:
    return not repository.is_model_folder(folder) and any(
        map(repository.is_model_folder, repository.subfolders(folder))
    )

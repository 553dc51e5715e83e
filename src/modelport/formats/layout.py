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
    """Triton's, TorchServe's or SageMaker's. A repository may hold a stray script."""
    return (
        repository.is_model_folder(folder)
        or _is_unpacked_archive(folder)
        or (scripts.is_model(folder, script) and not is_repository(folder))
    )


def archive_in(path: Path, script: ScriptOptions) -> Path | None:
    """The TorchServe archive that it is or only wraps: a .mar file, or an unpacked one."""
    if path.is_dir():
        path = top(path, script)
        if _is_unpacked_archive(path):
            return path
        found = list(path.glob("[!.]*.mar"))
        if len(found) != 1 or is_model(path, script) or is_repository(path):
            return None
        path = found[0]
    return path if path.suffix.lower() == ".mar" else None


def _is_unpacked_archive(folder: Path) -> bool:
    return (folder / "MAR-INF").is_dir()


def is_repository(folder: Path) -> bool:
    return not repository.is_model_folder(folder) and any(
        map(repository.is_model_folder, repository.subfolders(folder))
    )

"""Find the models behind the paths that a user gave."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import files, repository
from modelport.formats.artifact import Artifact, LoadOptions, Source


def discover(
    paths: Iterable[Path], repositories: Iterable[Path], options: LoadOptions
) -> list[Source]:
    """A path is a model file, a model's folder, or a repository of such folders."""
    found: list[Source] = []
    for path in paths:
        if not path.exists():
            raise SetupError(f"{path} does not exist")
        if not path.is_dir():
            found.append(Source(path.stem, path, partial(files.versions, path.absolute())))
        elif repository.is_model_folder(path):
            found.append(_folder(path, options))
        elif models := _repository(path, options):
            found += models
        else:
            raise SetupError(f"{path} holds no model folders; to serve files in it, name each file")
    for path in repositories:
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise SetupError(f"the model repository {path} {problem}")
        if (path / "config.pbtxt").is_file():
            raise SetupError(
                f"{path} is a model, not a repository; give its parent, or leave out the flag"
            )
        found += _repository(path, options)

    by_name: dict[str, Source] = {}
    for source in found:
        other = by_name.setdefault(source.name, source)
        if other.path.resolve() != source.path.resolve():
            by_name[source.name] = Source(
                source.name, other.path, partial(_clash, other.path, source.path)
            )
    return list(by_name.values())


def _repository(path: Path, options: LoadOptions) -> list[Source]:
    return [_folder(folder, options) for folder in repository.subfolders(path)]


def _folder(path: Path, options: LoadOptions) -> Source:
    folder = path.resolve() if path.name in ("", "..") else path.absolute()
    return Source(folder.name, path, partial(repository.versions, folder, options))


def _clash(first: Path, second: Path) -> list[Artifact]:
    raise SetupError(f"both {first} and {second} have this name; rename one")

"""A model's own Python environment: one that its settings name, or its requirements.txt."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import requirements
from modelport.formats.artifact import Artifact, LoadOptions
from modelport.formats.storage import archives
from modelport.formats.storage.cache import Lease

_KEY = "EXECUTION_ENV_PATH"
# The script gets no arguments, since conda's would take them for the name of an environment.
# Nor is it $0, which virtualenv's and uv's take as a sign that they are run and not sourced.
_ACTIVATE = 'script=$1 command=("${@:2}"); set --; . "$script" >&2; exec "${command[@]}"'
_PROBE = """\
import sys
if sys.version_info < (3, 9):
    sys.exit("it has Python %d.%d, and a model needs 3.9 or later" % sys.version_info[:2])
try:
    import numpy
except ImportError as error:
    sys.exit("it needs numpy (%s)" % str(error).strip().splitlines()[-1])
"""


@dataclass(frozen=True)
class Environment:
    """A Python other than the server's, in which a model's workers run."""

    python: tuple[str, ...]  # the command that starts it
    variables: dict[str, str]
    lease: Lease | None


def is_named(artifact: Artifact) -> bool:
    packed = artifact.runtime == "triton_python" and _KEY in artifact.config.parameters
    return packed or "environment" in artifact.extras or artifact.requirements is not None


def prepare(artifact: Artifact, options: LoadOptions) -> Environment | None:
    """Install or unpack a model's environment; None if the server's own will do. Blocks."""
    if artifact.requirements is None:
        return _unpack(artifact, options)
    folder = artifact.path if artifact.path.is_dir() else artifact.path.parent
    lease = requirements.installed(artifact.requirements, folder)
    if lease is None:
        return None
    programs = lease.folder / "bin"
    variables = {**os.environ, "PATH": os.pathsep.join([str(programs), *os.get_exec_path()])}
    return Environment((str(programs / "python"),), variables, lease)


def _unpack(artifact: Artifact, options: LoadOptions) -> Environment:
    """Unpack the environment that the settings name, and check that a worker can start in it."""
    parameters = artifact.config.parameters
    setting = artifact.extras.get("environment") or parameters[_KEY].string_value.strip()
    path = Path(setting.replace("$$TRITON_MODEL_DIRECTORY", str(artifact.folder))).expanduser()
    path, lease = path.absolute(), None
    try:
        if not setting or not path.exists():
            raise SetupError("it does not exist")
        if not path.is_dir():
            identity = f"{artifact.name}/{setting}" if "$$" in setting else setting
            lease = archives.unpacked(path, identity, options.archive_limit, environment=True)
        environment = _describe(_top(lease.folder) if lease else path, lease)
        _probe(environment)
    except SetupError as error:
        if lease is not None:
            lease.release()
        raise artifact.config_file.error(f"the environment {path}: {error}", _KEY) from None
    return environment


def _top(folder: Path) -> Path:
    """Return the environment's folder. An archive may hold that, or just what is in it."""
    while not (folder / "bin").is_dir() and len(children := list(folder.glob("*/"))) == 1:
        folder = children[0]
    return folder


def _describe(root: Path, lease: Lease | None) -> Environment:
    pythons = [path for name in ("python3", "python") if (path := root / "bin" / name).exists()]
    if not pythons:
        raise SetupError("it has no bin/python; expected a virtual or conda environment")
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONHOME"}
    variables["PYTHONNOUSERSITE"] = "1"
    for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):  # as Triton sets them
        variables[name] = os.pathsep.join(filter(None, [str(root / folder), variables.get(name)]))
    activate = root / "bin" / "activate"
    shell = ("bash", "-c", _ACTIVATE, "bash", str(activate)) if activate.is_file() else ()
    return Environment((*shell, str(pythons[0])), variables, lease)


def _probe(environment: Environment) -> None:
    try:
        done = subprocess.run(
            [*environment.python, "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment.variables,
            check=False,
        )
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be run: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise SetupError(lines[-1] if lines else f"its Python exited with status {done.returncode}")

"""Install a model's requirements.txt into the cache, and never into the server's environment.

An entry is a virtual environment that sees the server's packages behind its own. So pip adds only
what is missing or must differ, as it would in a container, and a second start installs nothing.
"""

import hashlib
import logging
import os
import re
import site
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from modelport.core.errors import SetupError, clip
from modelport.formats.documents import read_text
from modelport.formats.storage import cache
from modelport.formats.storage.remote import codeartifact, old_cache

log = logging.getLogger(__name__)

_MODEL_DIR = "/opt/ml/model/"
_ELSEWHERE = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "PYTHONHOME")
_MADE_BY_PIP = re.compile(r"build|__pycache__|\.git|.*\.egg-info")
_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")


def installed(file: Path, model_dir: Path) -> cache.Lease | None:
    """The environment, whose Python is `bin/python`; None if the file asks for nothing. Blocks."""
    as_saved = read_text(file)
    text = re.sub(rf"(?<![\w.]){_MODEL_DIR}", lambda _: f"{model_dir}/", as_saved)
    lines = _lines(text)
    if not lines:
        return None
    packages = _server_packages()
    present = sorted(p.name for folder in packages for p in Path(folder).glob("*-info"))
    name = f"requirements-{cache.digest((lines, list(_local_files(lines, file.parent, set()))))}"
    key = cache.digest((sys.executable, sys.version, packages, present))

    def fill(folder: Path) -> None:
        if not old_cache.copy_environment(name, key, folder):
            _install(folder, file, None if text == as_saved else text, packages)

    return cache.entry(name, key, fill)


def _lines(text: str) -> list[str]:
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.split("\n"))
    return [line for line in lines if line]


def _local_files(lines: list[str], folder: Path, seen: set[Path]) -> Iterator[str]:
    """Digests of the wheels, source folders and further lists that are named."""
    for line in lines:
        for word in re.sub(r"^-[rcef]|^--[a-z-]+=|\[.*?]|file:(//)?", " ", line).split():
            path = folder / word
            if path in seen or not os.path.exists(path):
                continue
            seen.add(path)
            if line.startswith(("-e", "--editable")):  # it is imported from where it is
                yield str(path)
            for file in _files_under(path):
                with file.open("rb") as content:
                    yield file.name + hashlib.file_digest(content, "sha256").hexdigest()
            if line.startswith(("-r", "-c", "--requirement", "--constraint")) and path.is_file():
                yield from _local_files(_lines(read_text(path)), path.parent, seen)


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, names, files in os.walk(path):
        names[:] = sorted(name for name in names if not _MADE_BY_PIP.fullmatch(name))
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(files)))


def _server_packages() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*user, *site.getsitepackages()) if os.path.isdir(folder)]


def _install(folder: Path, file: Path, rewritten: str | None, packages: list[str]) -> None:
    import venv

    log.info("Installing %s", file)
    venv.create(folder, symlinks=True)
    links = "".join(f"import site; site.addsitedir({name!a})\n" for name in packages)
    (next(folder.glob("lib/*/site-packages")) / "modelport-server.pth").write_text(links)
    source = file
    if rewritten is not None:
        source = folder / file.name
        source.write_text(rewritten, errors="surrogateescape")
    if not any(Path(name, "pip").is_dir() for name in packages):  # as in uv's environments
        _run(folder, file, ["ensurepip"], {})
    pip = ["pip", "install", "--no-input", "--disable-pip-version-check", "-r", str(source)]
    _run(folder, file, pip, {"PIP_USER": "0", **codeartifact.pip_variables()})
    for program in (folder / "bin").iterdir():
        _make_movable(program, folder)


def _run(folder: Path, file: Path, arguments: list[str], variables: dict[str, str]) -> None:
    done = subprocess.run(
        [folder / "bin/python", "-P", "-m", *arguments],
        cwd=file.parent,
        env={k: v for k, v in os.environ.items() if k not in _ELSEWHERE} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    output = _PASSWORD.sub("", done.stdout.decode(errors="replace")).strip()
    if done.returncode:
        log.error("%s said: %s", arguments[0], output)
        errors = re.findall(r"(?im)^error: (.*)", output) or ["the server's log says why"]
        raise SetupError(f"{file} cannot be installed: {clip(errors[-1], 300)}")


def _make_movable(program: Path, folder: Path) -> None:
    """Have a script find Python on the PATH, since its entry is about to be renamed."""
    if not program.is_symlink() and program.is_file():
        python, content = os.fsencode(folder / "bin/python"), program.read_bytes()
        if content.startswith(b"#!") and python in content[:1024]:
            program.write_bytes(content.replace(python, b"/usr/bin/env python", 1))

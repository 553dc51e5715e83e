"""Find what a model's code imports that is not there, by reading it. None of it is run."""

import ast
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import modelport
from modelport.core import extras
from modelport.tools.check.findings import Finding, Level

_COMPAT = Path(modelport.__file__).with_name("compat")
_TRITON = "triton_python_backend_utils"
_COMPAT_PACKAGES = {"triton": _TRITON, "python": _TRITON, "torchserve": "ts"}
_SAGEMAKER = (
    *("sagemaker_inference", "sagemaker_containers", "sagemaker_xgboost_container", "mms"),
    "sagemaker_huggingface_inference_toolkit",
)
_DISTRIBUTIONS = {
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
}
_CATCHING = ("ImportError", "ModuleNotFoundError", "Exception", "BaseException")


class _Use(NamedTuple):
    module: str  # with a dot in front for each level of a relative import
    name: str  # what is taken from it, if anything
    line: int
    level: Level  # only a warning where it may never be reached


class ImportScanner:
    """A scanner of one model's Python files, which reads each of them once."""

    def __init__(self, folders: Sequence[Path], runtime: str, own_packages: bool) -> None:
        """`folders` are on the model's path. With `own_packages` it has its own environment."""
        self._folders = folders
        self._own_packages = own_packages
        self._ours = _COMPAT_PACKAGES.get(runtime.partition("_")[0])
        self._provided = _SAGEMAKER if runtime.startswith("sagemaker") else ()
        self._seen: set[Path] = set()

    def scan(self, file: Path, level: Level = "error") -> Iterator[Finding]:
        """Yield the file's findings, and those of the model's own modules that it imports."""
        if file in self._seen or not file.is_file():
            return
        self._seen.add(file)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError, OSError) as error:
            problem = f"it cannot be read as Python: {getattr(error, 'msg', error)}"
            level = "warning" if self._own_packages else level  # whose Python may be newer
            yield Finding(level, problem, "fix it", str(file), getattr(error, "lineno", None))
            return
        for use in [*_uses(tree.body, level), *_attributes(tree)]:
            if modules := self._own_modules(use, file):
                for module in modules:
                    yield from self.scan(module, use.level)
            elif missing := self._problem(use):
                yield Finding(use.level, *missing, str(file), use.line)

    def _own_modules(self, use: _Use, importer: Path) -> list[Path]:
        parts = [*use.module.lstrip(".").split("."), use.name]
        depth = len(use.module) - len(use.module.lstrip("."))
        paths = []
        for folder in importer.parents[depth - 1 : depth] if depth else self._folders:
            for part in filter(None, parts):
                folder /= part  # noqa: PLW2901
                paths += [folder.with_name(f"{part}.py"), folder / "__init__.py", folder]
        return [path for path in paths if path.exists()]

    def _problem(self, use: _Use) -> tuple[str, str] | None:
        """Return the problem and its fix, if the import would fail."""
        top = use.module.partition(".")[0]
        if top == self._ours:
            if _is_in_compat(use):
                return None
            full_name = ".".join(filter(None, [use.module, use.name]))
            page = "torchserve" if top == "ts" else "triton"
            return f"`{full_name}` is not supported", f"do without it; see docs/{page}.md"
        if not top or top in self._provided or self._own_packages or importlib.util.find_spec(top):
            return None
        extra = extras.OF_PACKAGE.get(top)
        fix = extras.command(extra) if extra else f"pip install {_DISTRIBUTIONS.get(top, top)}"
        return f"`{top}` is not installed", fix


def _uses(nodes: Sequence[ast.AST], level: Level) -> Iterator[_Use]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (_Use(alias.name, "", node.lineno, level) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (_Use(module, a.name.strip("*"), node.lineno, level) for a in node.names)
        elif isinstance(node, ast.Try) and any(map(_catches_import_error, node.handlers)):
            yield from _uses([*node.handlers, *node.orelse, *node.finalbody], "warning")
        elif isinstance(node, ast.If) and _is_never_served(node.test):
            yield from _uses(node.orelse, level)
        elif not isinstance(node, ast.expr):
            sure = isinstance(node, ast.ClassDef | ast.Try | ast.With)
            yield from _uses([*ast.iter_child_nodes(node)], level if sure else "warning")


def _attributes(tree: ast.Module) -> Iterator[_Use]:
    """What is used of Triton's module, which models import whole."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
    names = {a.asname or a.name for node in imports for a in node.names if a.name == _TRITON}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in names:
            yield _Use(_TRITON, node.attr, node.lineno, "warning")


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or any(name in ast.unparse(handler.type) for name in _CATCHING)


def _is_never_served(test: ast.expr) -> bool:
    return ast.unparse(test).endswith(("TYPE_CHECKING", "__name__ == '__main__'"))


def _is_in_compat(use: _Use) -> bool:
    place = _COMPAT.joinpath(*use.module.split("."))
    file = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
    if not file.is_file() or not use.name:
        return file.is_file()
    if (place / use.name).is_dir() or (place / f"{use.name}.py").is_file():
        return True
    nodes = ast.walk(ast.parse(file.read_bytes()))
    fields = ("id", "name", "asname", "value")
    return any(getattr(node, field, None) == use.name for node in nodes for field in fields)

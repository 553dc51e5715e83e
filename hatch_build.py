"""Compile the hot path with mypyc: when a wheel is built, or as `python hatch_build.py`.

A wheel is built without it if that fails, as it does with no C compiler, or with
MODELPORT_COMPILED=0.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_spec = importlib.util.spec_from_file_location(
    "compiled", Path(__file__).parent / "src/modelport/compiled.py"
)
compiled: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(compiled)

_NEEDED = ["msgspec>=0.19", "mypy>=2.5,<2.6", "numpy>=1.26", "setuptools>=70"]
# No other package's types count, so the result is the same whatever else is installed.
_CHECKS = """
[mypy]
ignore_missing_imports = True
follow_imports = skip
[mypy-modelport.*,msgspec.*,numpy.*]
follow_imports = silent
"""


def build() -> None:
    from mypyc.build import mypycify
    from setuptools import setup

    digest = compiled.digest()
    with tempfile.TemporaryDirectory() as name:
        skipped = shutil.ignore_patterns("_compiled", "__pycache__")
        shutil.copytree(compiled.HERE, Path(name, "modelport"), ignore=skipped)
        os.chdir(name)
        Path("mypy.ini").write_text(_CHECKS)
        files = [f"modelport/{module.replace('.', '/')}.py" for module in compiled.MODULES]
        extensions = mypycify(files, opt_level="1", debug_level="0", group_name=compiled.GROUP)
        arguments = ["--quiet", "build_ext", "--build-lib=made", f"--parallel={os.cpu_count()}"]
        setup(name="modelport", packages=[], ext_modules=extensions, script_args=arguments)
        shutil.rmtree(compiled.FOLDER, ignore_errors=True)
        shutil.move("made/modelport", compiled.FOLDER)
    Path(compiled.STAMP).write_text(digest)


def _is_wanted() -> bool:
    compiler = (os.environ.get("CC") or "cc").split()[0]
    return os.environ.get("MODELPORT_COMPILED") != "0" and bool(shutil.which(compiler))


if __name__ == "__main__":
    if not compiled.is_current():
        build()
else:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Compile(BuildHookInterface):
        def dependencies(self) -> list[str]:
            return _NEEDED if _is_wanted() else []

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if not _is_wanted():
                return
            if subprocess.run([sys.executable, __file__], check=False).returncode:
                self.app.display_warning("modelport could not be compiled, and runs as source")
            elif version != "editable":
                build_data["artifacts"].append("src/modelport/_compiled")
                build_data |= {"pure_python": False, "infer_tag": True}

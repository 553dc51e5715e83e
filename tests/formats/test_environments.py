"""Models that bring their own Python environment, in which modelport is not installed."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import Server, alive, error, python_model, wait_for, write

REPORTER = """
def one(self, request):
    import importlib.util, multiprocessing, sys, own_package
    code = "__import__('triton_python_backend_utils').Tensor.__name__"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply_async(eval, [code])
        return info({
            "package": own_package.VALUE,
            "ours": bool(importlib.util.find_spec("uvloop")),
            "activated": os.environ.get("ACTIVATED"),
            "spawned": spawned.get(60),
            "parent": os.getppid(),
        })
"""


def environment(path, value=None):
    """With a `value`, it has numpy and a package of its own."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    if value is not None:
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": path}))
        write(packages / "own_package.py", f"VALUE = {value!r}")
        for part in Path(np.__file__).parents[1].glob("numpy*"):
            (packages / part.name).symlink_to(part)
        with (path / "bin/activate").open("a") as script:
            script.write("export ACTIVATED=yes\n")
    return path


def uses(path):
    return f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}'


@pytest.fixture(scope="module")
def server(folder):
    with Server("--model-repository", folder, "--model-control-mode=explicit") as running:
        yield running


@pytest.mark.parametrize("form", ["folder", "inside", "archive"])
def test_a_model_sees_only_its_own_environment(server, folder, tmp_path, form):
    made = environment(folder / form / "env" if form == "inside" else tmp_path / "my env", form)
    path = {"folder": made, "inside": "$$TRITON_MODEL_DIRECTORY/env"}.get(form)
    if form == "archive":
        shutil.make_archive(folder / form / "env", "gztar", made)
        shutil.rmtree(made)
        path = "$$TRITON_MODEL_DIRECTORY/env.tar.gz"
    python_model(folder, form, REPORTER, uses(path))
    server.load(form)
    seen = server.info(form)
    template = psutil.Process(seen.pop("parent"))
    assert seen == {"package": form, "ours": False, "activated": "yes", "spawned": "Tensor"}
    server.control("unload", form)
    wait_for(lambda: not alive(template))


def test_environments_that_cannot_work(server, folder, tmp_path):
    for path, message in (
        (tmp_path / "absent", "it does not exist"),
        (tmp_path, "it has no bin/python"),
        (environment(tmp_path / "empty"), "it needs numpy"),
        (write(tmp_path / "env.tar.gz", "text"), "env.tar.gz cannot be unpacked"),
    ):
        python_model(folder, "m", extra=uses(path))
        told = error(server.control("load", "m"))
        assert "m/config.pbtxt:4: the environment" in told
        assert message in told

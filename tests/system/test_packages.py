"""Install modelport into a fresh environment, and serve from there.

`make test-packages` also tries the other ways to install, with the Pythons in $PYTHONS.
"""

import os
import subprocess
import sys

import pytest

from harness import FREE_PORTS, ROOT, Server, write

pytestmark = pytest.mark.slow

PYTHONS = os.environ.get("PYTHONS", "").split()
WAYS = [("wheel", sys.executable, "numpy")]
if PYTHONS:
    WAYS += [(way, sys.executable, "numpy==1.26.*") for way in ("sdist", "git")]
    WAYS += [("image", sys.executable, ""), *(("wheel", python, "numpy") for python in PYTHONS)]
PLAIN = os.environ | {"MODELPORT_COMPILED": "0"}
MODEL = "class Model:\n    def predict(self, x: list[float]) -> float:\n        return sum(x)\n"


@pytest.fixture(scope="module")
def built(folder):
    """The wheel is made from the sdist."""
    subprocess.run([sys.executable, "-m", "build", "-o", folder, ROOT], env=PLAIN, check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{ROOT}"}


@pytest.mark.parametrize(("way", "python", "numpy"), WAYS)
def test_an_install_serves_a_model_and_the_console(
    built, tmp_path, monkeypatch, way, python, numpy
):
    place = tmp_path / "environment"
    monkeypatch.chdir(tmp_path)
    if way == "image":
        subprocess.run([ROOT / "deploy/install.sh", place, ROOT, "cpu", ""], env=PLAIN, check=True)
    else:
        subprocess.run([python, "-m", "venv", "--without-pip", place], check=True)
        pip = [sys.executable, "-m", "pip", "--python", place / "bin/python", "install", "-q"]
        subprocess.run([*pip, built[way], numpy], env=PLAIN, check=True)
    assert sum(path.lstat().st_size for path in place.rglob("*")) < 150e6

    class Installed(Server):
        program = (place / "bin/modelport", "serve", *FREE_PORTS)

    with Installed(write(tmp_path / "total.py", MODEL)) as server:
        assert server.generate("total", x=[1, 2]).json()["output"] == 3
        assert server.grpc().is_model_ready("total")
        for path in ("/ui/", "/ui/static/main.js", "/ui/state", "/openapi.json"):
            assert server.web.get(path).status_code == 200, path

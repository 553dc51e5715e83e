"""The example repository, and the code and commands that the docs show."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_iris

from harness import ROOT, Server, write

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

PAGES = sorted((ROOT / "docs").glob("*.md"))  # test_docs.py runs the README
BLOCKS = [
    block
    for page in PAGES
    for block in re.findall(r"```\w+\n(.*?)```", page.read_text(), re.DOTALL)
]
# A block that starts with a file's name is a model. A `$ curl` is followed by what it prints.
MODELS = dict(
    match.groups()
    for block in BLOCKS
    if (match := re.match(r"# (\w+\.py)\n(.*)", block, re.DOTALL))
)
CALLS = [
    call
    for block in BLOCKS
    for call in re.findall(r"^\$ (curl (?:.*\\\n)*.*)\n((?:[^$].*\n|\n)*)", block, re.MULTILINE)
]


@pytest.fixture(scope="module")
def server(folder):
    files = [write(folder / name, source) for name, source in MODELS.items()]
    with Server("--model-repository", ROOT / "examples/models", *files) as running:
        yield running


def shell(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout


def test_the_classifier_knows_its_flowers(server):
    features, species = load_iris(return_X_y=True)
    scores = server.infer("iris", {"measurements": features[::3].astype(np.float32)})["species"]
    assert (scores.argmax(axis=1) == species[::3]).mean() > 0.9


def test_the_classifiers_script_makes_the_same_model(server, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "models/iris/1/model.onnx").unlink()
    subprocess.run([sys.executable, tmp_path / "train_iris.py"], check=True)
    flowers = {"measurements": np.float32([[6, 3, 4.8, 1.8]])}
    with Server(tmp_path / "models/iris") as fresh:
        made, kept = (each.infer("iris", flowers)["species"] for each in (fresh, server))
    assert made == pytest.approx(kept, abs=0.01)


def test_the_python_model(server):
    assert server.infer("word_count", {"text": np.array([["a b c"], [""]], object)})[
        "words"
    ].tolist() == [[3], [0]]


@pytest.mark.parametrize("name", ["iris", "word_count"])
def test_the_printed_curl_line_works(name):
    with Server(ROOT / "examples/models" / name) as server:
        result = json.loads(shell(server.log.splitlines()[-1]))
    assert result["model_name"] == name
    assert result["outputs"][0]["data"]


def test_the_manuals_programs_run():
    programs = [block for block in BLOCKS if "modelport.Server(" in block]
    printed = [
        subprocess.check_output([sys.executable, "-c", p], cwd=ROOT, text=True) for p in programs
    ]
    assert printed == ["0\n", "[[4]]\n"]


def test_the_docs_show_what_the_server_returns(server):
    assert len(CALLS) >= 5
    for command, shown in CALLS:
        printed = shell(command.replace("localhost:8000", server.url))
        assert "".join(printed.split()) == "".join(shown.split()), command

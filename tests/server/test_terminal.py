"""What someone who works at a terminal gets: progress, colour, completion and reloading."""

import os
import pty
import re
import select
import subprocess
import sys

import pytest

from harness import SERVE, Server, one_line, python_model, tool, wait_for, write
from modelport.cli import completion, main

HANDLER = "import words\nclass Model:\n    def predict(self, text: str) -> str: return {}\n".format


@pytest.mark.parametrize("no_color", ["", "1"])
def test_progress_and_then_a_table(tmp_path, no_color):
    waits = f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)"
    python_model(tmp_path, "quick", extra="instance_group { count: 2 kind: KIND_CPU }")
    python_model(tmp_path, "slow", f"def initialize(self, args):\n    {waits}")
    ours, theirs = pty.openpty()
    env, shown = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}, bytearray()

    def shows(text):
        shown.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
        return text in shown

    with subprocess.Popen([*SERVE, tmp_path], stdout=theirs, stderr=theirs, env=env) as process:
        try:
            wait_for(lambda: shows(b"1 of 2 loaded; waiting for slow"))
            (tmp_path / "go").touch()
            wait_for(lambda: shows(b"Try it"))
        finally:
            process.terminate()
    os.close(ours), os.close(theirs)
    assert bool(re.search(rb"\x1b\[\d+m", shown)) != bool(no_color)
    assert b"  quick  1        python  2        ready" in re.sub(rb"\x1b\[\d+m", b"", shown)


def test_reload_follows_a_handler_and_its_helper_past_a_mistake(tmp_path):
    write(tmp_path / "words.py", "WORD = 'one'")
    path = write(tmp_path / "m.py", "not Python")

    def wait_for_output(word):
        wait_for(lambda: server.generate("m", text="x").json().get("output") == word)

    with Server(path, "--reload") as server:
        assert "failed: NameError" in server.log  # `not Python` is a valid expression
        write(path, HANDLER("words.WORD"))
        wait_for_output("one")
        write(tmp_path / "words.py", "WORD = 'two'")
        wait_for_output("two")
        write(path, HANDLER("("))
        wait_for(lambda: "goes on serving" in server.log)
        wait_for_output("two")
        write(path, HANDLER("text"))
        wait_for_output("x")
    assert "--reload goes with" in one_line(path, "--reload", "--on-demand")


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("che", "check"),
        ("serve --rel", "--reload"),
        ("sagemaker t", "train"),
        ("check a", "a.onnx"),
    ],
)
def test_completion_in_bash(tmp_path, words, offered):
    write(tmp_path / "a.onnx", "")
    complete = f"COMP_WORDS=(modelport {words}); COMP_CWORD={len(words.split())}; _shtab_modelport"
    script = f'{tool("completion", "bash")}\n{complete}; echo "${{COMPREPLY[@]}}"'
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).split() == [
        offered
    ]


def test_every_help_has_examples_and_waits_for_no_heavy_import():
    for parser in completion.parsers(main.make_parser()):
        assert re.search(r"examples:\n  .*modelport", parser.format_help()), parser.prog
    command = [sys.executable, "-Ximporttime", "-m", "modelport", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(numpy|asyncio|google|yaml|shtab)\n", imported)

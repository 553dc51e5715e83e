"""Measure what the training launcher adds to a script. See docs/performance.md."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from run import in_turns, report

LOUD = "import os\nfor _ in range(10_000): os.write(1, (b'x' * 99 + b'\\n') * 1000)"
MODELPORT = [sys.executable, "-m", "modelport"]


def measure(command: list[str], root: Path) -> tuple[float, list[float]]:
    """Its seconds, and the MB of all but the script, every 50 ms. Its output goes into a pipe."""
    began, samples = time.monotonic(), []
    variables = os.environ | {"MODELPORT_ML_ROOT": str(root)}
    with (
        subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as reader,
        psutil.Popen(command, stdout=reader.stdin, env=variables, cwd=root) as job,
    ):
        ended = os.pidfd_open(job.pid)
        while not select.select([ended], [], [], 0.05)[0]:
            with contextlib.suppress(psutil.Error):
                family = [job, *job.children(recursive=True)]
                if len(ours := [each for each in family if "-m" in each.cmdline()]) < len(family):
                    samples.append(sum(each.memory_full_info().pss for each in ours) / 2**20)
        os.close(ended)
        assert job.wait() == 0
    return time.monotonic() - began, samples


def main(root: Path) -> None:
    script, drivers = root / "input/data/code/train.py", root / "input/data/sm_drivers"
    for folder in (script.parent, drivers):
        folder.mkdir(parents=True)
    (drivers / "sourcecode.json").write_text(json.dumps({"entry_script": script.name}))
    bare = partial(measure, [sys.executable, str(script)], root)
    for words in (["sagemaker", "train"], ["train", str(script)]):
        ours, name = partial(measure, [*MODELPORT, *words], root), words[0]
        script.write_text("")
        pairs = [(a[0], b[0]) for a, b in in_turns(ours, bare, 21)]
        report(name, "empty, s", pairs, "the script alone")
        print(f"{name:10} adds {median(a - b for a, b in pairs):.3f} s")
        script.write_text(LOUD)
        runs = in_turns(ours, bare, 5)
        report(name, "1 GB, s", [(a[0], b[0]) for a, b in runs], "the script alone")
        memory = runs[-1][0][1]
        print(f"{name:10} MB: {memory[1]:.1f} at first, and {max(memory):.1f} at the most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

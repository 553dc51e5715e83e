"""Lay out training jobs as SageMaker does, and run them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from harness import alive, wait_for, write

MODELPORT = [sys.executable, "-m", "modelport"]
REPORT = """
import json, os, sys
with open(os.environ["SM_MODEL_DIR"] + "/report.json", "w") as file:
    json.dump({"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}, file)
"""
_CONFIG = tempfile.TemporaryDirectory()  # for the secret of jobs with several hosts
TORCHRUN = {"process_count_per_node": 1, "smp": None}
MPI = {"process_count_per_node": 1, "mpi_additional_options": None}


class Run:
    """A launcher that has begun. `inside` is a command that it runs under."""

    def __init__(self, *arguments, env=None, cwd=None, inside=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*inside, *MODELPORT, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ
            | {"OMP_NUM_THREADS": "1", "XDG_CONFIG_HOME": _CONFIG.name}
            | {k: str(v) for k, v in (env or {}).items()},
            cwd=cwd,
        )

    @property
    def output(self):
        return Path(self._log.name).read_bytes()

    @property
    def log(self):
        return self.output.decode(errors="replace")

    def says(self, text, times=1):
        wait_for(lambda: self.log.count(text) >= times or self.process.poll() is not None, 120)
        assert self.log.count(text) >= times, self.log

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ends(self, status=0):
        try:
            self.process.wait(180)
        finally:
            self.process.terminate()
        assert self.process.returncode == status, self.log
        return self


class Layout:
    """One host's /opt/ml. `settings` are the hyperparameters."""

    def __init__(self, root, settings=None, hosts=("algo-1",), current="algo-1", **resources):
        self.root = root
        self.put("input/config/hyperparameters.json", settings or {})
        self.put("input/config/inputdataconfig.json", {"train": {"TrainingInputMode": "File"}})
        resources |= {"current_host": current, "hosts": list(hosts)}
        self.put("input/config/resourceconfig.json", resources)

    def put(self, name, value):
        return write(self.root / name, json.dumps(value))

    def trainer(self, source=REPORT, name="train.py", distributed=None, **fields):
        write(self.root / "input/data/code" / name, source)
        self.put("input/data/sm_drivers/sourcecode.json", {"entry_script": name, **fields})
        self.put("input/data/sm_drivers/distributed.json", distributed)
        return self

    def start(self, inside=(), **env):
        return Run("sagemaker", "train", env={"MODELPORT_ML_ROOT": self.root, **env}, inside=inside)

    def report(self, **env):
        self.start(**env).ends()
        return json.loads((self.root / "model/report.json").read_text())

    @property
    def failure(self):
        """As much as SageMaker shows."""
        return (self.root / "output/failure").read_text()[:1024]

    def fails(self, status=1, **env):
        self.start(**env).ends(status)
        return self.failure


def stand_in(folder, name, source):
    """A program on PATH, for hardware that is not here. Returns that PATH."""
    write(folder / name, source).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def none_alive(processes):
    return not any(map(alive, processes))

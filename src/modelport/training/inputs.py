"""Read the files that the platform lays out, and count what the machine has."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from modelport.core.errors import SetupError, clip
from modelport.formats.documents import read_text

_TOOL_TIMEOUT = 60  # seconds for a device's tool


class Inputs:
    """The job's files under `input/config`, and the machine's devices. Raises SetupError."""

    def __init__(self, root: Path, resources: dict[str, Any] | None = None) -> None:
        self.root = root
        self.hyperparameters = read(root / "input/config/hyperparameters.json")
        self.channels = read(root / "input/config/inputdataconfig.json")
        path = root / "input/config/resourceconfig.json"
        self.resources = resources = resources or read(path)
        self.current = field(resources, "current_host", str, path) or socket.gethostname()
        self.hosts: list[str] = field(resources, "hosts", list, path) or [self.current]
        if self.current not in self.hosts or not all(isinstance(h, str) for h in self.hosts):
            raise SetupError(f"{path}: `hosts` must be names, with `{self.current}` among them")
        self.instance_type = field(resources, "current_instance_type", str, path) or "local"
        self.interface = field(resources, "network_interface_name", str, path) or "eth0"
        self.devices = count_devices()

    def channel_folders(self) -> dict[str, str]:
        return {name: str(self.root / "input/data" / name) for name in self.channels}


class Devices(NamedTuple):
    """The machine's processors, under the names that SM_TRAINING_ENV gives them."""

    num_cpus: int
    num_gpus: int
    num_neurons: int

    def processes(self, asked: object, where: object) -> int:
        """Return the number of processes for each host. An `asked` of 0 counts as unset."""
        return count(asked, where) or self.num_gpus or self.num_neurons or 1


def read(path: Path) -> dict[str, Any]:
    """Read a JSON object. A file that is missing, blank or `null` gives an empty one."""
    text = read_text(path) if path.exists() else ""
    try:
        value = json.loads(text if text.strip() else "null")
    except json.JSONDecodeError as error:  # its text may be a secret, so only the position is shown
        place = f"line {error.lineno}, column {error.colno}"
        raise SetupError(f"{path} is not valid JSON at {place}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {clip(error)}") from None
    if not isinstance(value, dict | None):
        raise SetupError(f"{path} holds a {type(value).__name__}; expected a JSON object")
    return value or {}


def field(fields: dict[str, Any], name: str, value_type: type, where: object) -> Any:
    value = fields.get(name)
    if not (value is None or isinstance(value, value_type)):
        expected = "a list" if value_type is list else "text"
        raise SetupError(f"{where}: `{name}` is {clip(json.dumps(value))}; expected {expected}")
    return value


def count(value: object, where: object) -> int:
    text = str(value or 0).strip().removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10):
        raise SetupError(f"{where} is `{clip(value)}`; expected a whole number")
    return int(text)


def decoded(value: object) -> Any:
    """Decode a hyperparameter. The platform makes each a string, which is JSON from the SDK."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def count_devices() -> Devices:
    lines = _output_of("nvidia-smi", "--list-gpus").splitlines()
    gpus = sum(line.startswith(b"GPU ") for line in lines)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # which that ignores
        gpus = min(gpus, sum(name.strip() not in ("", "-1") for name in visible.split(",")))
    try:
        chips = json.loads(_output_of("neuron-ls", "-j"))
        neurons = sum(int(chip.get("nc_count", 0)) for chip in chips)
    except (ValueError, TypeError, AttributeError):
        neurons = 0
    return Devices(os.cpu_count() or 1, gpus, neurons)


def _output_of(*command: str) -> bytes:
    if shutil.which(command[0]) is None:
        return b""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_TOOL_TIMEOUT)
    except (OSError, subprocess.SubprocessError):
        return b""

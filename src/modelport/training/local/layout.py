"""Lay out one host's /opt/ml, as ModelTrainer and the platform would."""

import fcntl
import json
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage.cache import Lease

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


@dataclass(frozen=True)
class TrainOptions:
    """What the user asked for. Its paths are absolute, and exist."""

    name: str
    source: Path
    script: str
    requirements: str | None
    channels: dict[str, str]  # each a path or a URL
    channels_as_given: dict[str, str]  # before their paths were made absolute
    hyperparameters: dict[str, str]
    distributed: dict[str, object]
    hosts: list[str]
    here: list[str]  # those of them that run on this machine
    interface: str
    port: int
    output: Path
    checkpoints: Path | None
    max_restarts: int


def fetch(place: str, holds: list[Lease]) -> Path:
    """A channel's folder or file on this machine."""
    if "://" not in place:
        return Path(place)
    from modelport.formats.storage.remote.mirror import Mirror

    mirror = Mirror(place, for_training=True)
    items, _ = mirror.list()
    if not items:
        raise SetupError(f"{mirror.url} does not exist")
    folder, hold = mirror.fetch("channel", "", items)
    holds.append(hold)
    return folder


def lay_out(root: Path, order: TrainOptions, host: str, channels: dict[str, Path]) -> None:
    """Data and code are linked, and not copied."""
    data, drivers = root / "input/data", root / "input/data/sm_drivers"
    for folder in (drivers, root / "input/config", root / "model", root / "output/data"):
        folder.mkdir(parents=True)
    for name, path in {**channels, "code": order.source}.items():
        link = data / name / path.name if path.is_file() else data / name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    if order.checkpoints:
        (root / "checkpoints").symlink_to(order.checkpoints)
    mode = {
        "TrainingInputMode": "File",
        "S3DistributionType": "FullyReplicated",
        "RecordWrapperType": "None",
    }
    files = {
        root / "input/config/hyperparameters.json": order.hyperparameters,
        root / "input/config/inputdataconfig.json": dict.fromkeys(
            [*channels, "code", "sm_drivers"], mode
        ),
        root / "input/config/resourceconfig.json": {
            "current_host": host,
            "current_instance_type": "local",
            "hosts": order.hosts,
            "network_interface_name": order.interface,
        },
        drivers / "sourcecode.json": {
            "entry_script": order.script,
            "requirements": order.requirements,
        },
        drivers / "distributed.json": order.distributed,
    }
    for path, value in files.items():
        path.write_text(json.dumps(value))


def variables(root: Path, order: TrainOptions) -> dict[str, str]:
    """What the platform would set, and what a machine needs that is not the job's alone."""
    found = {
        "TRAINING_JOB_NAME": order.name,
        "SM_MASTER_PORT": str(order.port),
        **({"SM_CHECKPOINT_DIR": str(root / "checkpoints")} if order.checkpoints else {}),
    }
    if order.distributed:
        found["GLOO_SOCKET_IFNAME"] = order.interface
        found["PET_MASTER_PORT"] = str(order.port)  # torchrun's, when it has one host
        found["OMPI_MCA_hwloc_base_binding_policy"] = "none"
    if order.distributed and len(order.here) > 1:  # Open MPI names its files by the machine
        found["OMPI_MCA_btl"] = "self,tcp"
    return found


def interface_to(others: list[str]) -> str:
    """The one by which this machine reaches them. No packet is sent."""
    for host in others:
        with suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            own = socket.inet_aton(probe.getsockname()[0])
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    if (
                        fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", name.encode()))[20:24]
                        == own
                    ):
                        return name
    if others:
        raise SetupError(f"there is no route to `{others[0]}`; check its name, or pass --interface")
    return "lo"


def free_port() -> int:
    """With a free one after it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError, OverflowError):
            port: int = first.getsockname()[1]
            with socket.create_server(("127.0.0.1", port + 1)):
                return port

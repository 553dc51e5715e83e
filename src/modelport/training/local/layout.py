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
    """The arguments of `modelport train`. Its paths are absolute, and exist."""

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


def fetch(location: str, leases: list[Lease]) -> Path:
    """Return a channel's folder or file on this machine, downloading it if need be."""
    if "://" not in location:
        return Path(location)
    from modelport.formats.storage.remote.mirror import Mirror

    mirror = Mirror(location, for_training=True)
    items, _ = mirror.list()
    if not items:
        raise SetupError(f"{mirror.url} does not exist")
    folder, lease = mirror.fetch("channel", "", items)
    leases.append(lease)
    return folder


def lay_out(root: Path, options: TrainOptions, host: str, channels: dict[str, Path]) -> None:
    """Make one host's folders and files. Data and code are linked, and not copied."""
    data, drivers = root / "input/data", root / "input/data/sm_drivers"
    for folder in (drivers, root / "input/config", root / "model", root / "output/data"):
        folder.mkdir(parents=True)
    for name, path in {**channels, "code": options.source}.items():
        link = data / name / path.name if path.is_file() else data / name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    if options.checkpoints:
        (root / "checkpoints").symlink_to(options.checkpoints)
    mode = {
        "TrainingInputMode": "File",
        "S3DistributionType": "FullyReplicated",
        "RecordWrapperType": "None",
    }
    files = {
        root / "input/config/hyperparameters.json": options.hyperparameters,
        root / "input/config/inputdataconfig.json": dict.fromkeys(
            [*channels, "code", "sm_drivers"], mode
        ),
        root / "input/config/resourceconfig.json": {
            "current_host": host,
            "current_instance_type": "local",
            "hosts": options.hosts,
            "network_interface_name": options.interface,
        },
        drivers / "sourcecode.json": {
            "entry_script": options.script,
            "requirements": options.requirements,
        },
        drivers / "distributed.json": options.distributed,
    }
    for path, value in files.items():
        path.write_text(json.dumps(value))


def variables(root: Path, options: TrainOptions) -> dict[str, str]:
    """What the platform would set, and what a machine needs that is not the job's alone."""
    added = {"TRAINING_JOB_NAME": options.name, "SM_MASTER_PORT": str(options.port)}
    if options.checkpoints:
        added["SM_CHECKPOINT_DIR"] = str(root / "checkpoints")
    if options.distributed:
        added["GLOO_SOCKET_IFNAME"] = options.interface
        added["PET_MASTER_PORT"] = str(options.port)  # torchrun's, when it has one host
        added["OMPI_MCA_hwloc_base_binding_policy"] = "none"
    if options.distributed and len(options.here) > 1:  # Open MPI names its files by the machine
        added["OMPI_MCA_btl"] = "self,tcp"
    return added


def interface_to(others: list[str]) -> str:
    """Return the interface by which this machine reaches the others. No packet is sent."""
    for host in others:
        with suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            address = socket.inet_aton(probe.getsockname()[0])
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    reply = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", name.encode()))
                    if reply[20:24] == address:
                        return name
    if others:
        raise SetupError(f"there is no route to `{others[0]}`; check its name, or pass --interface")
    return "lo"


def free_port() -> int:
    """Return a free port that has a free one after it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError, OverflowError):
            port: int = first.getsockname()[1]
            with socket.create_server(("127.0.0.1", port + 1)):
                return port

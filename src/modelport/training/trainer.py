"""A job as the SDK's ModelTrainer lays it out. sagemaker-train 1.27 is the reference."""

import json
import os
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from modelport.core.errors import SetupError
from modelport.formats.documents import read_text
from modelport.training import inputs, programs
from modelport.training.inputs import Inputs
from modelport.training.job import Cluster, LaunchMode, TrainingJob, log_level

DRIVERS = "input/data/sm_drivers"
_DRIVER = re.compile(r'Running (\w+) Driver"\s+\S+ \S*/distributed_drivers/(.+)')
_MODES = {"torchrun_driver.py": LaunchMode.TORCHRUN, "mpi_driver.py": LaunchMode.MPI}


def read(config: Inputs, scratch: Path) -> TrainingJob:
    """Describe the job. Raises SetupError."""
    root, path = config.root, config.root / DRIVERS / "sourcecode.json"
    source, distributed = inputs.read(path), inputs.read(root / DRIVERS / "distributed.json")
    names = "entry_script", "command", "source_dir", "requirements"
    entry, command, packed, requirements = (inputs.field(source, n, str, path) or "" for n in names)
    if not (entry or command.strip()):
        raise SetupError(f"{path} has neither an `entry_script` nor a `command`")
    cluster = Cluster(sorted(config.hosts), config.current, config.instance_type, config.interface)
    values = {name: _decoded(value) for name, value in config.hyperparameters.items()}
    code, level = root / "input/data/code", log_level()
    variables = _variables(config, cluster, values, level)
    variables["SM_SOURCE_DIR"] = str(code)
    variables["SM_ENTRY_SCRIPT"] = _text(source.get("entry_script", ""))
    if distributed:
        variables["SM_DISTRIBUTED_DRIVER_DIR"] = str(root / DRIVERS / "distributed_drivers")
        variables["SM_DISTRIBUTED_CONFIG"] = _text(distributed)
    folder = code if packed or code.is_dir() else Path.cwd()
    job = TrainingJob(cluster, folder, variables, values, level)
    if command.strip():  # the SDK, too, makes one line of it
        words = (shlex.quote(str(word)) for word in inputs.field(source, "args", list, path) or ())
        line = " ".join([*command.split(), *words])
        job.program = [shutil.which("bash") or "/bin/sh", "-ec", line]
    elif (driver := _driver(root, distributed)) not in ("", *_MODES):
        job.program = [sys.executable, driver]
    else:
        # The reference decodes each value a second time, for the command line alone.
        job.arguments = [w for k, v in values.items() for w in (f"--{k}", _text(_decoded(v)))]
        if driver:
            where = root / DRIVERS / "distributed.json"
            asked = distributed.get("process_count_per_node")
            job.mode = _MODES[driver]
            job.per_host = config.devices.processes(asked, f"{where}: `process_count_per_node`")
            options = inputs.field(distributed, "mpi_additional_options", list, where) or ()
            job.mpi_options = list(map(str, options))
        if entry.endswith(".py"):
            job.script = [programs.relative(entry)]
        elif driver or not entry.endswith(".sh"):
            expected = ".py, as the job is distributed" if driver else ".py or .sh"
            raise SetupError(f"{path}: the `entry_script` is `{entry}`; expected {expected}")
    entry = "" if command.strip() else entry
    job.prepare = partial(_prepare, job, packed, entry, requirements, scratch)
    return job


def _prepare(
    job: TrainingJob, packed: str, entry: str, requirements: str, scratch: Path
) -> list[str]:
    folder = job.folder
    if packed.endswith(".tar.gz"):
        from modelport.formats.storage import archives

        archives.unpack_into(folder / os.path.basename(packed), folder)
    if entry:
        programs.check_file(folder, entry, "entry script")
    if not (job.script or job.program):
        job.program = programs.executable(folder, entry, scratch)
    if requirements == "auto" and not (folder / requirements).exists():  # from JumpStart
        requirements = "requirements.txt" if (folder / "requirements.txt").is_file() else ""
    if requirements:
        programs.check_file(folder, requirements, "requirements file")
    return ["-r", requirements] if requirements else []


def _driver(root: Path, distributed: dict[str, Any]) -> str:
    """Return the name of one of the SDK's, or the path of the user's, which sm_train.sh names."""
    script = root / DRIVERS / "sm_train.sh"
    if named := script.is_file() and _DRIVER.search(read_text(script)):
        name = named[2].strip()
        if named[1] in ("Torchrun", "MPI") and name in _MODES:
            return name
        programs.check_file(root / DRIVERS / "distributed_drivers", name, "driver")
        return str(root / DRIVERS / "distributed_drivers" / name)
    if "mpi_additional_options" in distributed:
        return "mpi_driver.py"
    if distributed.keys() - {"process_count_per_node", "smp"}:
        raise SetupError(f"distributed.json is for a driver of your own, and {script} names none")
    return "torchrun_driver.py" if distributed else ""


def _decoded(value: object) -> Any:
    """The booleans are our own rule: the SDK leaves `True` as text."""
    is_boolean = isinstance(value, str) and value.lower() in ("true", "false")
    return inputs.decoded(str(value).lower() if is_boolean else value)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _variables(
    config: Inputs, cluster: Cluster, values: dict[str, Any], level: int
) -> dict[str, str]:
    root, channels = config.root, config.channel_folders()
    both = {  # each is a variable, and in SM_TRAINING_ENV
        "current_host": cluster.current,
        "current_instance_type": cluster.instance_type,
        "hosts": cluster.hosts,
        "master_addr": cluster.hosts[0],
        "master_port": cluster.port,
        "input_data_config": config.channels,
        "input_config_dir": str(root / "input/config"),
        "input_data_dir": str(root / "input/data"),
        "input_dir": str(root / "input"),
        "log_level": level,
        "model_dir": str(root / "model"),
        "network_interface_name": cluster.interface,
        **config.devices._asdict(),
        "output_data_dir": str(root / "output/data"),
        "resource_config": config.resources,
    }
    name = os.environ.get("TRAINING_JOB_NAME")
    extra = {"channel_input_dirs": channels, "hyperparameters": values, "job_name": name}
    named = {
        **both,
        "output_dir": str(root / "output"),
        "output_failure": str(root / "output/failure"),
        "host_count": len(cluster.hosts),
        "current_host_rank": cluster.hosts.index(cluster.current),
        "channels": list(channels),
        **{f"channel_{k}": v for k, v in channels.items()},
        **{f"channel_{k.replace('-', '_')}": v for k, v in channels.items() if "-" in k},
        "hps": values,
        **{f"hp_{k.replace('-', '_')}": v for k, v in values.items()},
        "training_env": extra | both,
    }
    return {f"SM_{key.upper()}": _text(value) for key, value in named.items()}

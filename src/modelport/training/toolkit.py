"""A job in the estimators' older convention.

The reference is sagemaker-training 5.1, under sagemaker-pytorch-training 3.0.
"""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from modelport.core.errors import SetupError
from modelport.formats.ml_root import relocated
from modelport.training import inputs, programs, waiting
from modelport.training.inputs import Inputs
from modelport.training.job import Cluster, LaunchMode, TrainingJob, log_level

# The toolkit reads these itself. The others with its prefix are the framework's.
_RESERVED = (
    "program", "submit_directory", "enable_cloudwatch_metrics", "region", "container_log_level",
    "job_name", "s3_output",
)  # fmt: skip
_UNPREFIXED = ("default_user_module_name", "_tuning_objective_metric")
_MODES = {
    "mpi": LaunchMode.MPI,
    "pytorch_ddp": LaunchMode.TORCHRUN,
    "torch_distributed": LaunchMode.TORCHRUN,
    "distributed_dataparallel": LaunchMode.TORCHRUN,
    "parameter_server": None,
    "pytorch_xla_multi_worker": None,
    "multi_worker_mirrored_strategy": None,
}


def program_of(config: Inputs) -> str:
    named = inputs.decoded(config.hyperparameters.get("sagemaker_program"))
    return os.environ.get("SAGEMAKER_PROGRAM") or str(named or "")


def switch_of(hps: dict[str, Any]) -> str:
    """Return the kind of distribution that the hyperparameters turn on, if any."""
    off = None, False, "False"
    return next((name for name in _MODES if hps.get(f"sagemaker_{name}_enabled") not in off), "")


def describe(config: Inputs, hps: dict[str, Any]) -> dict[str, Any]:
    """Return SM_TRAINING_ENV, for these decoded hyperparameters. Raises SetupError."""
    reserved, program = _reserved(hps), program_of(config)
    source = reserved.get("submit_directory") or os.environ.get("SAGEMAKER_SUBMIT_DIRECTORY")
    return _facts(config, reserved, bool(switch_of(hps))) | {
        "hyperparameters": {
            k: v for k, v in hps.items() if not (k.startswith("sagemaker_") or k in _UNPREFIXED)
        },
        "log_level": log_level(reserved.get("container_log_level", 20)),
        "module_dir": str(source or config.root / "code"),
        "module_name": program.removesuffix(".py"),
        "user_entry_point": program,
    }


def arguments_of(values: dict[str, Any]) -> list[str]:
    return [w for k in sorted(values) for w in ("-" * min(2, len(k)) + k, _word(values[k]))]


def _reserved(hps: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix("sagemaker_"): v for k, v in hps.items() if k.startswith("sagemaker_")}


def read(config: Inputs, scratch: Path) -> TrainingJob:
    """Describe the job. Raises SetupError."""
    hps = {name: inputs.decoded(value) for name, value in config.hyperparameters.items()}
    reserved, switch = _reserved(hps), switch_of(hps)
    if switch and _MODES[switch] is None:
        raise SetupError(f"`sagemaker_{switch}_enabled` is not supported; use torchrun or MPI")
    facts = describe(config, hps)
    code, program, source = config.root / "code", program_of(config), facts["module_dir"]
    values, level = facts["hyperparameters"], facts["log_level"]
    takes_part = switch and config.current in facts["distribution_hosts"]
    hosts = facts["distribution_hosts"] if takes_part else config.hosts
    cluster = Cluster(hosts, config.current, config.instance_type, config.interface)
    variables = variables_of(facts) | {
        "CURRENT_HOST": config.current,
        "SAGEMAKER_JOB_NAME": str(reserved.get("job_name", "")),
        "SAGEMAKER_REGION": str(reserved.get("region") or os.environ.get("AWS_DEFAULT_REGION", "")),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")])),
    }
    job = TrainingJob(cluster, code, variables, values, level, arguments=arguments_of(values))
    job.defaults = {  # the PyTorch container's, on which `init_process_group()` relies
        "MASTER_ADDR": facts["master_hostname"],
        "MASTER_PORT": str(cluster.port),
        "NCCL_SOCKET_IFNAME": config.interface,
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
    }
    if takes_part:
        job.mode = _MODES[switch] or LaunchMode.ALONE
        name = "mpi_num_of_processes_per_host"
        job.per_host = config.devices.processes(reserved.get(name), f"`sagemaker_{name}`")
        job.total = inputs.count(reserved.get("mpi_num_processes"), "`sagemaker_mpi_num_processes`")
        _read_mpi_options(job, str(reserved.get("mpi_custom_mpi_options") or ""))
    job.script = [programs.relative(program)] if program.endswith(".py") else []
    job.prepare = partial(_prepare, job, config, program, source, scratch)
    return job


def _read_mpi_options(job: TrainingJob, text: str) -> None:
    """Set mpirun's options. `--NCCL_DEBUG` is the toolkit's own."""
    words = text.replace("--NCCL_DEBUG=", "--NCCL_DEBUG ").split()
    if "--NCCL_DEBUG" in words[:-1]:
        at = words.index("--NCCL_DEBUG")
        words[at : at + 2] = "-x", f"NCCL_DEBUG={words[at + 1]}"
    for names, value in ((("-bind-to", "--bind-to"), "none"), (("-map-by", "--map-by"), "slot")):
        words += [] if set(names) & set(words) else [names[0], value]
    job.mpi_options = words


def _prepare(
    job: TrainingJob, config: Inputs, program: str, source: str, scratch: Path
) -> list[str]:
    code = job.folder
    code.mkdir(parents=True, exist_ok=True)
    if not os.listdir(code):
        _fetch(source, config.root, scratch, job.variables["SAGEMAKER_REGION"])
    if len(config.hosts) > 1:
        waiting.until_named(config.hosts)
    requirements = ["-r", "requirements.txt"] if (code / "requirements.txt").is_file() else []
    if (code / "setup.py").is_file() and not program.endswith(".sh"):
        job.script = ["-m", program.removesuffix(".py")]
        return [".", *requirements]
    programs.check_file(code, program, "program")
    if not job.script:
        if job.mode is LaunchMode.TORCHRUN:
            raise SetupError(f"the program is `{program}`; expected .py, as torchrun runs it")
        job.program = programs.executable(code, program, scratch)
    return requirements if job.script else []


def _fetch(source: str, root: Path, scratch: Path, region: str) -> None:
    import tarfile

    from modelport.formats.storage import archives

    code, path = root / "code", Path(source.removeprefix("file://"))
    if source.startswith("s3://"):
        from modelport.formats.storage.remote.s3 import S3Store

        path = scratch / "sourcedir.tar.gz"
        S3Store(source, region, os.environ.get("S3_ENDPOINT_URL")).save(path)
    else:
        path = relocated(path, root)
    if not path.exists():
        raise SetupError(f"the `sagemaker_submit_directory` {source} does not exist")
    if path.is_dir():
        shutil.copytree(path, code, dirs_exist_ok=True)
    elif archives.stem(path) or tarfile.is_tarfile(path):
        archives.unpack_into(path, code)
    else:
        shutil.copy2(path, code)


def _word(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={value[key]}" for key in sorted(value))
    return "" if value is None else str(value)


def _facts(config: Inputs, reserved: dict[str, Any], distributed: bool) -> dict[str, Any]:
    """Most of SM_TRAINING_ENV."""
    root, resources = config.root, config.resources
    group = resources.get("current_group_name", "homogeneousCluster")
    chosen = reserved.get("distribution_instance_groups", [group] if distributed else [])
    try:
        groups = {
            each["instance_group_name"]: each for each in resources.get("instance_groups") or ()
        }
        hosts = [host for name, each in groups.items() if name in chosen for host in each["hosts"]]
    except (KeyError, TypeError):
        raise SetupError(
            "resourceconfig.json: each of `instance_groups` needs a name and hosts"
        ) from None
    hosts = hosts if groups else config.hosts
    master = (hosts or config.hosts)[0]
    return {
        "additional_framework_parameters": {
            f"sagemaker_{k}": v for k, v in reserved.items() if k not in _RESERVED
        },
        "channel_input_dirs": config.channel_folders(),
        "current_host": config.current,
        "current_instance_group": group,
        "current_instance_group_hosts": groups.get(group, {}).get("hosts", []),
        "current_instance_type": config.instance_type,
        "distribution_hosts": hosts,
        "distribution_instance_groups": chosen,
        "framework_module": os.environ.get("SAGEMAKER_TRAINING_MODULE"),
        "hosts": config.hosts,
        "input_config_dir": str(root / "input/config"),
        "input_data_config": config.channels,
        "input_dir": str(root / "input"),
        "instance_groups": list(groups),
        "instance_groups_dict": groups,
        "is_hetero": len(groups) > 1,
        "is_master": config.current == master,
        "is_modelparallel_enabled": None,
        "is_smddpmprun_installed": bool(shutil.which("smddpmprun")),
        "is_smddprun_installed": bool(shutil.which("smddprun")),
        "job_name": os.environ.get("TRAINING_JOB_NAME"),
        "master_hostname": master,
        "model_dir": str(root / "model"),
        "network_interface_name": config.interface,
        **config.devices._asdict(),
        "output_data_dir": str(root / "output/data"),
        "output_dir": str(root / "output"),
        "output_intermediate_dir": str(root / "output/intermediate"),
        "resource_config": resources,
        "topology": resources.get("topology", []),
    }


def variables_of(facts: dict[str, Any]) -> dict[str, str]:
    named = dict(facts)
    values, channels = named.pop("hyperparameters"), named.pop("channel_input_dirs")
    named["framework_params"] = named.pop("additional_framework_parameters")
    for name in facts:  # which only SM_TRAINING_ENV has
        inner = name.startswith("is_") and name != "is_hetero"
        if inner or name in ("distribution_hosts", "job_name", "master_hostname"):
            del named[name]
    if not named["topology"]:
        del named["topology"]
    named |= {"hps": values, "channels": sorted(channels), "user_args": arguments_of(values)}
    named |= {f"channel_{name}": path for name, path in channels.items()}
    named |= {f"hp_{name}": value for name, value in values.items()} | {"training_env": facts}

    def text(value: object) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, sort_keys=True, separators=(",", ":"))

    return {f"SM_{name.upper()}": text(value) for name, value in named.items()}

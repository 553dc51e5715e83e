"""A job's command line and environment, under torchrun, under mpirun, or by itself."""

import importlib.util
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from modelport.training import programs, waiting
from modelport.training.job import LaunchMode, TrainingJob

# By instance type: whether its EFA also does RDMA.
_EFA = {
    "ml.g4dn.8xlarge": False,
    "ml.g4dn.12xlarge": False,
    "ml.g5.48xlarge": False,
    "ml.p3dn.24xlarge": False,
    "ml.p4d.24xlarge": True,
    "ml.p4de.24xlarge": True,
    "ml.p5.48xlarge": False,
    "ml.p5e.48xlarge": True,
    "ml.p6e-gb200.36xlarge": True,
    "ml.trn1.32xlarge": True,
}
_TORCHRUN_TIMEOUT = 900  # seconds, by default, for the other hosts


def added_variables(job: TrainingJob) -> dict[str, str]:
    """Return the variables that the job gets beside the launcher's own."""
    defaults = {"PYTHONUNBUFFERED": "1", **job.defaults, **_network(job)}
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return chosen | {name: value for name, value in job.variables.items() if "=" not in name}


def toolkit_variables(root: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Let a script import `sagemaker_training`: AWS's if that is installed, or else ours."""
    added = {"SAGEMAKER_BASE_DIR": str(root)}
    importlib.invalidate_caches()  # the job's requirements may have brought it
    if importlib.util.find_spec("sagemaker_training") is None:
        paths = variables.get("PYTHONPATH"), str(Path(__file__).with_name("importable"))
        added["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return added


def command(job: TrainingJob, python: list[str] | None = None, agent: str = "") -> list[str]:
    """Return the command. For MPI, `python` starts each rank and `agent` reaches other hosts."""
    if job.mode is LaunchMode.TORCHRUN:
        return [*_torchrun(job), *job.script, *job.arguments]
    is_mpi = job.mode is LaunchMode.MPI
    start = [*(python or [sys.executable]), *(["-m", "mpi4py"] if is_mpi else [])]
    words = [*(job.program or [*start, *job.script]), *job.arguments]
    return [*_mpirun(job, agent), *words] if is_mpi else words


def _network(job: TrainingJob) -> dict[str, str]:
    if job.mode is LaunchMode.ALONE:
        return {}
    cluster = job.cluster
    variables = {"NCCL_SOCKET_IFNAME": cluster.interface}
    if cluster.instance_type in _EFA or job.mode is LaunchMode.TORCHRUN:
        variables["NCCL_PROTO"] = "simple"
    if cluster.instance_type in _EFA:
        variables["FI_PROVIDER"] = "efa"
    if _EFA.get(cluster.instance_type):
        variables |= {"FI_EFA_USE_DEVICE_RDMA": "1", "RDMAV_FORK_SAFE": "1"}
    return variables


def _torchrun(job: TrainingJob) -> list[str]:
    hosts = job.cluster.hosts
    words = []
    if os.environ.get("RUN_NEURON_PARALLEL_COMPILE") == "1":
        words.append("neuron_parallel_compile")
    words += [programs.find("torchrun", "it comes with torch"), f"--nnodes={len(hosts)}"]
    words.append(f"--nproc_per_node={job.per_host}")
    if len(hosts) > 1:
        words += [f"--master_addr={hosts[0]}", f"--master_port={job.cluster.port}"]
        words.append(f"--node_rank={hosts.index(job.cluster.current)}")
        if waiting.limit() >= _TORCHRUN_TIMEOUT:  # ours must come first, as it names the host
            words.append(f"--rdzv_conf=timeout={waiting.limit() + 60}")
    return words


def _mpirun(job: TrainingJob, agent: str) -> list[str]:
    cluster = job.cluster
    hosts = cluster.hosts if len(cluster.hosts) > 1 else ["localhost"]
    settings = {
        "plm_rsh_no_tree_spawn": "1",
        "pml": "ob1",
        "btl": "^openib",
        "orte_abort_on_non_zero_status": "1",
        "btl_vader_single_copy_mechanism": "none",
        "plm_rsh_num_concurrent": str(len(hosts)),
        **({"plm_rsh_agent": agent} if agent else {}),
    }
    if cluster.interface in dict(socket.if_nameindex()).values():
        settings |= dict.fromkeys(("btl_tcp_if_include", "oob_tcp_if_include"), cluster.interface)
    words = [programs.find("mpirun", "install Open MPI")]
    words += ["--host", ",".join(f"{host}:{job.per_host}" for host in hosts)]
    words += ["-np", str(job.total or job.per_host * len(hosts))]
    words += ["--allow-run-as-root", "--tag-output"]
    for name, value in settings.items():  # mpirun rejects one that is given twice
        if not _is_set(name, job.mpi_options, os.environ):
            words += ["-mca", name, value]
    # Each host's own launcher gives its ranks the rest, but a shell cannot carry every name.
    added = added_variables(job)
    for name in [*_network(job), *(name for name in added if not name.isidentifier())]:
        if not any(option.partition("=")[0] == name for option in job.mpi_options):
            words += ["-x", f"{name}={added[name]}" if name in _network(job) else name]
    return words + job.mpi_options


def _is_set(name: str, options: list[str], variables: Mapping[str, str]) -> bool:
    names = {name, name.replace("_if_include", "_if_exclude")}
    return any(each in options or f"OMPI_MCA_{each}" in variables for each in names)

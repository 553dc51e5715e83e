"""Real torchrun and mpirun jobs: on one machine, and across network namespaces."""

import contextlib
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import psutil
import pytest

from harness import wait_for, write
from jobs import MPI, TORCHRUN, Layout, Run, none_alive, stand_in
from modelport.training.diagnosis import Diagnosis

pytestmark = [
    pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI"),
    pytest.mark.slow,
]

GRADIENTS = """
import json, os, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x, y, net = torch.randn(8, 3), torch.randn(8, 1), torch.nn.Linear(3, 1)
shared = torch.nn.parallel.DistributedDataParallel(net)
torch.nn.functional.mse_loss(shared(x[rank::ranks]), y[rank::ranks]).backward()
with open(f"{os.environ['SM_MODEL_DIR']}/{rank}.json", "w") as file:
    json.dump(net.weight.grad[0].tolist(), file)
dist.barrier()
os._exit(0)  # gloo's threads sometimes abort the interpreter while it shuts down
"""
JOIN = {
    "torchrun": """
import torch.distributed as dist
dist.init_process_group("gloo")
rank, ranks, barrier = dist.get_rank(), dist.get_world_size(), dist.barrier
""",
    "mpi": """
from mpi4py.MPI import COMM_WORLD as world
rank, ranks, barrier = world.rank, world.size, world.Barrier
""",
}
ACT = """
import json, os, signal, sys, time
how, folder = os.environ["SM_HP_HOW"], os.environ["SM_MODEL_DIR"]
def note(*_):
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump([ranks, os.environ["SM_CURRENT_HOST"], sys.argv[1:]], file)
barrier()
if how == "wait":
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5 * rank), note(), sys.exit(0)))
    print("rank is waiting")
    time.sleep(300)
if rank == 1 and how == "raise": raise ValueError("a bad batch")
if rank == 1 and how == "kill": os.kill(os.getpid(), 9)
if rank == 1 and how == "exit": sys.exit(7)
note()
barrier()
"""
CONFIG = {"torchrun": TORCHRUN, "mpi": MPI}
ENDS = {
    "raise": (1, "ValueError: a bad batch"),
    "kill": (137, "Rank 1 was killed by SIGKILL. The kernel sends that when memory runs out"),
    "exit": (7, "Rank 1 exited with status 7."),
}
AWKWARD = "a b 'c\" $HOME `id`;\n*"
either = pytest.mark.parametrize("way", list(JOIN))
mostly_mpi = pytest.mark.parametrize(
    "way", [pytest.param(w, marks=[pytest.mark.thorough] if w == "torchrun" else []) for w in JOIN]
)


def train(folder, source, *flags, **options):
    return Run("train", write(folder / "train.py", source), *flags, cwd=folder, **options)


def packed(folder):
    with tarfile.open(folder / "out/model.tar.gz") as archive:
        return {member.name: json.load(archive.extractfile(member)) for member in archive}


def two_ranks(folder, way, how, *flags):
    flags = ["--hp", f"how={how}", *(["--mpi"] * (way == "mpi")), *(flags or ["--nproc=2"])]
    return train(folder, JOIN[way] + ACT, *flags)


def test_two_ranks_have_the_gradients_of_one(tmp_path):
    train(tmp_path, GRADIENTS, "--nproc=1").ends()
    alone = pytest.approx(packed(tmp_path)["0.json"], abs=1e-6)
    train(tmp_path, GRADIENTS, "--nproc=2").ends()
    assert packed(tmp_path) == {"0.json": alone, "1.json": alone}


@pytest.mark.parametrize(
    ("way", "how"),
    [
        pytest.param(
            way, how, marks=[pytest.mark.thorough] if way == "torchrun" and how != "raise" else []
        )
        for way in JOIN
        for how in ENDS
    ],
)
def test_the_first_rank_to_fail_is_the_cause(tmp_path, way, how):
    status, message = ENDS[how]
    run = two_ranks(tmp_path, way, how).ends(status)
    if how == "exit" and "show_help.c" in run.log:  # Open MPI 4.1 garbled the line with the rank
        message = message.replace("Rank 1", "A rank")
    assert (tmp_path / "out/failure").read_text().startswith(message)


def test_a_line_that_mpirun_read_in_pieces_is_put_together():
    causes = Diagnosis(distributed=True)
    for piece in [
        "1]<stderr>:Traceback (most recent call last):\n",
        '1]<stderr>:  File "train.py", line 9, in <module>\n',
        *("1]<stderr>:ValueError", "1]<stderr>:: ", "0]<stdout>:step 7\n"),
        *("1]<stderr>:a bad batch", "1]<stderr>:\n"),
    ]:
        causes.read(f"[1,{piece}".encode())
    assert causes.outcome(1, False).reason.startswith("ValueError: a bad batch\nRank 1 exited")


@either
def test_sigterm_reaches_every_rank_and_each_may_save(tmp_path, way):
    run = two_ranks(tmp_path, way, "wait")
    run.says("rank is waiting", 2)
    family = run.family()
    run.process.terminate()
    run.ends()
    assert sorted(packed(tmp_path)) == ["0.json", "1.json"]
    assert none_alive(family)


@mostly_mpi
def test_a_rehearsal_of_two_hosts(tmp_path, way):
    flags = ["--local-hosts=2", "--nproc=1", "--hp", f"text={AWKWARD}"]
    two_ranks(tmp_path, way, "work", *flags).ends()
    words = ["--how", "work", "--text", AWKWARD]
    assert packed(tmp_path) == {f"{n}.json": [2, f"127.0.0.{n + 1}", words] for n in (0, 1)}


class Network:
    """Two hosts with a cable between them, and their own names, /run and ssh keys."""

    HOSTS = ("node-a", "node-b")

    def __init__(self, folder):
        key = folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        write(
            folder / "ssh/sshd_config",
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n",
        )
        write(folder / "ssh/ssh_config", f"IdentityFile {key}\nUserKnownHostsFile {key}.known\n")
        write(folder / "hosts", "127.0.0.1 localhost\n10.9.0.1 node-a\n10.9.0.2 node-b\n")
        write(folder / "nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
        prepare = """
            hostname "$0" && mount -t tmpfs none /run && ip link set lo up || exit
            for name in ssh hosts nsswitch.conf; do mount --bind $name /etc/$name || exit; done
            echo ready && exec cat
        """
        self._holders = {
            host: subprocess.Popen(
                ["unshare", "--net", "--mount", "--uts", "sh", "-c", prepare, host],
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for host in self.HOSTS
        }
        assert [each.stdout.readline() for each in self._holders.values()] == [b"ready\n"] * 2
        cable = f"link add eth0 type veth peer name eth0 netns {self._holders['node-b'].pid}"
        self.ip("node-a", cable)
        for number, host in enumerate(self.HOSTS, 1):
            self.ip(host, f"address add 10.9.0.{number}/24 dev eth0")
            self.ip(host, "link set eth0 up")

    def inside(self, host):
        return ["nsenter", f"--target={self._holders[host].pid}", "--net", "--mount", "--uts"]

    def ip(self, host, words):
        subprocess.run([*self.inside(host), "ip", *words.split()], check=True)

    def residents(self):
        own = {each.pid for each in self._holders.values()}
        spaces = {os.readlink(f"/proc/{pid}/ns/net") for pid in own}

        def lives_here(pid):
            with contextlib.suppress(OSError):
                return os.readlink(f"/proc/{pid}/ns/net") in spaces

        return list(filter(lives_here, set(psutil.pids()) - own))

    def close(self):
        for holder in self._holders.values():
            holder.communicate()


@pytest.fixture
def network(tmp_path):
    if os.geteuid() or not Path("/usr/sbin/sshd").exists():
        pytest.skip("needs root and OpenSSH's server")
    made = Network(tmp_path)
    yield made
    try:
        wait_for(lambda: not made.residents(), 20)
    finally:
        made.close()


def cluster(folder, network, way, how, hosts=Network.HOSTS, **env):
    """The jobs and their launchers, for those of the two hosts that come."""
    settings = {"how": how, "text": AWKWARD}
    jobs = [
        Layout(folder / host, settings, Network.HOSTS, host).trainer(
            JOIN[way] + ACT, distributed=CONFIG[way]
        )
        for host in hosts
    ]
    return jobs, [job.start(network.inside(job.root.name), **env) for job in jobs]


def notes(jobs):
    return [json.loads((job.root / f"model/{n}.json").read_text()) for n, job in enumerate(jobs)]


@either
def test_two_hosts(tmp_path, network, way):
    jobs, runs = cluster(tmp_path, network, way, "work")
    for run in runs:
        run.ends()
    words = ["--how", "work", "--text", AWKWARD]
    assert notes(jobs) == [[2, "node-a", words], [2, "node-b", words]]


@mostly_mpi
def test_both_hosts_report_a_rank_that_died(tmp_path, network, way):
    for job, run in zip(*cluster(tmp_path, network, way, "raise"), strict=True):
        run.ends(1)
        assert job.failure.startswith("ValueError: a bad batch")


@mostly_mpi
def test_sigterm_to_one_host_lets_both_save(tmp_path, network, way):
    jobs, runs = cluster(tmp_path, network, way, "wait")
    wait_for(lambda: sum(run.log.count("rank is waiting") for run in runs) == 2, 120)
    runs[0].process.terminate()
    for run in runs:
        run.ends()
    assert [host for _, host, _ in notes(jobs)] == ["node-a", "node-b"]


@either
@pytest.mark.parametrize(("comes", "absent"), [Network.HOSTS, Network.HOSTS[::-1]])
def test_a_host_that_never_arrives(tmp_path, network, way, comes, absent):
    [job], [run] = cluster(tmp_path, network, way, "work", [comes], MODELPORT_HOST_TIMEOUT=2)
    run.ends(1)
    assert job.failure.startswith(f"waited 2 s for `{absent}` to join the job")


def test_on_sagemaker_hosts_are_known_by_their_addresses(tmp_path, network):
    env = {"TRAINING_JOB_ARN": "arn:job", "XDG_CONFIG_HOME": "/dev/null"}  # so there is no secret
    [master], [run] = cluster(tmp_path, network, "mpi", "work", ["node-a"], **env)
    run.says("Waiting for `node-b` to join the job")
    other = Layout(tmp_path / "other", {}, Network.HOSTS, "node-b").trainer(distributed=TORCHRUN)
    idle = stand_in(tmp_path / "bin", "torchrun", "#!/bin/sh\nexec sleep 300")
    other.start(network.inside("node-a"), MODELPORT_HOST_TIMEOUT=1, PATH=idle, **env).ends(1)
    assert "finds another address under this host's name" in other.failure
    [worker], [joined] = cluster(tmp_path, network, "mpi", "work", ["node-b"], **env)
    run.ends()
    joined.ends()
    assert [host for _, host, _ in notes([master, worker])] == ["node-a", "node-b"]


def test_a_host_that_cannot_begin_fails_the_other_at_once(tmp_path, network):
    broken = Layout(tmp_path / "b", {}, Network.HOSTS, "node-b")
    broken.trainer(distributed=MPI, entry_script="gone.py")
    [job], [run] = cluster(tmp_path, network, "mpi", "work", ["node-a"])
    run.says("Waiting for `node-b` to join the job")
    broken.start(network.inside("node-b")).ends(1)
    run.ends(1)
    assert "the entry script `gone.py` is not in" in job.failure


@mostly_mpi
def test_plain_machines_join_by_their_names(tmp_path, network, way):
    runs = [
        Run(
            *["train", write(tmp_path / host / "train.py", JOIN[way] + ACT), "--hp", "how=work"],
            *["--hosts=node-a,node-b", f"--current-host={host}", "--nproc=1"],
            *[f"--output={tmp_path / host / 'out'}", *["--mpi"] * (way == "mpi")],
            inside=network.inside(host),
        )
        for host in Network.HOSTS
    ]
    for rank, (host, run) in enumerate(zip(Network.HOSTS, runs, strict=True)):
        run.ends()
        assert packed(tmp_path / host) == {f"{rank}.json": [2, host, ["--how", "work"]]}

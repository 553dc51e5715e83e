"""A host joins only its own job, and nobody else can join or stop one."""

import contextlib
import json
import socket

import pytest

from harness import write
from jobs import Run, stand_in
from modelport.core.errors import SetupError
from modelport.training import authentication
from modelport.training.local.layout import free_port

pytestmark = pytest.mark.slow

HOSTS = ["127.0.0.1", "127.0.0.2"]
TORCHRUN = "#!/bin/sh\necho torchrun began\nuntil [ -e finish ]; do sleep 0.05; done"


def test_other_jobs_and_strangers_leave_a_job_alone(tmp_path):
    port, path = free_port(), stand_in(tmp_path / "bin", "torchrun", TORCHRUN)
    write(tmp_path / "train.py", "")

    def begin(host, *flags, **env):
        flags = [f"--hosts={','.join(HOSTS)}", f"--current-host={host}", "--nproc=1", *flags]
        flags += [f"--master-port={port}", f"--output=out-{host}"]
        run = Run("train", "train.py", *flags, cwd=tmp_path, env={"PATH": path, **env})
        stack.callback(run.process.terminate)
        return run

    def is_rejected(cause, *flags, **env):
        log = begin(HOSTS[1], *flags, MODELPORT_HOST_TIMEOUT=1, **env).ends(1).log
        return f"The job failed: the master `127.0.0.1` {cause}" in log and "began" not in log

    with contextlib.ExitStack() as stack:
        master = begin(HOSTS[0])
        master.says("torchrun began")
        assert is_rejected("runs another job", "--hp=lr=2")
        assert is_rejected("has another secret", MODELPORT_JOB_SECRET="another user's secret")
        with socket.create_connection((HOSTS[0], port + 1)) as stranger:
            messages = ["hello", HOSTS[1], HOSTS], *[["stop", HOSTS[1], None]] * 3
            # In one write, since the master closes the connection at the first.
            stranger.sendall("".join(f"{json.dumps(each)}\n" for each in messages).encode())
            with contextlib.suppress(ConnectionResetError):
                assert b"ready" not in stranger.makefile("rb").read()
        worker = begin(HOSTS[1])
        worker.says("torchrun began")
        assert is_rejected("has a host of this name already")
        (tmp_path / "finish").touch()
        master.ends()
        worker.ends()


def test_a_job_is_known_by_its_code_and_channels_also_without_torchrun(tmp_path):
    port = free_port()

    def begin(folder, host, module="", data="data", **env):
        write(tmp_path / folder / "train.py", "import pkg.lib; print('script began')")
        write(tmp_path / folder / "pkg/lib.py", module)
        for own in (f"{data}/shard.py", ".git/hook.py", "env/pyvenv.cfg", "env/bin/a.py"):
            write(tmp_path / folder / own, folder)
        flags = [f"--hosts={','.join(HOSTS)}", f"--current-host={host}", f"--master-port={port}"]
        env = {"XDG_CONFIG_HOME": tmp_path, **env}
        run = Run(
            "train", "train.py", *flags, f"--channel=a={data}", cwd=tmp_path / folder, env=env
        )
        stack.callback(run.process.terminate)
        return run

    with contextlib.ExitStack() as stack:
        master = begin("master", HOSTS[0])
        master.says("Waiting for")
        others = {"module": "a = 1"}, {"data": "other"}, {"MODELPORT_JOB_SECRET": "x" * 16}
        for n, other in enumerate(others):
            log = begin(f"other{n}", HOSTS[1], MODELPORT_HOST_TIMEOUT=1, **other).ends(1).log
            assert ("another job" if n < 2 else "another secret") in log
            assert "script began" not in log + master.log
        assert "script began" in begin("worker", HOSTS[1]).ends().log
        assert "script began" in master.ends().log


def test_a_secret_that_is_not_safe_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert authentication.users_secret() == authentication.users_secret()
    (tmp_path / "modelport/job-secret").chmod(0o644)
    with pytest.raises(SetupError, match="other users can open"):
        authentication.users_secret()
    monkeypatch.setenv("MODELPORT_JOB_SECRET", "short")
    with pytest.raises(SetupError, match="too short"):
        authentication.users_secret()

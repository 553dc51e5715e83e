"""`modelport sagemaker train` on one host, in both conventions."""

import json
import signal
import subprocess
import sys

import boto3
import psutil
import pytest

from endpoints import pack, wheel
from harness import wait_for, write
from jobs import MPI, REPORT, TORCHRUN, Layout, none_alive, stand_in

AWKWARD = "two words, 'quotes\" $HOME `id`; \n and a line"


def older(root, settings=None, program="train.py", place=None, **more):
    """An estimator's job, all of whose hyperparameters are JSON."""
    place = place or write(root / "given" / program, REPORT).parent
    every = {"sagemaker_program": program, "sagemaker_submit_directory": str(place)}
    every |= settings or {}
    return Layout(root, {name: json.dumps(value) for name, value in every.items()}, **more)


def test_the_trainers_arguments_and_variables(tmp_path):
    settings = {
        "learning-rate": "0.10", "b": "TRUE", "name": '"x"', "text": AWKWARD, "none": "null",
        "layers": '{"b":1,"a":[2]}', "empty": "",
    }  # fmt: skip
    job = Layout(tmp_path, settings, ["algo-2", "algo-1"], "algo-2").trainer()
    got = job.report(SM_LOG_LEVEL="warning", TRAINING_JOB_NAME="j")
    assert got["argv"] == [
        "--learning-rate", "0.1", "--b", "true", "--name", "x", "--text", AWKWARD, "--none", "null",
        "--layers", '{"b": 1, "a": [2]}', "--empty", "",
    ]  # fmt: skip
    assert got["cwd"] == f"{tmp_path}/input/data/code"
    expected = {
        "SM_HP_LEARNING_RATE": "0.1",
        "SM_CHANNEL_TRAIN": f"{tmp_path}/input/data/train",
        "SM_HOSTS": '["algo-1", "algo-2"]',
        "SM_CURRENT_HOST_RANK": "1",
        "SM_MASTER_ADDR": "algo-1",
        "SM_MASTER_PORT": "7777",
        "SM_LOG_LEVEL": "30",
    }
    assert {name: got["env"][name] for name in expected} == expected
    whole = json.loads(got["env"]["SM_TRAINING_ENV"])
    assert (whole["job_name"], whole["hyperparameters"]["b"]) == ("j", True)


def test_the_older_arguments_and_variables(tmp_path):
    settings = {"z": True, "learning-rate": 0.1, "map": {"b": 1, "a": 2}, "text": AWKWARD}
    got = older(tmp_path, settings).report()
    assert got["argv"] == [
        "--learning-rate", "0.1", "--map", "a=2,b=1", "--text", AWKWARD, "-z", "True",
    ]  # fmt: skip
    env = got["env"]
    assert (env["SM_HP_LEARNING-RATE"], env["SM_HP_Z"]) == ("0.1", "true")
    assert (env["SM_MODULE_NAME"], env["MASTER_ADDR"]) == ("train", "algo-1")
    assert json.loads(env["SM_HPS"]) == settings


@pytest.mark.parametrize("kind", ["archive", "s3"])
def test_the_older_code_may_be_packed_or_remote(tmp_path, moto, kind):
    place = pack(tmp_path / "sourcedir.tar.gz", {"train.py": "import part", "part.py": REPORT})
    if kind == "s3":
        client = boto3.client("s3", endpoint_url=moto)
        client.create_bucket(Bucket="code")
        client.upload_file(str(place), "code", "job/sourcedir.tar.gz")
        gone = older(tmp_path / "other", place="s3://code/gone.tar.gz")
        assert "s3://code/gone.tar.gz" in gone.fails(AWS_ENDPOINT_URL=moto)
        place = "s3://code/job/sourcedir.tar.gz"
    assert older(tmp_path, place=place).report(AWS_ENDPOINT_URL=moto)["cwd"] == f"{tmp_path}/code"


def test_a_command_gets_its_own_arguments_alone(tmp_path):
    job = Layout(tmp_path, {"epochs": "3"})
    job.trainer(command=f"{sys.executable} train.py --own $SM_HP_EPOCHS", args=[AWKWARD])
    assert job.report()["argv"] == ["--own", "3", AWKWARD]


@pytest.mark.parametrize("start", [b"#!/bin/bash\n", b"", b"\xef\xbb\xbf#!/usr/bin/env bash\r\n"])
def test_a_shell_script_runs_as_it_was_saved(tmp_path, start):
    line = b'printf "<%s>" "$@"' + (b"\r\n" if b"\r" in start else b"\n")
    job = Layout(tmp_path, {"text": AWKWARD}).trainer(start + line, "run.sh")
    assert f"<--text><{AWKWARD}>" in job.start().ends().log


def test_packed_code_and_its_requirements(tmp_path):
    wheel(tmp_path / "wheels", "needed", 3)
    members = {"main.py": "import needed; print('version', needed.VERSION)", "r.txt": "needed"}
    pack(tmp_path / "input/data/code/src.tar.gz", members)
    fields = {"entry_script": "main.py", "source_dir": "s3://b/src.tar.gz", "requirements": "r.txt"}
    job, site = Layout(tmp_path).trainer(**fields), tmp_path / "site"
    env = {"PIP_NO_INDEX": 1, "PIP_TARGET": site, "PYTHONPATH": site}
    assert "No matching distribution found for needed" in job.fails(**env)
    assert "version 3" in job.start(PIP_FIND_LINKS=tmp_path / "wheels", **env).ends().log


def test_a_driver_of_the_users_own(tmp_path):
    job = Layout(tmp_path, {"a": "1"}).trainer("raise SystemExit(9)", distributed={"ranks": 4})
    assert "names none" in job.fails()
    drivers = tmp_path / "input/data/sm_drivers"
    write(drivers / "distributed_drivers/mine.py", REPORT)
    start = "$SM_PYTHON_CMD /opt/ml/input/data/sm_drivers/distributed_drivers/mine.py"
    write(drivers / "sm_train.sh", f'echo "Running Mine Driver"\n{start}\n')
    got = job.report()
    assert (got["argv"], got["env"]["SM_ENTRY_SCRIPT"]) == ([], "train.py")
    assert json.loads(got["env"]["SM_DISTRIBUTED_CONFIG"]) == {"ranks": 4}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"token": hunter22}', "hyperparameters.json is not valid JSON at line 2, column 10"),
        (b"[1]", "hyperparameters.json holds a list"),
        (b'{"a": "b\\u0000"}', "hyperparameter `a` holds a null character"),
        (b'{"a": "\\ud800"}', "hyperparameter `a` holds"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    job = Layout(tmp_path).trainer()
    write(tmp_path / "input/config/hyperparameters.json", content)
    failure = job.fails()
    assert message in failure
    assert "hunter22" not in failure


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(tmp_path, encoding):
    job = Layout(tmp_path).trainer()
    write(tmp_path / "input/config/hyperparameters.json", '{\r\n"a": "é"\r\n}'.encode(encoding))
    assert job.report()["argv"] == ["--a", "é"]


def test_text_arrives_as_utf8_in_an_ascii_locale(tmp_path):
    job = Layout(tmp_path, {"a": "é"}).trainer('echo "<$2 $SM_HP_A>"', "run.sh")
    assert "<é é>" in job.start(LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0).ends().log


def test_secrets_reach_the_script_and_not_the_log(tmp_path):
    settings = {"hf_token": "hf-abcdef", "db": '{"password": "pw12"}', "url": "https://u:s3c@h/"}
    job = Layout(tmp_path, settings).trainer(REPORT + "sys.exit(0)")
    log = job.start().ends().log
    assert "SM_HP_HF_TOKEN=******" in log
    assert not [secret for secret in ("hf-abcdef", "pw12", "s3c@") if secret in log]
    assert job.report()["argv"][:2] == ["--hf_token", "hf-abcdef"]


@pytest.mark.parametrize(
    ("asked", "gpus", "neurons", "expected"),
    [(3, 2, 0, 3), (0, 2, 4, 2), (None, 0, 4, 4), (0, 0, 0, 1)],
)
def test_processes_for_each_node(tmp_path, asked, gpus, neurons, expected):
    tools = tmp_path / "bin"
    stand_in(tools, "nvidia-smi", "#!/bin/sh\n" + "echo 'GPU 0: T4'\n" * gpus)
    stand_in(tools, "neuron-ls", f"#!/bin/sh\necho '[{{\"nc_count\": {neurons}}}]'")
    path = stand_in(tools, "torchrun", '#!/bin/sh\necho "got $2"')
    job = Layout(tmp_path).trainer(distributed=TORCHRUN | {"process_count_per_node": asked})
    assert f"got --nproc_per_node={expected}\n" in job.start(PATH=path).ends().log


@pytest.mark.parametrize(
    ("kind", "own", "expected"),
    [
        ("ml.p4d.24xlarge", {}, "efa,1"),
        ("ml.g5.48xlarge", {}, "efa,"),
        ("ml.g5.xlarge", {}, ","),
        ("ml.p4d.24xlarge", {"FI_PROVIDER": "tcp"}, "tcp,1"),
    ],
)
def test_the_fabric_follows_the_instance(tmp_path, kind, own, expected):
    source = """
    from os import getenv
    print(f"<{getenv('FI_PROVIDER', '')},{getenv('FI_EFA_USE_DEVICE_RDMA', '')}>")
    """
    job = Layout(tmp_path, current_instance_type=kind).trainer(source, distributed=MPI)
    assert f"<{expected}>" in job.start(**own).ends().log


def test_output_comes_at_once_and_as_it_is(tmp_path, gate):
    source = f"""
    import os, time
    os.write(2, b"\\r 10%\\xff\\xfe")
    print(" so far", end="")
    while not os.path.exists("{gate.name}.open"): time.sleep(0.01)
    """
    run = Layout(tmp_path).trainer(source).start()
    run.says(" so far")
    gate.open()
    assert b"\r 10%\xff\xfe so far" in run.ends().output


@pytest.mark.thorough
def test_a_long_log_costs_no_memory(tmp_path):
    source = """
    import os, psutil
    launcher = psutil.Process(os.getppid())
    before = launcher.memory_info().rss
    for piece in (b"x" * 99 + b"\\n", b"y" * 100, b'  File "z\\n'.rjust(100)):
        for _ in range(100): os.write(1, piece * 10_000)
    open(os.environ["SM_MODEL_DIR"] + "/grew", "w").write(str(launcher.memory_info().rss - before))
    """
    job = Layout(tmp_path).trainer(source)
    job.start(inside=["sh", "-c", '"$@" > /dev/null', "sh"]).ends()
    assert int((tmp_path / "model/grew").read_text()) < 5 << 20


@pytest.mark.parametrize(
    ("source", "status", "first"),
    [
        ("def f(n): f(n - 1) if n else {}['lr']\nprint('x' * 99999)\nf(300)", 1, "KeyError: 'lr'"),
        ("try: 1 / 0\nexcept Exception: raise ValueError('second')", 1, "ValueError: second"),
        ("print(", 1, "SyntaxError: '(' was never closed"),
        ("raise ExceptionGroup('both', [OSError(1)])", 1, "ExceptionGroup: both"),
        ("raise ValueError('long ' * 9999)", 1, "ValueError: long long"),
        ("raise SystemExit(42)", 42, "The script exited with status 42."),
        ("import os; os.kill(os.getpid(), 9)", 137, "The script was killed by SIGKILL. The kernel"),
        ("import ctypes; ctypes.string_at(0)", 139, "The script was killed by SIGSEGV."),
    ],
)
def test_the_failure_gives_the_real_cause(tmp_path, source, status, first):
    failure = Layout(tmp_path).trainer(source).fails(status, TRAINING_JOB_NAME="my-job")
    assert failure.startswith(first)
    assert "my-job" in failure
    assert "aws/sagemaker/TrainingJobs" in failure


def test_the_scripts_own_failure_stays(tmp_path):
    source = "import os; open(os.environ['SM_OUTPUT_FAILURE'], 'w').write('mine'); exit(3)"
    assert Layout(tmp_path).trainer(source).fails(3) == "mine"


SAVER = """
import os, signal, subprocess, sys, time
def save(*_):
    time.sleep(0.2)
    open(os.environ["SM_MODEL_DIR"] + "/saved", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
subprocess.Popen(["sleep", "300"], start_new_session=True)
print("begun")
time.sleep(300)
"""


@pytest.mark.parametrize("through", ["", f"{sys.executable} train.py; true"])
def test_sigterm_lets_the_script_save_and_leaves_nothing(tmp_path, through):
    run = Layout(tmp_path).trainer(SAVER, command=through).start()
    run.says("begun\n")
    family = run.family()
    run.process.terminate()
    run.ends(143 if through else 0)
    assert (tmp_path / "model/saved").exists()
    assert none_alive(family)


def test_what_a_script_leaves_running_is_ended(tmp_path):
    job = Layout(tmp_path).trainer("setsid sleep 300 & echo $! > $SM_MODEL_DIR/pid", "run.sh")
    job.start().ends()
    assert not psutil.pid_exists(int((tmp_path / "model/pid").read_text()))


def test_the_script_ends_with_a_launcher_that_is_killed(tmp_path):
    run = Layout(tmp_path).trainer("import time; print('begun'); time.sleep(300)").start()
    run.says("begun\n")
    family = run.family()
    run.process.send_signal(signal.SIGKILL)
    assert wait_for(lambda: none_alive(family))


def test_the_launcher_imports_no_framework(tmp_path):
    Layout(tmp_path).trainer("")
    program = f"""if True:
        import os, sys
        os.environ["MODELPORT_ML_ROOT"] = {str(tmp_path)!r}
        from modelport.cli.main import main
        assert main(["sagemaker", "train"]) == 0
        print({{"numpy", "torch", "botocore", "google", "uvloop"}} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program]).endswith(b"set()\n")

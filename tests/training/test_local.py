"""`modelport train`, and the examples from training to a prediction."""

import json
import re
import signal
import subprocess
import sys
import tarfile

import boto3
import numpy as np
import pytest
from sklearn.datasets import load_iris

from harness import ROOT, Server, refusal, write
from jobs import MODELPORT, REPORT, Run
from modelport.training.local import results as packing

EXAMPLES = ROOT / "examples/training"
SAVE = "import os; open(os.environ['SM_MODEL_DIR'] + '/weights', 'w').write({!r})\n".format


def train(folder, source, *flags, **options):
    return Run("train", write(folder / "train.py", source).name, *flags, cwd=folder, **options)


def member(archive, name):
    with tarfile.open(archive) as opened:
        return opened.extractfile(name).read().decode()


@pytest.mark.parametrize(
    ("script", "flags"),
    [("forest.py", []), pytest.param("network.py", ["--nproc=2"], marks=pytest.mark.thorough)],
)
@pytest.mark.slow
def test_an_example_trains_and_is_served(tmp_path, script, flags):
    subprocess.run([sys.executable, EXAMPLES / "make_data.py", tmp_path / "data"], check=True)
    Run("train", EXAMPLES / script, "--channel", "train=data", *flags, cwd=tmp_path).ends()
    features, species = load_iris(return_X_y=True)
    with Server(tmp_path / "out/model.tar.gz") as server:
        response = server.web.post("/invocations", json=features.tolist())
    assert response.status_code == 200, response.text
    got = np.array(response.json())
    assert ((got if got.ndim == 1 else got.argmax(axis=1)) == species).mean() > 0.9


def test_channels_are_folders_files_or_buckets(tmp_path, moto):
    client = boto3.client("s3", endpoint_url=moto)
    client.create_bucket(Bucket="data")
    client.put_object(Bucket="data", Key="set/deep/c.txt", Body=b"C")
    write(tmp_path / "my data/a.txt", "A")
    write(tmp_path / "b.txt", "B")
    source = """
    import os, pathlib
    for name in "ONE", "TWO", "THREE", "FOUR":
        folder = pathlib.Path(os.environ["SM_CHANNEL_" + name])
        print([(str(p.relative_to(folder)), p.read_text()) for p in folder.glob("**/*.txt")])
    """
    places = "one=my data", "two=b.txt", "three=s3://data/set/", "four=s3://data/set/deep/c.txt"
    env = {"AWS_ENDPOINT_URL": moto}
    log = train(tmp_path, source, *(f"--channel={p}" for p in places), env=env).ends().log
    assert "[('a.txt', 'A')]\n[('b.txt', 'B')]\n[('deep/c.txt', 'C')]\n[('c.txt', 'C')]\n" in log
    log = train(tmp_path, source, "--channel=one=s3://data/none", env=env).ends(1).log
    assert "s3://data/none does not exist" in log
    assert (tmp_path / "my data/a.txt").exists()


def test_a_failure_leaves_the_earlier_model_and_what_was_written(tmp_path):
    out = tmp_path / "out"
    train(tmp_path, SAVE("first")).ends()
    log = train(tmp_path, SAVE("second") + "raise KeyError('late')").ends(1).log
    assert member(out / "model.tar.gz", "weights") == "first"
    assert (out / "failure").read_text().startswith("KeyError: 'late'")
    kept = re.search(r"What the job wrote is in (.*)", log)[1]
    assert (out / kept / "localhost/model/weights").read_text() == "second"
    train(tmp_path, SAVE("third")).ends()
    assert member(out / "model.tar.gz", "weights") == "third"
    assert not (out / "failure").exists()


def test_the_outputs_beside_a_model_are_its_own_jobs(tmp_path):
    out, loss = tmp_path / "out", r"--metric=loss=loss (\d)"
    evaluate = "import os; open(os.environ['SM_OUTPUT_DATA_DIR'] + '/r', 'w').write('{0}')\n"
    report = (evaluate + "print('loss {0}')\n").format

    def results(folder):
        metrics = json.loads((folder / "metrics.jsonl").read_text())["value"]
        return (
            member(folder / "model.tar.gz", "weights"),
            member(folder / "output.tar.gz", "r"),
            metrics,
        )

    train(tmp_path, SAVE("first") + report(1), loss).ends()
    train(tmp_path, SAVE("second") + report(2) + "1 / 0", loss).ends(1)
    assert results(out) == ("first", "1", 1)
    train(tmp_path, report(3), loss).ends()
    assert results(next(out.glob("earlier-*"))) == ("first", "1", 1)
    assert packing.is_empty(out / "model.tar.gz")
    train(tmp_path, SAVE("fourth")).ends()
    assert [path.name for path in out.iterdir() if path.is_file()] == ["model.tar.gz"]


def test_files_in_which_the_hosts_differ_are_not_lost(tmp_path):
    source = "from os import environ as e\n"
    source += "open(e['SM_MODEL_DIR']+'/w', 'w').write(e['SM_CURRENT_HOST'])"
    train(tmp_path, source, "--local-hosts=2").ends()
    assert member(tmp_path / "out/model.tar.gz", "w") == "127.0.0.1"
    assert next(tmp_path.glob("out/.job-*/127.0.0.2/model/w")).read_text() == "127.0.0.2"


def test_a_script_reads_its_job_from_the_toolkits_module(tmp_path):
    source = """
    import os
    from sagemaker_training import environment
    env = environment.Environment()
    assert env.model_dir == env["model_dir"] == environment.model_dir == os.environ["SM_MODEL_DIR"]
    assert env.channel_input_dirs["train"] == os.environ["SM_CHANNEL_TRAIN"]
    assert (env.hyperparameters, env.to_cmd_args()) == ({"lr": 0.5}, ["--lr", "0.5"])
    assert (env.is_master, env.hosts, env.to_env_vars()["SM_HP_LR"]) == (True, ["localhost"], "0.5")
    assert environment.Environment(hyperparameters={"a": "1"}).hyperparameters == {"a": "1"}
    """
    train(tmp_path, source, "--hp=lr=0.5", "--channel=train=.").ends()


def test_a_model_that_cannot_be_packed_replaces_nothing(tmp_path):
    train(tmp_path, SAVE("first")).ends()
    source = SAVE("second") + "os.symlink('/no/such/file', os.environ['SM_MODEL_DIR'] + '/x')"
    assert "cannot be packed" in train(tmp_path, source).ends(1).log
    assert member(tmp_path / "out/model.tar.gz", "weights") == "first"
    assert not list((tmp_path / "out").glob(".model*"))


def test_restarts_resume_from_the_checkpoints(tmp_path):
    source = """
    import os, pathlib
    saved = pathlib.Path(os.environ["SM_CHECKPOINT_DIR"], "steps")
    steps = saved.read_text() + "." if saved.exists() else "."
    saved.write_text(steps)
    if len(steps) < 5: os.kill(os.getpid(), 9)
    pathlib.Path(os.environ["SM_MODEL_DIR"], "steps").write_text(steps)
    """
    train(tmp_path, source, "--checkpoints=kept", "--max-restarts=1").ends(137)
    assert (tmp_path / "kept/steps").read_text() == ".."
    train(tmp_path, source, "--checkpoints=kept", "--max-restarts=9").ends()
    assert member(tmp_path / "out/model.tar.gz", "steps") == "....."


def test_ctrl_c_is_not_a_failure_to_restart_from(tmp_path):
    run = train(tmp_path, "import time; print('begun'); time.sleep(300)", "--max-restarts=3")
    run.says("begun\n")
    run.process.send_signal(signal.SIGINT)
    assert run.ends(143).log.count("begun\n") == 1


def test_metrics_and_other_output_are_gathered(tmp_path):
    source = r"""
    import os
    os.write(1, b"loss: 2.5\rloss: 1e-1, loss: 0.5.\nloss: n/a\n\xff loss: na")
    os.write(1, b"n")
    open(os.environ["SM_OUTPUT_DATA_DIR"] + "/plot", "w").write("curve")
    """
    log = train(tmp_path, source, r"--metric=loss=loss: (\S+)", "--metric=acc=acc (.*)").ends().log
    rows = list(map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines()))
    assert [row["value"] for row in rows] == [2.5, 0.1, 0.5, "nan"]
    assert rows[0].keys() == {"version", "time", "host", "name", "value"}
    assert "loss: last nan, min 0.1, max 2.5, of 4" in log
    assert "acc: its pattern matched no number" in log
    assert member(tmp_path / "out/output.tar.gz", "plot") == "curve"


def test_a_dry_run_shows_the_job_and_does_nothing(tmp_path):
    flags = ["--hp=lr=0.1", "--hp=api_key=abc", "--nproc=2", "--local-hosts=2", "--dry-run"]
    log = train(tmp_path, REPORT, *flags, "--master-port=5000").ends().log
    assert "\nSM_HP_LR=0.1\n" in log
    assert log.endswith(
        "torchrun --nnodes=2 --nproc_per_node=2 --master_addr=127.0.0.1 --master_port=5000 "
        "--node_rank=1 train.py --lr 0.1 --api_key '******'\n"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--channel=train=/no/such"], "the channel `train` at /no/such does not exist"),
        (["--channel=../up=."], "a channel cannot be named `../up`"),
        (["--hp=epochs"], "expected a name, then `=`"),
        (["--metric=loss=loss"], "needs a group"),
        (["--metric=loss=(("], "no valid pattern"),
        (["--hosts=a,b"], "--hosts and --current-host go together"),
        (["--hosts=a,b", "--current-host=c"], "not among --hosts"),
        (["--output=/dev/null/out"], "cannot be written"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, message):
    assert message in refusal(
        write(tmp_path / "train.py", ""), *flags, program=[*MODELPORT, "train"]
    )

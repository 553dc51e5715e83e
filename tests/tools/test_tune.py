"""`modelport tune`, and the cores that it and the defaults go by."""

import asyncio
import json
import os

import pytest

from harness import python_model, tool, write
from modelport.core.errors import SetupError
from modelport.formats.config.config_file import ConfigFile
from modelport.system import machine
from modelport.tools.bench.load import Level
from modelport.tools.tune import config_text, search
from modelport.tools.tune.trial import Choice, TrialResult


@pytest.mark.slow
def test_the_best_that_was_measured_is_printed_and_written_when_asked(tmp_path):
    config = python_model(tmp_path, "m", extra="# mine\nmax_batch_size: 8") / "config.pbtxt"
    before = config.read_text()
    shown = tool("tune", tmp_path, "--p99=1us", "--seconds=0.05", status=1)
    assert "Nothing serves with p99 within 0.001 ms" in shown
    assert config.read_text() == before

    flags = "--p99=60s", "--seconds=0.05", "--write", f"--json={tmp_path}/report.json"
    shown = tool("tune", config.parent, *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    best, rates = report["best"], [trial["level"]["rate"] for trial in report["trials"]]
    assert best["level"]["rate"] >= 0.97 * max(rates)
    assert {trial["batch"] for trial in report["trials"]} == {None}  # its config merges nothing
    assert f"--instances {best['instances']} --threads {best['threads']}\n" in shown
    assert config.read_text() == f"{before}\ninstance_group {{ count: {best['instances']} }}\n"
    assert config.with_suffix(".pbtxt.1.bak").read_text() == before


def test_a_model_that_does_not_load(tmp_path):
    assert "is empty" in tool("tune", write(tmp_path / "m.onnx", b""), status=1)
    assert "with its unit" in tool("tune", tmp_path, "--p99=50", status=2)


def test_the_search_finds_the_peak_that_meets_the_latency():
    async def attempt(choice):
        rate = min(choice.batch, 64) * (10 - abs(choice.instances - 4))
        level = Level(1, None, 1, 1, rate, {"p99": choice.batch}, None, None, {}, 0, False)
        return TrialResult(choice, level, meets=choice.batch <= 16)

    async def results():
        config = {"max_batch_size": 32, "dynamic_batching": {}, "instance_group": [{"count": 1}]}
        return [result async for result in search.search(config, 16, attempt)]

    found = asyncio.run(results())
    assert found[0].choice == Choice(1, 16, 32)
    assert search.best(found).choice == Choice(4, 4, 16)
    assert len({result.choice for result in found}) == len(found) < 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "# max_batch_size: 1 é\r\nmax_batch_size : 8\r\ninstance_group [ { count: 1 } ]\r\n",
            "# max_batch_size: 1 é\r\nmax_batch_size : 4\r\ninstance_group [ { count: 3 } ]\r\n",
        ),
        (
            'instance_group { name: "count: 1" }\nmodel_warmup { count: 2 }',
            'instance_group { count: 3  name: "count: 1" }\nmodel_warmup { count: 2 }'
            "\nmax_batch_size: 4\n",
        ),
    ],
)
def test_only_the_settings_change_in_a_config(tmp_path, before, after, encoding):
    path = write(tmp_path / "config.pbtxt", before.encode(encoding))
    assert config_text.write(path, Choice(3, 1, 4)).read_bytes() == before.encode(encoding)
    assert path.read_bytes() == after.encode(encoding)
    assert ConfigFile(path, after).parse().instance_group[0].count == 3


@pytest.mark.parametrize(
    "text", ["instance_group [{}, {}]", "dynamic_batching { preferred_batch_size: [8] }"]
)
def test_a_config_that_needs_more_than_that_is_left_alone(tmp_path, text):
    with pytest.raises(SetupError, match="yourself"):
        config_text.write(path := write(tmp_path / "config.pbtxt", text), Choice(3, 1, 4))
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], text)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("5:memory:/a\n4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "-1"}, 64),
        ("5:memory:/a\n4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "200000"}, 2),
    ],
)
def test_cores_follow_a_containers_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write(tmp_path / "proc/self/cgroup", f"{groups}\n")
    for name, text in (files | {"cpu/cpu.cfs_period_us": "100000"}).items():
        write(tmp_path / "sys/fs/cgroup" / name, f"{text}\n")
    assert machine.cores(tmp_path) == cores

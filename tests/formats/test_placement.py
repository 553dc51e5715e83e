"""Instances on devices. A stand-in for the CUDA driver reports two GPUs."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import (
    ROOT,
    TOLERANT,
    Server,
    one_line,
    python_model,
    wait_for,
    write,
)
from torchserves import OPEN, TorchServe, mar

DRIVER = "int cuInit(unsigned f) { return 0; } int cuDeviceGetCount(int *n) { *n = 2; return 0; }"
WHERE = """
def initialize(self, args):
    with open(args["model_repository"] + "/placed", "a") as file:
        file.write(args["model_instance_kind"] + args["model_instance_device_id"] + " ")
"""
GROUPS = {
    "default": ("", ["GPU0", "GPU1"]),
    "each": ("instance_group { kind: KIND_GPU count: 2 }", ["GPU0", "GPU0", "GPU1", "GPU1"]),
    "mixed": ("instance_group [{ kind: KIND_GPU gpus: 1 }, { kind: KIND_CPU }]", ["CPU0", "GPU1"]),
    "own": ("instance_group { kind: KIND_MODEL }", ["MODEL0"]),
    "auto_absent": ("instance_group { gpus: 5 }", ["CPU0"]),
}
IRIS = ROOT / "examples/models/iris/1/model.onnx"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        [
            "cc",
            "-shared",
            "-fPIC",
            "-o",
            folder / "libcuda.so.1",
            write(folder / "driver.c", DRIVER),
        ],
        check=True,
    )
    return {"LD_LIBRARY_PATH": str(folder)}


def test_torchserves_workers_take_the_gpus_in_turn(tmp_path, two_gpus):
    smi = write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho '1, 40, 250, 1000'\n")
    smi.chmod(0o755)
    env = {**two_gpus, "PATH": f"{smi.parent}:{os.environ['PATH']}"}
    source = "def handle(data, context): return [context.system_properties['gpu_id']]"
    configs = {"a": "", "b": "", "one": "deviceIds: [1]", "absent": "deviceIds: [5]"}
    for name, config in (configs | {"cpu": "deviceType: cpu"}).items():
        mar(tmp_path / "store", name, source, config)

    def gpus(server, name):
        server.text(name)
        return [worker["gpuUsage"][-1] for worker in server.describe(name)["workers"]]

    with TorchServe(tmp_path, *OPEN, env=env, metrics_mode="prometheus") as server:
        for name in ("a", "b", "one", "absent", "cpu"):
            server.register(f"{name}.mar", initial_workers=1).raise_for_status()
        assert [server.text(name) for name in ("a", "b", "one", "cpu")] == ["0", "1", "1", "null"]
        for name in ("a", "one", "absent"):
            server.scale(name, 3).raise_for_status()
        assert ["".join(gpus(server, name)) for name in ("a", "one", "absent")] == [
            "010",
            "111",
            "101",
        ]
    for most, expected in ((9, "01"), (1, "0")):
        values = {"number_of_gpu": most, "metrics_mode": "prometheus"}
        with TorchServe(tmp_path, *OPEN, "--models", "a.mar", env=env, **values) as server:
            assert "".join(gpus(server, "a")) == expected
            wait_for(lambda: server.metric("GPUMemoryUtilization", DeviceId="1") == 25)


def test_instance_groups(tmp_path, two_gpus):
    for name, (groups, _) in GROUPS.items():
        python_model(tmp_path, name, WHERE, groups)
    python_model(tmp_path, "absent", WHERE, "instance_group { kind: KIND_GPU gpus: 2 }")
    with Server(tmp_path, *TOLERANT, env=two_gpus) as server:
        for name, (_, expected) in GROUPS.items():
            assert sorted((tmp_path / name / "placed").read_text().split()) == expected, name
        (group,) = server.get("models/default/config")["instance_group"]
        assert (group["kind"], group["gpus"]) == ("KIND_GPU", [0, 1])
        assert "asks for GPU 2, but this machine has 2" in server.log


def test_the_device_flag_reaches_a_plain_class(tmp_path, two_gpus):
    source = """
    class Model:
        def load(self, device): self.device = device
        def predict(self) -> str: return self.device
    """
    with Server(write(tmp_path / "m.py", source), "--device", "cuda:1", env=two_gpus) as server:
        assert server.generate("m").json()["output"] == "cuda:1"


def test_a_framework_without_cuda_is_an_error_only_if_a_gpu_was_asked_for(two_gpus):
    assert "install onnxruntime-gpu" in one_line(IRIS, "--device", "gpu:0", env=two_gpus)
    with Server(IRIS, env=two_gpus) as server:
        assert "running on the CPU" in server.log


def test_a_machine_without_a_gpu_says_so(tmp_path):
    model = python_model(tmp_path, "m", WHERE, "instance_group {\n kind: KIND_GPU }")
    assert "config.pbtxt:5: KIND_GPU asks for a GPU, but this machine has none" in one_line(
        model, env=NO_GPU
    )
    assert "--device asks for a GPU" in one_line(IRIS, "--device", "gpu", env=NO_GPU)
    with Server(model, "--device", "cpu"):
        assert (model / "placed").read_text() == "CPU0 "


def test_metrics_of_the_gpus(tmp_path, two_gpus):
    rows = "GPU-a, 37, 81559, 1024, 70.25, 700.00\\nGPU-b, [N/A], 81559, 0, [N/A], 700.00\\n"
    write(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\nprintf '{rows}'\n").chmod(0o755)
    env = two_gpus | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    with Server(python_model(tmp_path, "m"), env=env) as server:
        assert server.metric("nv_gpu_utilization") == 0.37
        assert server.metric("nv_gpu_memory_used_bytes", gpu_uuid="GPU-a") == 2**30
        assert server.metric("nv_gpu_memory_total_bytes") == 2 * 81559 * 2**20
        assert server.metric("nv_gpu_power_usage") == 70.25

"""Requests to a scripted TorchScript file are merged only where its graph allows it."""

import os
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import Server, stop, wait_for
from modelport.runtimes.independence.torch_scripts import independent_ranks
from modelport.runtimes.independence.verdict import UnprovenError

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]


class Block(nn.Module):
    def __init__(self, given, made, stride):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(given, made, 3, stride, 1), nn.BatchNorm2d(made))
        self.second = nn.Sequential(nn.Conv2d(made, made, 3, 1, 1), nn.BatchNorm2d(made))
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Conv2d(given, made, 1, stride) if stride > 1 else None

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        if self.shortcut is not None:
            x = self.shortcut(x)
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        stem = nn.Conv2d(3, 4, 7, 2, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        self.layers = nn.Sequential(*stem, Block(4, 4, 1), Block(4, 8, 2))
        self.pool, self.head = nn.AdaptiveAvgPool2d((1, 1)), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(torch.flatten(self.pool(self.layers(x)), 1))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 2, 3), nn.Linear(50, 3)

    def forward(self, x):
        assert x.size(1) == 1 and x.size(2) > 3, f"bad shape {x.shape}"  # noqa: PT018
        x = functional.max_pool2d(functional.relu(self.conv(x)), 2)
        x = functional.dropout(x.view(x.size(0), -1), 0.5, self.training)
        parts = [x]
        for _ in range(2):
            parts.append(parts[-1] / x.size(1) ** 0.5)
        return functional.log_softmax(self.head(torch.stack(parts).sum(0)), dim=1)


def mlp():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 3)
    )


def saved(module, path):
    torch.jit.script(module).save(path)
    return torch.jit.load(path).eval()


@pytest.mark.parametrize(
    ("make", "ranks"),
    [(ResNet, [4]), (ConvNet, [4]), (mlp, [2, 3]), (lambda: nn.Softmax(-2), [3, 4, 5])],
)
def test_the_ranks_at_which_rows_are_independent(make, ranks, tmp_path):
    assert independent_ranks(saved(make(), tmp_path / "m.pt")) == ranks


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return x - x.mean(0)", "across rows"),
        ("if x.sum() > 1e9:\n  x = -x\n return x", "across rows"),
        ("if x[:, 0] > 1e9:\n  x = -x\n return x", "values of a tensor"),
        ("if x.size(0) > 20:\n  x = -x\n return x", "number of rows"),
        ("assert len(x) > 1\n return x", "number of rows"),
        ("return x / float(x.size(0))", "number of rows"),
        ("if x.size(1) == 77:\n  x = x.flip([0])\n return x", "branches on the sizes"),
        ("return x.sum([1], x.size(1) > 3)", "branches on the sizes"),
        ("for _ in range(x.size(0)):\n  x = x * 2\n return x", "loop"),
        ("for _ in range(2):\n  x = x.transpose(0, -1).cumsum(0)\n return x.cumsum(0)", "across"),
        ("self.calls += 1\n return x * self.calls", "own state"),
        ("self.total.add_(1)\n return x * self.total", "rows share"),
        ("self.seen.append(1)\n return x * len(self.seen)", "append"),
        (
            "if x.size(1) == 7:\n  self.calls = 5\n  assert False\n return x * self.calls",
            "branches",
        ),
        ("y = x.clone()\n y[0] = 0\n return y", "across rows"),
        ("if x.clone() is x:\n  return x\n return x.flip([0])", "__is__"),
        ("return x + torch.rand_like(x)", "rand_like"),
    ],
)
def test_what_proves_nothing(body, reason):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.seen, self.total = 0, [0], torch.zeros(1)

    module = torch.jit.script(type("Fresh", (Holder,), {})())
    module.define(f"def forward(self, x):\n {body}\n")
    with pytest.raises(UnprovenError, match=reason):
        independent_ranks(torch.jit._recursive.wrap_cpp_module(module._c))


def centre(module, given: tuple[torch.Tensor], result: torch.Tensor) -> torch.Tensor:
    return result - result.mean(0)


def test_neither_do_statistics_of_the_batch_or_a_hook(tmp_path):
    with pytest.raises(UnprovenError, match=r"statistics across rows|number of rows"):
        independent_ranks(saved(nn.BatchNorm1d(4, track_running_stats=False), tmp_path / "a.pt"))
    hooked = nn.ReLU()
    hooked.register_forward_hook(centre)
    with pytest.raises(UnprovenError, match="hook"):
        independent_ranks(saved(hooked, tmp_path / "b.pt"))


@pytest.fixture(scope="module")
def served(folder):
    modules = {"resnet": ResNet(), "convnet": ConvNet(), "mlp": mlp()}
    modules |= {"softmax": nn.Softmax(-1), "linear": nn.Linear(4, 3)}
    modules = {name: saved(module, folder / f"{name}.pt") for name, module in modules.items()}
    with Server(*folder.glob("*.pt")) as server:
        yield server, modules


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet", (1, 3, 32, 32)),
        ("convnet", (2, 1, 12, 12)),
        ("mlp", (1, 4)),
        ("softmax", (1, 4)),
        ("softmax", (4,)),  # merged, these would share one sum
        ("linear", (4,)),  # its output has no row for each of the four
    ],
)
def test_requests_that_are_queued_together_get_what_torch_gives_each(served, pool, name, shape):
    server, modules = served
    (argument,) = server.signature(name, "inputs")
    batches = server.get(f"models/{name}/stats")["model_stats"][0]["execution_count"]
    given, worker = torch.randn(6, *shape), server.workers(name)[0]
    stop(worker)
    futures = [pool.submit(server.infer, name, {argument: x.numpy()}) for x in given]
    wait_for(lambda: server.queued(name) >= 4)
    os.kill(worker, signal.SIGCONT)
    for x, future in zip(given, futures, strict=True):
        expected = modules[name](x).detach().numpy()
        np.testing.assert_allclose(future.result()["OUTPUT__0"], expected, atol=1e-5, strict=True)
    assert server.get(f"models/{name}/stats")["model_stats"][0]["execution_count"] < batches + 6
    assert server.metric("modelport_reruns", model=name) == 0
    assert "are not merged" not in server.log

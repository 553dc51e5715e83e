"""TorchScript and torch.export files, against torch's own answers."""

import ml_dtypes
import numpy as np
import pytest
import torch

from harness import TOLERANT, Server, declare, error, outputs, tensor, write

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

torch.manual_seed(0)
X = torch.randn(6, 4)
NET = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3)).eval()
EXPECTED = NET(X).detach().numpy()


class Pair(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor, scale: float = 1.0):
        return (a + b) * scale, a - b


class ByName(torch.nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]):
        return {"sum": inputs["p"] + inputs["q"]}


class Words(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


class Keyed(torch.nn.Module):
    def forward(self, x, *, shift, power):
        return {"moved": x**power + shift, "both": (x.sum(1), shift.to(torch.bfloat16))}


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Nested(torch.nn.Module):
    def forward(self, x):
        return x + 1, [x + 20, x + 30], None, x + 4, [{"box": x + 5}, {"box": x + 6}]


def pair_config(inputs, results):
    lines = [declare("input", name, "FP32", "[4]") for name in inputs]
    return "max_batch_size: 8\n" + "".join(
        lines + [declare("output", name, "FP32", "[4]") for name in results]
    )


# The config's names for a, b, the sum and the difference; and the order in which it lists them.
NAMINGS = {
    "own": (["a", "b"], ["OUTPUT__0", "OUTPUT__1"], -1),
    "numbered": (["in__0", "in__1"], ["out__0", "out__1"], -1),
    "ordered": (["left", "right"], ["sum", "difference"], 1),
}


@pytest.fixture(scope="module")
def server(folder):
    rows = torch.export.Dim("rows", max=16)
    torch.jit.trace(NET, X[:1]).save(folder / "traced.pt")
    torch.jit.trace(Centred(), X).save(folder / "centred.pt")
    torch.jit.script(NET).train().save(folder / "scripted.pt")
    for name, module in (
        ("pair", Pair()),
        ("by_name", ByName()),
        ("words", Words()),
        ("nested", Nested()),
    ):
        torch.jit.script(module).save(folder / f"{name}.pt")
    torch.export.save(
        torch.export.export(NET, (X,), dynamic_shapes=({0: rows},)), folder / "exported.pt2"
    )
    torch.export.save(
        torch.export.export(Keyed(), (X,), {"shift": X + 1, "power": 2}), folder / "keyed.pt2"
    )
    torch.save(NET.state_dict(), folder / "weights.pth")

    repository = folder / "repository"
    for name, (inputs, results, step) in NAMINGS.items():
        write(repository / name / "config.pbtxt", pair_config(inputs[::step], results[::step]))
    write(repository / "lacking/config.pbtxt", pair_config(["a"], ["OUTPUT__0"]))
    write(repository / "crossed/config.pbtxt", pair_config(["b", "other"], ["OUTPUT__0"]))
    for name, results in {"places": ["last__3", "first__0"], "no_tensor": ["list__1"]}.items():
        write(repository / name / "config.pbtxt", pair_config(["x"], results))
        write(repository / name / "1/model.pt", (folder / "nested.pt").read_bytes())
    for name in [*NAMINGS, "lacking", "crossed"]:
        write(repository / name / "1/model.pt", (folder / "pair.pt").read_bytes())
    write(repository / "no_config/1/model.pt", (folder / "traced.pt").read_bytes())
    write(repository / "program/1/model.pt2", (folder / "exported.pt2").read_bytes())
    config = declare("input", "INPUT__0", "FP32", "[4]") + declare(
        "output", "OUTPUT__0", "FP32", "[3]"
    )
    write(repository / "program/config.pbtxt", 'backend: "pytorch" max_batch_size: 8\n' + config)
    with Server(*folder.glob("*.pt*"), "--model-repository", repository, *TOLERANT) as running:
        yield running


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("traced", "input"),
        ("scripted", "input"),
        ("exported", "input"),
        ("no_config", "input"),
        ("program", "INPUT__0"),
    ],
)
def test_it_answers_as_torch_does(server, model, name):
    answer = server.infer(model, {name: X[:3].numpy()})
    np.testing.assert_allclose(answer["OUTPUT__0"], EXPECTED[:3], atol=1e-6, strict=True)


def test_what_each_kind_of_file_says_of_itself(server):
    assert server.signature("exported", "inputs") == {"input": ("FP32", [-1, 4])}
    assert server.signature("exported", "outputs") == {"OUTPUT__0": ("FP32", [-1, 3])}
    assert server.signature("traced", "inputs") == {"input": ("FP32", [-1, -1])}
    assert server.signature("scripted", "inputs") == {"input": ("ANY", [-1])}
    sizes = [
        server.get(f"models/{m}/config")["max_batch_size"]
        for m in ("exported", "traced", "scripted", "centred", "keyed")
    ]
    assert sizes == [16, 32, 32, 0, 0]


def test_shapes_and_types_that_a_program_cannot_take(server):
    assert "expected 1 to 16" in error(
        server.post("exported", tensor("input", "FP32", [[0] * 4] * 17))
    )
    assert "expected FP32" in error(server.post("traced", tensor("input", "FP64", [[0] * 4])))


@pytest.mark.parametrize("model", ["scripted", "traced"])
def test_a_shape_that_only_torch_can_refuse_is_still_the_callers_fault(server, model):
    message = error(server.post(model, tensor("input", "FP32", [[0] * 5])))
    assert message.startswith(f"Model `{model}`: input `input` is FP32 [1, 5]")
    assert "1x5 and 4x8" in message
    assert "Traceback" not in message


def test_tuples_scalars_dicts_and_strings(server):
    a, b = tensor("a", "FP32", [3]), tensor("b", "FP32", [1])
    assert outputs(server.post("pair", a, b)) == {"OUTPUT__0": [4], "OUTPUT__1": [2]}
    assert outputs(server.post("pair", a, b, tensor("scale", "FP64", [2])))["OUTPUT__0"] == [8]
    assert outputs(server.post("by_name", a | {"name": "p"}, b | {"name": "q"})) == {"sum": [4]}
    assert outputs(server.post("words", tensor("words", "BYTES", ["é", "b"]))) == {
        "OUTPUT__0": ["é!", "b!"]
    }
    halves = np.array([1.5], ml_dtypes.bfloat16)
    assert server.infer("pair", {"a": halves, "b": halves})["OUTPUT__0"].tolist() == [3]


def test_keyword_arguments_constants_and_nested_results(server):
    answer = server.infer("keyed", {"shift": np.ones((6, 4), "f"), "x": X.numpy()})
    assert list(answer) == ["moved", "both.0", "both.1"]
    np.testing.assert_allclose(answer["moved"], (X**2 + 1).numpy())
    assert (answer["both.1"] == 1).all()


@pytest.mark.parametrize("model", NAMINGS)
def test_tritons_naming_conventions(server, model):
    (a, b), (total, difference), _ = NAMINGS[model]
    answer = outputs(server.post(model, tensor(a, "FP32", [[5] * 4]), tensor(b, "FP32", [[2] * 4])))
    assert answer == {total: [7] * 4, difference: [3] * 4}


def test_an_outputs_number_is_its_position_in_the_returned_tuple(server):
    x = tensor("x", "FP32", [[0] * 4])
    assert outputs(server.post("places", x)) == {"first__0": [1] * 4, "last__3": [4] * 4}
    assert "has output `list__1`" in error(server.post("no_tensor", x), 500)
    assert {name: data[0] for name, data in outputs(server.post("nested", x)).items()} == {
        "OUTPUT__0": 1,
        "OUTPUT__1.0": 20,
        "OUTPUT__1.1": 30,
        "OUTPUT__3": 4,
        "OUTPUT__4.0.box": 5,
        "OUTPUT__4.1.box": 6,
    }


def test_what_cannot_load_says_why(server):
    assert "input `b` would be passed as `a`" in server.log
    assert "weights.pth is from torch.save, which leaves out the model's code" in server.log
    assert (
        "`lacking` failed to load: it takes input `b`, which its config does not give" in server.log
    )

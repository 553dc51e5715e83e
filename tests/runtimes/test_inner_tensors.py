"""Ragged batches, controls and implicit state for ONNX and PyTorch models."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, save

from harness import TOLERANT, Server, declare, wait_for, write

INT32 = TensorProto.INT32
SIZES = {  # for requests of shapes [1, 2, 3], [2, 1, 2] and [1, 1, 1]
    "ELEMENT_COUNT": [6, 4, 1],
    "ACCUMULATED_ELEMENT_COUNT": [6, 10, 11],
    "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 6, 10, 11],
    "MAX_ELEMENT_COUNT_AS_SHAPE": [0] * 6,
    "ITEM_SHAPE": [[2, 3], [1, 2], [1, 2], [1, 1]],
    "ITEM_SHAPE_FLATTEN": [2, 3, 1, 2, 1, 2, 1, 1],
}
RAGGED = """max_batch_size: 4
dynamic_batching { max_queue_delay_microseconds: 60000000 }
batch_output { target_name: "Y" kind: BATCH_SCATTER_WITH_INPUT_SHAPE source_input: "X" }
batch_input { kind: BATCH_%s target_name: "SIZES" data_type: TYPE_INT32 source_input: "%s" }
"""
RAGGED += declare("input", "X", dims="[-1, -1]", extra="allow_ragged_batch: true")
RAGGED += declare("output", "Y", dims="[-1, -1]")
STATEFUL = """max_batch_size: 2
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input { name: "START" control { int32_false_true: [0, 100] } }
  state { input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_INT32 dims: 1 }
}
model_warmup { name: "w" batch_size: 1
  inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }
"""


class Doubler(torch.nn.Module):
    """It refuses sizes other than the `expected` ones."""

    def __init__(self, expected):
        super().__init__()
        self.expected = torch.tensor(expected, dtype=torch.int32)

    def forward(self, X, SIZES):  # noqa: N803
        assert torch.equal(SIZES, self.expected)
        assert X.dim() == 1
        return X * 2


class Accumulator(torch.nn.Module):
    def forward(self, X, START, BEFORE):  # noqa: N803
        return {"AFTER": X + START + BEFORE, "Y": -(X + START + BEFORE)}


def torch_model(folder, module, config):
    write(folder / "config.pbtxt", f'backend: "pytorch"\n{config}')
    (folder / "1").mkdir()
    torch.jit.save(torch.jit.script(module), folder / "1/model.pt")


def onnx_model(folder, nodes, inputs, outputs, shape, config):
    values = [
        [helper.make_tensor_value_info(n, INT32, shape(n)) for n in side]
        for side in (inputs, outputs)
    ]
    graph = helper.make_graph([helper.make_node(*node) for node in nodes], "g", *values)
    write(folder / "config.pbtxt", config)
    (folder / "1").mkdir()
    opsets = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "1/model.onnx")


@pytest.fixture(scope="module")
def server(folder):
    for kind, expected in SIZES.items():
        torch_model(folder / kind, Doubler(expected), RAGGED % (kind, "X"))
    torch_model(folder / "sourceless", Doubler([]), RAGGED % ("ELEMENT_COUNT", "Z"))
    tensors = declare("input", "X", dims="[1]") + declare("output", "Y", dims="[1]")
    torch_model(folder / "torch_state", Accumulator(), STATEFUL + tensors)
    nodes = [
        ("Add", ["X", "START"], ["a"]),
        ("Add", ["a", "BEFORE"], ["AFTER"]),
        ("Neg", ["AFTER"], ["Y"]),
    ]
    names = ["X", "START", "BEFORE"], ["Y", "AFTER"]
    onnx_model(folder / "onnx_state", nodes, *names, lambda _: ["n", 1], STATEFUL)
    nodes = [("ReduceMax", ["SIZES"], ["most"]), ("Add", ["X", "most"], ["Y"])]
    config = RAGGED % ("ELEMENT_COUNT", "X")
    onnx_model(folder / "onnx_ragged", nodes, ["X", "SIZES"], ["Y"], lambda n: [n], config)
    with Server(folder, *TOLERANT) as running:
        yield running


@pytest.mark.parametrize("model", [*SIZES, "onnx_ragged"])
def test_a_ragged_batch_goes_in_flat_with_its_sizes_and_comes_back_in_shape(server, pool, model):
    xs = [np.arange(np.prod(s)).reshape(s) for s in ((1, 2, 3), (2, 1, 2), (1, 1, 1))]
    futures = []
    for x in xs:
        wait_for(lambda: server.queued(model) == len(futures))
        futures.append(pool.submit(server.y, model, x))
    expected = [(x + 6 if model == "onnx_ragged" else x * 2).tolist() for x in xs]
    assert [future.result() for future in futures] == expected


def test_sizes_need_a_source(server):
    assert "has `source_input` `Z`; expected one of `X`" in server.index("sourceless")["1"]


@pytest.mark.parametrize("model", ["onnx_state", "torch_state"])
def test_controls_and_state_reach_the_model_and_stay_hidden(server, model):
    assert (list(server.signature(model, "inputs")), list(server.signature(model, "outputs"))) == (
        ["X"],
        ["Y"],
    )
    steps = [(1, True, 1), (2, True, 20), (3, True, 5), (2, False, 20), (1, False, 1), (1, True, 7)]
    if model == "torch_state":  # its one instance has two slots
        steps.remove((3, True, 5))
    found = {}
    for id, start, x in steps:
        result = server.call(model, [[x]], sequence_id=id, sequence_start=start)
        assert result.as_numpy("AFTER") is None
        found.setdefault(id, []).append(result.as_numpy("Y").item())
    assert (found[1], found[2]) == ([-101, -102, -107], [-120, -140])

"""ONNX models, bare and in a repository, against onnxruntime's own answers."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

from harness import TOLERANT, Server, declare, error, one_line, outputs, tensor, write

FLOAT, INT64, STRING, BFLOAT16 = (
    TensorProto.FLOAT,
    TensorProto.INT64,
    TensorProto.STRING,
    TensorProto.BFLOAT16,
)
WEIGHTS = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)
X = np.random.default_rng(1).standard_normal((100, 4)).astype(np.float32)
node = helper.make_node


def save(path, nodes, inputs, results, **options):
    def values(described):
        return [
            x if isinstance(x, onnx.ValueInfoProto) else helper.make_tensor_value_info(*x)
            for x in described
        ]

    graph = helper.make_graph(
        nodes, "g", values(inputs), values(results), [numpy_helper.from_array(WEIGHTS, "w")]
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **options)
    return path


def linear(path, rows="n", **options):
    nodes = [
        node("MatMul", ["x", "w"], ["scores"]),
        node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0),
    ]
    return save(
        path,
        nodes,
        [("x", FLOAT, [rows, 4])],
        [("scores", FLOAT, [rows, 3]), ("best", INT64, [rows])],
        **options,
    )


def own_answer(path, feed):
    session = onnxruntime.InferenceSession(str(path))
    return dict(
        zip([arg.name for arg in session.get_outputs()], session.run(None, feed), strict=True)
    )


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=tolerance, strict=True)


GOOD_INPUT, GOOD_OUTPUT = (
    declare("input", "x", "FP32", "[4]"),
    declare("output", "scores", "FP32", "[3]"),
)
MISMATCHED = {
    "name": (declare("input", "z", "FP32", "[4]"), "the model has no input `z`; it has `x`"),
    "type": (
        declare("input", "x", "FP64", "[4]"),
        "`x` is FP64 in the config, and FP32 in the model",
    ),
    "dims": (declare("input", "x", "FP32", "[5]"), "[-1, 5] in the config"),
}


@pytest.fixture(scope="module")
def server(folder):
    matrix = ("x", FLOAT, ["n", 4])
    score_map = helper.make_map_type_proto(INT64, helper.make_tensor_type_proto(FLOAT, []))
    scores = helper.make_value_info("y", helper.make_sequence_type_proto(score_map))
    files = [
        linear(folder / "linear.onnx"),
        linear(folder / "fixed.onnx", rows=2),
        save(
            folder / "across.onnx",
            [node("Softmax", ["x"], ["y"], axis=0)],
            [matrix],
            [("y", FLOAT, ["n", 4])],
        ),
        save(
            folder / "lookup.onnx",
            [node("Gather", ["w", "i"], ["y"])],
            [("i", INT64, ["n"])],
            [("y", FLOAT, ["n", 3])],
        ),
        save(
            folder / "scaled.onnx",
            [node("Mul", ["x", "k"], ["y"])],
            [matrix, ("k", FLOAT, [])],
            [("y", FLOAT, ["n", 4])],
        ),
        save(
            folder / "zipped.onnx",
            [node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1, 2, 3])],
            [matrix],
            [scores],
        ),
        *(
            save(
                folder / f"{name}.onnx",
                [node("Identity", ["x"], ["y"])],
                [("x", kind, ["n"])],
                [("y", kind, ["n"])],
            )
            for name, kind in (("text", STRING), ("brain", BFLOAT16))
        ),
    ]
    repository = folder / "repository"
    configs = {
        "partial": "max_batch_size: 8 " + 'input { name: "x" }',
        "full": 'platform: "onnxruntime_onnx" max_batch_size: 8\n'
        + GOOD_INPUT
        + GOOD_OUTPUT
        + 'parameters [{key: "intra_op_thread_count" value {string_value: "1"}},'
        + '{key: "what" value {}}]\n'
        + "optimization { graph { level: -1 } }",
        "whole_shapes": declare("input", "x", "FP32", "[-1, 4]"),
        **{
            name: "max_batch_size: 8\n" + line + GOOD_OUTPUT
            for name, (line, _) in MISMATCHED.items()
        },
    }
    for name, config in configs.items():
        write(linear(repository / name / "1/model.onnx").parent.parent / "config.pbtxt", config)
    nodes = [node("Gather", ["w", "row"], ["y"]), node("ReduceSum", ["y"], ["sum"], keepdims=0)]
    scalars = declare("input", "row", "INT64", "[1]") + declare("output", "y", "FP32", "[3]")
    write(repository / "scalars/config.pbtxt", scalars + declare("output", "sum", "FP32", "[1]"))
    for name in ("scalars", "scalars_no_config"):
        results = [("y", FLOAT, [3]), ("sum", FLOAT, [])]
        save(repository / name / "1/model.onnx", nodes, [("row", INT64, [])], results)
    linear(repository / "no_config/1/model.onnx")
    linear(
        repository / "external/1/model.onnx/model.onnx",
        save_as_external_data=True,
        size_threshold=0,
    )
    with Server(*files, "--model-repository", repository, *TOLERANT) as running:
        yield running


def test_a_bare_file_describes_itself(server):
    assert server.signature("linear", "inputs") == {"x": ("FP32", [-1, 4])}
    assert server.signature("linear", "outputs") == {
        "scores": ("FP32", [-1, 3]),
        "best": ("INT64", [-1]),
    }
    assert "dynamic_batching" in server.get("models/linear/config")
    assert "[1, 5]; expected [-1, 4]" in error(
        server.post("linear", tensor("x", "FP32", [[0] * 5]))
    )


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("name", "rows"), [("linear", 100), ("fixed", 2), ("across", 7)])
def test_it_answers_as_onnxruntime_does(server, folder, name, rows, binary):
    feed = {"x": X[:rows]}
    assert_same(server.infer(name, feed, binary), own_answer(folder / f"{name}.onnx", feed))


@pytest.mark.parametrize("name", ["linear", "across"])
def test_batching_changes_no_answer(server, folder, pool, name):
    feeds = [{"x": X[i : i + 1 + i % 3]} for i in range(90)]
    for feed, answer in zip(
        feeds, pool.map(lambda feed: server.infer(name, feed), feeds), strict=True
    ):
        assert_same(answer, own_answer(folder / f"{name}.onnx", feed))


@pytest.mark.parametrize("name", ["fixed", "across", "scaled"])
def test_a_model_whose_rows_are_not_independent_is_not_batched(server, name):
    assert server.get(f"models/{name}/config")["max_batch_size"] == 0


def test_a_merged_batch_is_split_back_by_rows_and_by_wanted_outputs(tmp_path, pool):
    config = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    write(linear(tmp_path / "m/1/model.onnx").parent.parent / "config.pbtxt", config)
    with Server(tmp_path) as server:
        one = pool.submit(
            server.infer, "m", {"x": X[:1]}, outputs=[triton.InferRequestedOutput("best")]
        )
        two = server.infer("m", {"x": X[1:3]}, outputs=[triton.InferRequestedOutput("scores")])
        assert_same(two, {"scores": X[1:3] @ WEIGHTS})
        assert_same(one.result(), {"best": (X[:1] @ WEIGHTS).argmax(axis=1, keepdims=True)})
        assert server.stats("m")["execution_count"] == 1


def test_strings_bf16_scalars_and_score_maps(server):
    assert outputs(server.post("text", tensor("x", "BYTES", ["é", ""]))) == {"y": ["é", ""]}
    with pytest.raises(triton.InferenceServerException, match="not UTF-8"):
        server.infer("text", {"x": np.array([b"\xff"], object)})
    assert server.infer("brain", {"x": np.array([1.5, -2], ml_dtypes.bfloat16)})["y"].tolist() == [
        1.5,
        -2,
    ]
    assert_same(server.infer("scaled", {"x": X, "k": np.array(2, np.float32)}), {"y": X * 2})
    assert_same(server.infer("zipped", {"x": X}), {"y": X})


@pytest.mark.parametrize("name", ["scalars", "scalars_no_config"])
def test_in_a_repository_a_scalar_has_dims_1(server, name):
    found = server.infer(name, {"row": np.array([2])})
    assert_same(found, {"y": WEIGHTS[2], "sum": WEIGHTS[2].sum(keepdims=True)})
    assert server.signature(name, "inputs") == {"row": ("INT64", [1])}


def test_a_scalar_takes_one_value(server):
    x = tensor("x", "FP32", [[1, 2, 3, 4]])
    assert outputs(server.post("scaled", x, tensor("k", "FP32", [2]))) == {"y": [2, 4, 6, 8]}
    assert "expected one value" in error(server.post("scaled", x, tensor("k", "FP32", [1] * 4)))


def test_a_value_that_onnxruntime_refuses_is_the_callers_fault(server):
    assert "idx=9" in error(server.post("lookup", tensor("i", "INT64", [9])))


@pytest.mark.parametrize("name", ["no_config", "partial", "full", "whole_shapes", "external"])
def test_repository_models(server, name):
    np.testing.assert_allclose(
        server.infer(name, {"x": X[:4]})["scores"], X[:4] @ WEIGHTS, atol=1e-5
    )


def test_a_missing_config_is_completed_as_triton_completes_it(server):
    config = server.get("models/no_config/config")
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 4)
    assert "dynamic_batching" in config
    assert config["instance_group"][0]["count"] == 2
    assert (config["output"][1]["dims"], config["output"][1]["reshape"]) == ([1], {"shape": []})
    assert server.infer("no_config", {"x": X[:2]})["best"].shape == (2, 1)
    assert server.get("models/partial/config")["input"][0]["dims"] == [4]


def test_a_parameter_with_no_effect_is_named_once(server):
    assert server.log.count("Model `full`: parameters that have no effect here: `what`\n") == 1


@pytest.mark.parametrize("name", MISMATCHED)
def test_a_config_that_contradicts_its_model(server, name):
    (line,) = [line for line in server.log.splitlines() if f"`{name}` failed" in line]
    assert f"{name}/config.pbtxt:2: " in line
    assert MISMATCHED[name][1] in line


def test_flags_and_backend_config(tmp_path):
    linear(tmp_path / "repository/m/1/model.onnx")
    flags = "--instances", 3, "--max-batch-size", 5, "--threads", 1, "--device", "cpu"
    with Server(linear(tmp_path / "bare.onnx"), *flags) as server:
        config = server.get("models/bare/config")
        assert (config["max_batch_size"], config["instance_group"][0]["count"]) == (5, 3)
        assert len(server.descendants()) == 4
        assert len(server.infer("bare", {"x": X})["best"]) == 100
    with Server(
        tmp_path / "repository", "--backend-config=onnxruntime,default-max-batch-size=16"
    ) as server:
        assert server.get("models/m/config")["max_batch_size"] == 16


def test_an_output_that_is_no_tensor_is_left_out_by_name(tmp_path):
    nodes = [node("Identity", ["x"], ["y"]), node("SequenceConstruct", ["x"], ["s"])]
    results = [("y", FLOAT, [1]), helper.make_tensor_sequence_value_info("s", FLOAT, [1])]
    with Server(save(tmp_path / "m.onnx", nodes, [("x", FLOAT, [1])], results)) as server:
        assert outputs(server.post("m", tensor("x", "FP32", [2]))) == {"y": [2]}
        assert "left out: `s` has ONNX type seq(tensor(float))" in server.log


def test_a_damaged_file(tmp_path):
    path = linear(tmp_path / "cut.onnx")
    path.write_bytes(path.read_bytes()[:50])
    assert f"{path} cannot be read as an ONNX model" in one_line(path)


def test_a_real_sentence_encoder(pool):
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as problem:
        pytest.skip(f"needs a download: {problem}")
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 1, 12))
    feeds = [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
        for x in ids
    ]
    session = onnxruntime.InferenceSession(path)
    with Server(path) as server:
        assert server.get("models/model/config")["max_batch_size"] == 32
        for feed, answer in zip(
            feeds, pool.map(lambda feed: server.infer("model", feed), feeds), strict=True
        ):
            assert_same(answer, {"last_hidden_state": session.run(None, feed)[0]}, 1e-4)

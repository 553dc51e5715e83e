"""The plain class of docs/python-models.md."""

import json
import textwrap

import numpy as np
import pytest

from harness import TOLERANT, Server, error, events, outputs, tensor, wait_for, write

IMPORTS = """\
from __future__ import annotations
import asyncio, os, time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict
import numpy as np
from numpy.typing import NDArray

class In(TypedDict):
    text: str
    times: NotRequired[int]

class Out(TypedDict):
    text: str
    size: NDArray[np.int16]

class Model:
"""
MODELS = {
    "untyped": "def predict(self, x): return x * 2",
    "typed": """
        def predict(self, x: Annotated[NDArray[np.float32], (-1, 2)]) -> NDArray[np.float32]:
            return x.astype(float).sum(axis=1)
    """,
    "values": """
        def predict(
            self, text: str, blob: bytes, n: int, rates: list[float], flag: bool | None = None
        ):
            return {"seen": repr((text, blob, n, rates, flag))}
    """,
    "any_inputs": "def predict(self, inputs: dict) -> dict: return "
    "{k + '2': v for k, v in inputs.items()}",
    "any_text": "def predict(self, inputs: dict[str, str]) -> str: return "
    "'+'.join(inputs.values())",
    "fields": """
        def predict(self, request: In) -> Out:
            text = request["text"] * request.get("times", 1)
            return {"text": text, "size": len(text)}
    """,
    "returns": "def predict(self, code: str): return eval(code)",
    "settings": """
        async def predict(self, text: str, *, rate: float = 1.0, mode: str) -> str:
            await asyncio.sleep(0)
            return repr((rate, mode))
    """,
    "loads": """
        def load(self, directory, device):
            import helper
            self.text = f"{(directory / 'word').read_text()} {helper.WORD} {device}"
        def predict(self) -> str: return self.text
    """,
    "batches": """
        max_batch_size = 4
        def predict(self, words: list[str], *, gate: str = "", end: str = "") -> dict:
            if gate:
                Path(gate + ".reached").touch()
                while not os.path.exists(gate + ".open"):
                    time.sleep(0.005)
            if "" in words:
                raise ValueError("a word is empty")
            return {"upper": [w.upper() + end for w in words], "batch": [len(words)] * len(words)}
    """,
    "loses_rows": "max_batch_size = 4\ndef predict(self, x): return x[:1]",
    "streams": """
        def predict(self, text: str, *, closed: str = "") -> Iterator[str]:
            try:
                for word in text.split():
                    if word == "bad":
                        raise ValueError("a bad word")
                    yield word
                while closed:
                    yield "more"
            finally:
                if closed:
                    Path(closed).touch()
    """,
    "awaits": """
        async def predict(self, n: int) -> AsyncIterator[dict]:
            for i in range(n):
                await asyncio.sleep(0)
                yield {"i": i}
    """,
    "json": "def predict(self, x: int) -> str: return __import__('json').dumps(x)",
}
BROKEN = {
    "no_predict": ("pass", "must define one class with a `predict` method"),
    "odd_type": ("def predict(self, z: complex): pass", "`z: complex`"),
    "odd_load": ("def load(self, path): pass\ndef predict(self): pass", "`load` takes `path`"),
    "starred": ("def predict(self, **inputs): pass", "only named arguments"),
    "single_rows": ("max_batch_size = 2\ndef predict(self, text: str): pass", "make it a list"),
    "both": ("max_batch_size = 2\ndef predict(self, x): yield x", "yields cannot also"),
    "fixed_rows": (
        "max_batch_size = 2\ndef predict(self, x: Annotated[np.ndarray, (3,)]): pass",
        "must be -1",
    ),
    "syntax": ("def predict(self) pass", "SyntaxError"),
}


@pytest.fixture(scope="module")
def server(folder):
    bodies = MODELS | {name: body for name, (body, _) in BROKEN.items()}
    files = [
        write(folder / f"{name}.py", IMPORTS + textwrap.indent(textwrap.dedent(body), "    "))
        for name, body in bodies.items()
    ]
    write(folder / "word", "file")
    write(folder / "helper.py", "WORD = 'module'")
    family = (
        "class Base:\r\n\tdef predict(self) -> str: return 'é'\r\nclass Child(Base):\r\n\tdef "
        "load(self): pass"
    )
    files.append(write(folder / "my-child.v2.py", family.encode("utf-8-sig")))
    triton_style = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests): return [pb.InferenceResponse(r.inputs()) for r in requests]
    """
    files.append(write(folder / "triton_style.py", triton_style))
    with Server(*files, *TOLERANT) as running:
        yield running


def text(name, *values):
    return tensor(name, "BYTES", list(values))


def test_without_annotations_any_array_goes(server):
    x = np.arange(6, dtype=np.uint8).reshape(1, 2, 3)
    np.testing.assert_array_equal(server.infer("untyped", {"x": x})["output"], x * 2, strict=True)
    assert "no input `y`; expected `x`" in error(server.post("untyped", tensor("y", "INT8", [1])))


def test_annotations_are_checked_before_the_model_and_kept_after_it(server):
    assert server.signature("typed", "inputs") == {"x": ("FP32", [-1, 2])}
    assert server.post("typed", tensor("x", "FP32", [[1, 2]])).json()["outputs"] == [
        tensor("output", "FP32", [3])
    ]
    assert "expected FP32" in error(server.post("typed", tensor("x", "FP64", [[1, 2]])))
    assert "expected [-1, 2]" in error(server.post("typed", tensor("x", "FP32", [1, 2])))


def test_text_bytes_numbers_and_lists(server):
    sent = (
        text("text", "é"),
        text("blob", "é"),
        tensor("n", "INT8", [3]),
        tensor("rates", "INT32", [1, 2]),
    )
    assert outputs(server.post("values", *sent)) == {
        "seen": [repr(("é", "é".encode(), 3, [1.0, 2.0], None))]
    }
    seen = server.generate("values", text="a", blob="b", n=1, rates=[0.5], flag=True).json()["seen"]
    assert seen == repr(("a", b"b", 1, [0.5], True))


def test_one_dict_takes_all_inputs(server):
    assert outputs(server.post("any_inputs", tensor("a", "INT8", [1]), text("b", "x"))) == {
        "a2": [1],
        "b2": ["x"],
    }
    assert server.generate("any_text", a="x", b="y").json()["output"] == "x+y"
    assert "`a` has datatype INT64; expected BYTES" in error(server.generate("any_text", a=1))


def test_typed_dicts_name_inputs_and_outputs(server):
    assert server.signature("fields", "inputs") == {"text": ("BYTES", [1]), "times": ("INT64", [1])}
    assert server.post("fields", text("text", "ab")).json()["outputs"] == [
        text("text", "ab"),
        tensor("size", "INT16", [2]),
    ]
    assert server.generate("fields", text="ab", times=2).json()["text"] == "abab"


@pytest.mark.parametrize(
    ("code", "datatype", "data"),
    [
        ("1", "INT64", [1]),
        ("np.float32(0.5)", "FP32", [0.5]),
        ("True", "BOOL", [True]),
        ("[[1.5, 2], [3, 4]]", "FP64", [[1.5, 2], [3, 4]]),
        ("[b'a\\0', 'b']", "BYTES", ["a\0", "b"]),
        ("[{'a': np.arange(2)}, {'b': 'é'}]", "BYTES", ['{"a": [0, 1]}', '{"b": "é"}']),
        ("[[1], [2, 3]]", "BYTES", ["[1]", "[2, 3]"]),
        ("{'output': {'a': None}, 'absent': None}", "BYTES", ['{"a": null}']),
        ("__import__('torch').ones(2, requires_grad=True)", "FP32", [1, 1]),
    ],
)
def test_what_predict_may_return(server, code, datatype, data):
    flat = [item for row in data for item in (row if isinstance(row, list) else [row])]
    assert server.post("returns", text("code", code)).json()["outputs"] == [
        tensor("output", datatype, flat, list(np.shape(data)))
    ]


def test_value_error_is_the_callers_mistake_and_anything_else_is_ours(server):
    assert error(server.generate("returns", code="int('ten')")).endswith("base 10: 'ten'")
    assert error(server.generate("returns", code="1 / 0"), 500).startswith(
        "Model `returns`: it raised ZeroDivisionError; the log has the details, under request id "
    )
    assert "gave a set for output `output`" in error(server.generate("returns", code="{1}"), 500)
    assert "Model `returns`: Traceback" in server.log
    assert "\n    ValueError: invalid literal" in server.log
    assert "\n    ZeroDivisionError: division by zero" in server.log


@pytest.mark.parametrize("code", ["None", "(1, 2)"])
def test_none_and_tuples_are_not_guessed_at(server, code):
    assert "or a dict of outputs" in error(server.generate("returns", code=code), 500)


def test_keyword_only_arguments_are_request_parameters(server):
    assert outputs(
        server.post("settings", text("text", ""), parameters={"rate": 2, "mode": "a", "other": 1})
    ) == {"output": ["(2.0, 'a')"]}
    assert "`mode` is missing" in error(server.generate("settings", text=""))
    assert "`rate` is 'x'; expected float" in error(
        server.generate("settings", text="", mode="a", rate="x")
    )


def test_load_gets_what_it_names(server):
    assert outputs(server.post("loads")) == {"output": ["file module cpu"]}


def test_batches_join_rows_of_equal_parameters_and_hide_a_mistakes_text(server, gate, pool):
    def send(words, **parameters):
        return pool.submit(server.post, "batches", text("words", *words), parameters=parameters)

    send(["x"], gate=gate.name)
    gate.wait_until_reached()
    futures = [send(["a", "b"]), send(["c"]), send(["d"], end="!"), send([""], end="!")]
    wait_for(lambda: server.queued("batches") == 4)
    gate.open()
    assert [outputs(future.result()) for future in futures[:2]] == [
        {"upper": ["A", "B"], "batch": [3, 3]},
        {"upper": ["C"], "batch": [3]},
    ]
    for future in futures[2:]:
        assert "it raised ValueError on a batch of 2 requests" in error(future.result(), 503)
        assert "a word is empty" not in future.result().text
    assert error(send([""]).result()) == "Model `batches`: a word is empty"
    assert "expected 1 to 4" in error(send(list("abcde")).result())


def test_a_batching_model_must_answer_every_row(server):
    assert "one row for each of the 2" in error(
        server.post("loses_rows", tensor("x", "INT8", [1, 2])), 500
    )


def test_a_generator_streams(server):
    with server.stream("streams", text="one two bad") as response:
        assert [event.get("output") or event["error"] for event in events(response)] == [
            "one",
            "two",
            "Model `streams`: a bad word",
        ]
    with server.stream("awaits", n=40) as response:
        assert [event["i"] for event in events(response)] == list(range(40))
    assert "a bad word" in error(server.generate("streams", text="bad"))


def test_a_generator_is_closed_when_its_caller_leaves(server, tmp_path):
    with server.stream("streams", text="one", closed=str(tmp_path / "closed")) as response:
        assert next(events(response))["output"] == "one"
    assert wait_for((tmp_path / "closed").exists)


def test_file_names_and_other_kinds_of_class(server):
    assert json.loads(server.generate("json", x=3).json()["output"]) == 3
    assert server.generate("my-child.v2").json()["output"] == "é"
    assert outputs(server.post("triton_style", tensor("a", "INT8", [1]))) == {"a": [1]}


@pytest.mark.parametrize("name", BROKEN)
def test_a_class_that_cannot_be_served_says_why(server, name):
    (line,) = [line for line in server.log.splitlines() if f"`{name}` failed to load" in line]
    assert BROKEN[name][1] in line


def test_a_value_that_the_declared_type_cannot_hold_is_not_changed(tmp_path):
    source = "class Model:\n    def predict(self, x: float) -> int: return x / 2"
    with Server(write(tmp_path / "half.py", source)) as server:
        assert server.generate("half", x=4).json()["output"] == 2
        assert "that INT64, which its annotation" in error(server.generate("half", x=5), 500)

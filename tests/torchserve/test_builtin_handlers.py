"""BaseHandler and the built-in handlers, against each framework's own result."""

import base64
import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from harness import ROOT
from torchserves import OPEN, TorchServe, fault, mar

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

NUMBERS = """
import torch
from ts.torch_handler.base_handler import BaseHandler

class Handler(BaseHandler):
    def preprocess(self, data):
        return torch.tensor([row["body"] for row in data], dtype=torch.float32)

    def describe_handle(self):
        return {"model": type(self.model).__name__}
"""
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.dropout = torch.nn.Dropout(0.999)

    def forward(self, x):
        x = self.dropout(x) * self.scale
        return {}
"""
MICRO = """
from ts.handler_utils.micro_batching import MicroBatching
from ts.torch_handler.base_handler import BaseHandler

class Handler(BaseHandler):
    def __init__(self):
        self.handle = MicroBatching(self)

    def initialize(self, context):
        self.handle.micro_batch_size, self.handle.parallelism = 2, {"preprocess": 2}

    def preprocess(self, rows):
        return [[int(row["body"]), len(rows)] for row in rows]

    inference = postprocess = lambda self, rows: rows
"""
SENTIMENT = """
import torch, transformers
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import map_class_to_label

class Sentiment(BaseHandler):
    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        self.device = torch.device("cpu")

    def preprocess(self, data):
        return self.tokenizer([row["body"] for row in data], padding=True, return_tensors="pt")

    def inference(self, batch):
        return self.model(**batch).logits.softmax(1).tolist()

    def postprocess(self, scores):
        return map_class_to_label(scores, {"0": "NEGATIVE", "1": "POSITIVE"})
"""
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def server(folder):
    with TorchServe(folder, *OPEN) as running:
        yield running


def saved(value, save=torch.save):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


def eager(server, name, result, handler="handler.py", source=NUMBERS, labels=None, **options):
    """A model that returns `result` of twice its input `x`."""
    files = {"net.py": NET.format(result), "net.pth": saved({"scale": torch.tensor(2.0)})}
    if labels:
        files["index_to_name.json"] = json.dumps(labels).encode("utf-8-sig")
        options["extra_files"] = "index_to_name.json"
    options |= {"model_file": "net.py", "serialized_file": "net.pth", "handler": handler}
    server.deploy(name, source, files=files, **options)


def png(colour, size=(300, 260), mode="RGB"):
    file = io.BytesIO()
    Image.new("RGB", size, colour).convert(mode).save(file, "PNG")
    return file.getvalue()


def scores(colour):
    """The softmax of twice its normalized channels."""
    weights = np.exp(2 * (np.array(colour) / 255 - MEAN) / DEVIATION)
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("name", "config", "model_class"),
    [
        ("eager", "", "Net"),
        ("compiled", "pt2: {compile: {enable: true, backend: eager}}", "OptimizedModule"),
        ("older", "pt2: aot_eager", "OptimizedModule"),
        ("off", "pt2: {compile: {enable: false}}", "Net"),
    ],
)
def test_an_eager_model(server, name, config, model_class):
    eager(server, name, "x", config=config)
    assert server.ask(name, json=[1, 2]).json() == [2, 4]
    (description,) = server.admin.get(f"/models/{name}?customized=true").json()
    assert description["customizedMetadata"] == {"model": model_class}


def test_torchscript(server):
    linear = torch.nn.Linear(2, 3)
    files = {"m.pt": saved(torch.jit.script(linear), torch.jit.save)}
    server.deploy("scripted", NUMBERS, files=files, serialized_file="m.pt")
    expected = linear(torch.tensor([1.0, 2.0])).tolist()
    assert server.ask("scripted", json=[1, 2]).json() == pytest.approx(expected, abs=1e-6)
    assert "no `get_insights`" in fault(server.web.post("/explanations/scripted", json=[1, 2]), 503)


def test_onnx(server):
    files = {"m.onnx": (ROOT / "examples/models/iris/1/model.onnx").read_bytes()}
    server.deploy("iris", NUMBERS, files=files, serialized_file="m.onnx")
    assert np.argmax(server.ask("iris", json=[6.9, 3.1, 5.4, 2.1]).json()) == 2


def test_weights_with_no_model_file_say_what_is_expected(server):
    mar(server.store, "lone", NUMBERS, files={"w.pth": saved({})}, serialized_file="w.pth")
    assert "with no model file" in fault(server.register("lone.mar", initial_workers=1), 500)


def test_the_image_classifier(server, pool):
    labels = {"0": ["n1", "red"], "1": "green", "2": "blue"}
    eager(
        server,
        "colours",
        "x.mean((2, 3))",
        "image_classifier",
        labels=labels,
        config="batchSize: 4",
    )
    orange, grey = (250, 140, 10), (90, 90, 90)
    requests = [
        {"files": {"data": ("a.png", png(orange, mode="RGBA"))}},
        {
            "body": base64.b64encode(png(grey, (230, 900), "L")),
            "headers": {"Content-Type": "text/plain"},
        },
        {"body": b"no image"},
        {"body": png(orange, (1, 60_000))},
    ]
    first, second, bad, narrow = pool.map(
        lambda options: server.ask("colours", **options), requests
    )
    assert list(first.json()) == ["red", "green", "blue"]
    assert list(first.json().values()) == pytest.approx(scores(orange), abs=1e-4)
    assert list(second.json().values()) == pytest.approx(sorted(scores(grey))[::-1], abs=1e-4)
    assert "not an image" in fault(bad, 503)
    assert "too narrow" in fault(narrow, 503)

    # The model is linear, so the attributions add up to the class's score.
    why = np.array(server.web.post("/explanations/colours", content=png(orange)).json())
    assert why.shape == (3, 224, 224)
    assert why.sum() == pytest.approx(2 * (250 / 255 - MEAN[0]) / DEVIATION[0], rel=1e-4)


def test_a_subclass_brings_its_own_transforms(server):
    source = """
    import torch
    from ts.torch_handler.vision_handler import VisionHandler

    class Sizes(VisionHandler):
        image_processing = staticmethod(lambda image: torch.tensor(image.size).float())
    """
    eager(server, "sizes", "x", source=source)
    assert server.ask("sizes", png("red", (3, 5))).json() == [6, 10]


def test_the_image_segmenter(server):
    eager(server, "segments", '{"out": x}', "image_segmenter")
    pixels = np.array(server.ask("segments", png((0, 200, 90))).json())
    assert pixels.shape == (224, 224, 2)
    assert pixels[100, 100] == pytest.approx([1, scores((0, 200, 90))[1]], abs=1e-4)


def test_the_object_detector(server):
    result = """[{"boxes": torch.tensor([[0, 0, *x.shape[2:]]] * 3), "labels": torch.arange(3),
        "scores": x[0, :, 0, 0] / 2}]"""
    eager(server, "objects", result, "object_detector", labels={"object_type_names": list("abc")})
    assert server.ask("objects", png((255, 51, 204), (7, 5))).json() == [
        {"a": [0, 0, 5, 7], "score": 1},
        {"c": [0, 0, 5, 7], "score": pytest.approx(0.8)},
    ]


def test_micro_batches_keep_their_order_and_a_failure_is_reported(server, pool):
    server.deploy("micro", MICRO, config="batchSize: 5\nmaxBatchDelay: 60000")
    results = [response.json() for response in pool.map(lambda n: server.ask("micro", n), "01234")]
    assert [number for number, _ in results] == [0, 1, 2, 3, 4]
    assert sorted(size for _, size in results) == [1, 2, 2, 2, 2]
    statuses = [r.status_code for r in pool.map(lambda n: server.ask("micro", n), "01x34")]
    assert statuses == [503] * 5
    assert [r.json()[0] for r in pool.map(lambda n: server.ask("micro", n), "56789")] == [
        5,
        6,
        7,
        8,
        9,
    ]


def test_a_hugging_face_text_classifier(server, pool, tmp_path):
    try:
        pipeline = transformers.pipeline(
            "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        )
    except OSError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
    pipeline.save_pretrained(tmp_path)
    options = {"extra_files": tmp_path, "archive_format": "zip-store", "config": "batchSize: 2"}
    server.deploy("sentiment", SENTIMENT, **options)
    texts = ["A warm and funny film.", "Dull, and far too long for what it has to say."]
    results = pool.map(lambda text: server.ask("sentiment", json=text).json(), texts)
    for result, expected, label in zip(
        results, pipeline(texts), ("POSITIVE", "NEGATIVE"), strict=True
    ):
        assert (expected["label"], result[label]) == (
            label,
            pytest.approx(expected["score"], abs=1e-4),
        )

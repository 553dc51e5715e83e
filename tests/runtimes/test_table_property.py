"""For any table that a library's own `predict` takes, the server returns what that returns."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import skops.io

import frames
import table_steps
from harness import Server, grpc_inputs

# TABLE_SEEDS=0-50 tries more. Five reach every awkward name and every list of words.
FIRST, _, LAST = os.environ.get("TABLE_SEEDS", "0-4").partition("-")
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.thorough] if seed > int(FIRST) else [])
    for seed in range(int(FIRST), int(LAST or FIRST) + 1)
]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", params=SEEDS)
def served(request, tmp_path_factory):
    """The server, and for each saved file its model and some rows that it was fitted on."""
    folder, seed, models, paths = tmp_path_factory.mktemp("tables"), request.param, {}, []
    shutil.copy(table_steps.__file__, folder)
    for name, (model, table) in frames.fitted(frames.Data(seed)).items():
        for path in frames.save(model, folder / name, seed):
            models[path.name.partition(".")[0]] = model, table[7:19]
            paths.append(path)
    types = {t for p in folder.glob("*.skops") for t in skops.io.get_untrusted_types(file=p)}
    with Server(*paths, *(f"--skops-trust={name}" for name in types), "--threads=1") as server:
        yield server, models


def as_frame(table):
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(table).infer_objects()


def differences(found, model, table):
    for name, given in found.items():
        expected = np.asarray(getattr(model, name)(table))
        values = np.asarray(given)
        if expected.dtype.kind == "f" and values.shape == expected.shape:
            # Only the order of a linear model's sum may differ, with the layout of its matrix.
            same = np.allclose(values.astype(expected.dtype), expected, rtol=1e-9, atol=0)
        else:
            same = values.tolist() == expected.tolist()
        if not same:
            yield f"{name} is {values.tolist()!s:.150}; expected {expected.tolist()!s:.150}"


def test_every_body_gives_the_librarys_own_result(served):
    server, models = served
    wrong = []
    for name, (model, table) in models.items():
        outputs = [method for method in ("predict", "predict_proba") if hasattr(model, method)]
        forms = frames.bodies(as_frame(table), is_named=isinstance(table, pd.DataFrame))
        if name == "cleaner":  # it lists no columns, so it needs names, and gets any extra one
            forms = frames.bodies(table, is_named=True, extra=False)
        for form, (body, kind) in forms.items():
            if name == "cleaner" and form in ("values", "csv with no header", "csv with an index"):
                continue
            response = server.web.post(
                f"/predictions/{name}?outputs={','.join(outputs)}",
                content=body,
                headers={"Content-Type": kind},
            )
            if response.status_code != 200:
                wrong.append(f"{name}, {form}: {response.json()['message']}")
                continue
            found = response.json()
            if form.startswith("dataframe_"):
                found = found["predictions"]
                found = pd.DataFrame(found).to_dict("list") if outputs[1:] else found
            found = found if outputs[1:] else {"predict": found}
            assert list(found) == outputs
            wrong += [f"{name}, {form}: {text}" for text in differences(found, model, table)]
    assert not wrong, "\n".join(wrong)


def test_every_protocol_gives_the_librarys_own_result(served):
    server, models = served
    wrong = []
    for name, (model, table) in models.items():
        frame = as_frame(table)
        arrays = frames.arrays(frame)
        with server.grpc() as client:
            over_grpc = client.infer(name, grpc_inputs(**arrays)).as_numpy("predict")
        rows = json.loads(frames.to_json(frame, "records" if frame is table else "values"))
        columns = json.loads(frames.to_json(frame, "columns"))
        with_nulls = [
            {
                "name": tensor.name(),
                "datatype": tensor.datatype(),
                "shape": [len(frame), 1],
                "data": list(columns[tensor.name()].values()),
            }
            for tensor in grpc_inputs(**arrays)
        ]
        v2 = server.post(name, *with_nulls)
        v1 = server.web.post(f"/v1/models/{name}:predict", json={"instances": rows})
        assert (v1.status_code, v2.status_code) == (200, 200), (name, v1.text, v2.text)
        first = v2.json()["outputs"][0]
        for protocol, values in {
            "gRPC": over_grpc,
            "v2 binary": server.infer(name, arrays)["predict"],
            "v2 JSON": np.reshape(first["data"], first["shape"]),
            "KServe v1": v1.json()["predictions"],
        }.items():
            text = values.astype(str) if np.asarray(values).dtype.kind == "O" else values
            found = differences({"predict": text}, model, table)
            wrong += [f"{name}, {protocol}: {each}" for each in found]
    assert not wrong, "\n".join(wrong)


def test_merged_requests_give_each_its_own_result(served, pool):
    server, models = served
    for name, (model, table) in models.items():
        frame = as_frame(table)
        rows = json.loads(frames.to_json(frame, "records" if frame is table else "values"))
        post = lambda row, name=name: server.web.post(f"/predictions/{name}", json=[row])  # noqa: E731
        found = [response.json()[0] for response in pool.map(post, rows)]
        assert not [*differences({"predict": found}, model, table)], name
        is_merged = "dynamic_batching" in server.get(f"models/{name}/config")
        assert is_merged == (name not in ("dates", "cleaner")), name

"""Table models beside their own `predict` and MLServer, and `score`. See docs/performance.md."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import joblib
import lightgbm
import numpy as np
import pandas as pd
import psutil
import xgboost
from servers import free_ports, memory_mb, process
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

ROUNDS, SECONDS, REQUESTS = 3, 3, 1024
# Each request has another row and its own id.
LUA = """local made, at = {}, 0
function init()
  for body in io.lines("%s") do
    local headers = {["Content-Type"] = "application/json", ["X-Request-Id"] = "r-" .. #made}
    made[#made + 1] = wrk.format("POST", nil, headers, body)
  end
end
function request() at = at %% #made + 1; return made[at] end"""


def train() -> dict[str, tuple[object, pd.DataFrame | np.ndarray]]:
    """By name: a classifier, and the rows that it was fitted on."""
    x, y = make_classification(5000, 40, n_informative=20, random_state=0)
    frame = pd.DataFrame(x[:, :8]).add_prefix("number ")
    for at in range(8, 12):
        frame[f"word {at}"] = pd.qcut(x[:, at], 6, labels=list("abcdef")).astype(str)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list(frame)[:8]),
        (OneHotEncoder(handle_unknown="ignore"), list(frame)[8:]),
    )
    models = {
        "forest": (RandomForestClassifier(100, random_state=0), x),
        "xgboost": (xgboost.XGBClassifier(n_jobs=1), x),
        "lightgbm": (lightgbm.LGBMClassifier(n_jobs=1, verbose=-1), x),
        "pipeline": (make_pipeline(columns, LogisticRegression()), frame),
    }
    return {name: (model.fit(rows, y), rows) for name, (model, rows) in models.items()}


def body(rows: pd.DataFrame | np.ndarray) -> bytes:
    """A v2 request for one row's probabilities, as MLServer's codecs write it."""
    request: dict[str, object] = {"outputs": [{"name": "predict_proba"}]}
    if isinstance(rows, np.ndarray):
        tensor = {"name": "input", "datatype": "FP64", "shape": rows.shape, "data": [*rows.flat]}
        return json.dumps(request | {"inputs": [tensor]}).encode()
    inputs = [
        {"name": name, "shape": [1, 1], "datatype": "FP64", "data": column.tolist()}
        | (
            {}
            if column.dtype == float
            else {"datatype": "BYTES", "parameters": {"content_type": "str"}}
        )
        for name, column in rows.items()
    ]
    return json.dumps(request | {"inputs": inputs, "parameters": {"content_type": "pd"}}).encode()


@contextlib.contextmanager
def serving(
    command: list[str], folder: Path, port: int, model: object, row: object
) -> Iterator[str]:
    """The URL for inference, once that gives the model's own result."""
    url = f"http://127.0.0.1:{port}/v2/models/m/infer"

    def check() -> None:
        request = urllib.request.Request(url, body(row), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=30) as response:
            probabilities = json.load(response)["outputs"][0]["data"]
        np.testing.assert_allclose(probabilities, model.predict_proba(row)[0], rtol=1e-6)

    with process(command, folder, {}, check):
        yield url
        check()


def start(
    stack: contextlib.ExitStack, program: str, model: object, rows: object, **settings: float
) -> str:
    """Both servers get the same MLServer repository."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    port, grpc_port, metrics_port = free_ports(3)
    joblib.dump(model, folder / "model.joblib")
    described = {"name": "m", "implementation": "mlserver_sklearn.SKLearnModel", **settings}
    (folder / "model-settings.json").write_text(json.dumps(described))
    if program:
        server = {"host": "127.0.0.1", "http_port": port, "grpc_port": grpc_port, "debug": False}
        server |= {"metrics_port": metrics_port, "metrics_endpoint": None, "parallel_workers": 0}
        (folder / "settings.json").write_text(json.dumps(server | {"gzip_enabled": False}))
        command = [program, "start", "."]
    else:
        ports = [f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
        command = [sys.executable, "-m", "modelport", "serve", str(folder), *ports]
    return stack.enter_context(serving(command, folder, port, model, rows[:1]))


def served_rate(url: str, script: Path, connections: int) -> float:
    command = [
        "wrk",
        "-t1",
        f"-c{connections}",
        f"-d{SECONDS}s",
        "--timeout=20s",
        "-s",
        script,
        url,
    ]
    output = subprocess.check_output(command, text=True)
    if "Non-2xx" in output:
        raise SystemExit(output)
    return float(re.search(r"Requests/sec:\s*(\S+)", output)[1])


def own_rate(model: object, rows: object) -> float:
    each, began, count = [rows[at : at + 1] for at in range(256)], time.monotonic(), 0
    while time.monotonic() < began + SECONDS / 2:
        count += len(model.predict_proba(each[count % len(each)]))
    return count / (time.monotonic() - began)


def compare(name: str, model: object, rows: object, mlserver: str, folder: Path) -> None:
    (folder / "bodies").write_bytes(b"\n".join(body(rows[n : n + 1]) for n in range(REQUESTS)))
    script = folder / "post.lua"
    script.write_text(LUA % (folder / "bodies"))
    with contextlib.ExitStack() as stack:
        ours = start(stack, "", model, rows)
        peers = [
            start(stack, mlserver, model, rows),
            start(stack, mlserver, model, rows, max_batch_size=64, max_batch_time=0.005),
        ]
        for connections in (1, 64):
            rounds = [
                (
                    served_rate(ours, script, connections),
                    own_rate(model, rows),
                    max(served_rate(peer, script, connections) for peer in peers),
                )
                for _ in range(ROUNDS)
            ]
            rates = [f"{median(side):,.0f}" for side in zip(*rounds, strict=True)]
            ratios = [f"{median(r[0] / r[side] for r in rounds):.1f}" for side in (1, 2)]
            print("|", " | ".join([name, str(connections), *rates, *ratios]), "|", flush=True)


def score(model: object, frame: pd.DataFrame, folder: Path) -> None:
    """The peer is a script that reads the whole file with pandas, predicts, and writes."""
    joblib.dump(model, folder / "m.joblib")
    script = (
        "import joblib, pandas; rows = pandas.read_csv('in.csv'); "
        "rows[['id']].assign(predict=joblib.load('m.joblib').predict(rows)).to_csv('out.csv')"
    )
    commands = {
        "modelport": [
            "-m",
            "modelport",
            "score",
            "m.joblib",
            "in.csv",
            "-o",
            "out.csv",
            "--keep=id",
        ],
        "pandas": ["-c", script],
    }
    for count in (100_000, 1_000_000):
        rows = frame.sample(count, replace=True, random_state=0, ignore_index=True).round(6)
        rows.to_csv(folder / "in.csv", index_label="id")
        for name, arguments in commands.items():
            began, peak = time.monotonic(), 0.0
            running = psutil.Popen(
                [sys.executable, *arguments], cwd=folder, stderr=subprocess.DEVNULL
            )
            while running.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, memory_mb(running))
                time.sleep(0.2)
            if running.returncode:
                raise SystemExit(f"{name} failed")
            print(f"{count:,} rows, {name}: {time.monotonic() - began:.1f} s, {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mlserver", help="its program, with mlserver-sklearn and the libraries")
    parser.add_argument("names", nargs="*", help="of the models, or `score` (default: all)")
    arguments, models = parser.parse_args(), train()
    print("| Model | Connections | modelport | Its own | MLServer | To its own | To MLServer |")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or [*models, "score"]:
            if name == "score":
                score(*models["pipeline"], Path(folder))
            else:
                compare(name, *models[name], arguments.mlserver, Path(folder))


if __name__ == "__main__":
    main()

"""Statistics and Prometheus metrics."""

import pytest

from harness import Server, python_model, write

BODY = """
def one(self, request):
    assert get(request).min() >= 0
    return reply(Y=get(request))
"""


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "m", BODY, 'max_batch_size: 4 metric_tags { key: "team" value: "ads" }')
    write(python_model(folder, 'odd"\\name') / "notes", "")
    with Server(folder) as running:
        statuses = [
            running.send("m", data).status_code
            for data in ([[1]], [[1], [2]], [[3], [4]], [[-1]], [1])
        ]
        assert statuses == [200, 200, 200, 500, 400]
        yield running


def test_statistics(server):
    with server.client() as client:
        (stats,) = client.get_inference_statistics("m", "1")["model_stats"]
        assert len(client.get_inference_statistics()["model_stats"]) == 2
    assert (stats["inference_count"], stats["execution_count"]) == (5, 3)
    parts = stats["inference_stats"]
    assert [parts[name]["count"] for name in ("success", "fail", "queue", "compute_infer")] == [
        3,
        1,
        3,
        3,
    ]
    inner = sum(
        parts[name]["ns"] for name in ("queue", "compute_input", "compute_infer", "compute_output")
    )
    assert 0 < inner < parts["success"]["ns"]
    assert {row["batch_size"]: row["compute_infer"]["count"] for row in stats["batch_stats"]} == {
        1: 1,
        2: 2,
    }


def test_metrics_have_tritons_exact_names_and_labels(server):
    lines = server.metrics_text().splitlines()
    for name, value in (
        ("request_success", 3),
        ("count", 5),
        ("exec_count", 3),
        ("pending_request_count", 0),
    ):
        assert f'nv_inference_{name}{{_team="ads",model="m",version="1"}} {value}' in lines
    assert (
        'nv_inference_request_failure{_team="ads",model="m",reason="BACKEND",version="1"} 1'
        in lines
    )
    assert "# TYPE nv_inference_count counter" in lines
    assert server.metric("nv_inference_request_duration_us", model="m") > 0


@pytest.mark.parametrize("name", ["request", "queue", "batch"])
def test_latency_histograms(server, name):
    family = f"modelport_{name}_duration_seconds"
    assert server.metric(f"{family}_bucket", model="m", le="+Inf") == 3
    assert server.metric(f"{family}_count", model="m") == 3
    assert server.metric(f"{family}_sum", model="m") > 0


def test_an_odd_name_stays_one_label(server):
    server.send("odd%22%5Cname", [1])
    assert server.metric("nv_inference_count", model='odd"\\name') == 1

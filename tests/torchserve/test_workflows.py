"""Workflows, from archives that the real torch-workflow-archiver packed."""

import pytest

from torchserves import GATED, OPEN, TorchServe, fault, mar, war

UPPER = "def handle(data, context): return data and [row['body'].upper() for row in data]"
STEPS = """
tries = []

def first(data, context):
    return data and [row["body"]["text"] for row in data]

def count(data, context):
    return data and [{"length": len(row["body"])} for row in data]

def join(data, context):
    tag = data and context.get_request_header(0, "X-Tag")
    return data and [{"tag": tag, **{k: v.decode() for k, v in row.items()}} for row in data]

def third_time(data, context):
    tries.extend(data or ())
    assert data is None or len(tries) % 3 == 0, "not yet"
    return ["lucky"]
"""


@pytest.fixture(scope="module")
def server(folder):
    mar(folder / "store", "upper", UPPER)
    mar(folder / "store", "gated", GATED)
    with TorchServe(folder, *OPEN) as running:
        yield running


def register(server, name, dag, models="upper: {url: upper.mar}"):
    war(server.store, name, f"models: {{{models}}}\ndag: {{{dag}}}\n", STEPS)
    return server.admin.post("/workflows", params={"url": f"{name}.war"})


def run(server, name, **options):
    return server.web.post(f"/wfpredict/{name}", **options)


def test_a_fork_and_a_join(server, pool):
    dag = "first: [upper, count], upper: [join], count: [join]"
    register(
        server,
        "w",
        dag,
        "batch-size: 4, max-batch-delay: 1, upper: {url: upper.mar, max-workers: 2}",
    ).raise_for_status()

    def ask(text):
        return run(server, "w", json={"text": text}, headers={"X-Tag": text}).json()

    texts = ["a" * n for n in range(1, 20)]
    assert list(pool.map(ask, texts)) == [
        {"tag": text, "upper": text.upper(), "count": f'{{\n  "length": {len(text)}\n}}'}
        for text in texts
    ]
    assert (server.describe("w__upper")["batchSize"], len(server.pids("w__upper"))) == (4, 2)
    assert "w__join" not in server.names()
    (description,) = server.admin.get("/workflows/w").json()
    assert description["workflowDag"] == "{first=[upper, count], upper=[join], count=[join]}"
    assert "already registered" in fault(server.admin.post("/workflows?url=w.war"), 409)

    server.scale("w__upper", 0).raise_for_status()
    assert "has no worker" in fault(run(server, "w", json={"text": "a"}), 503)
    server.scale("w__upper", 1).raise_for_status()
    assert ask("b")["upper"] == "B"

    server.admin.delete("/workflows/w").raise_for_status()
    assert "w__upper" not in server.names()
    assert fault(run(server, "w"), 404) == "WorkflowNotFound: Workflow not found: w"
    server.admin.post("/workflows?url=w.war").raise_for_status()
    assert ask("c")["upper"] == "C"


def test_several_last_nodes_respond_by_name(server):
    register(server, "ends", "first: [upper, count]").raise_for_status()
    assert run(server, "ends", json={"text": "ab"}).json() == {
        "upper": "AB",
        "count": {"length": 2},
    }


def test_a_node_is_retried_as_often_as_the_spec_says(server):
    for name, retries in (("twice", 1), ("thrice", 2)):
        register(
            server, name, "third_time: [count]", f"retry-attempts: {retries}"
        ).raise_for_status()
    assert "third_time:1.0`: Prediction failed" in fault(run(server, "twice", content="x"), 500)
    assert "not yet" in server.log
    assert run(server, "thrice", content="x").json() == {"length": 5}


def test_a_node_has_a_time_limit(server, gate):
    models = "timeout-ms: 200, gated: {url: gated.mar}"
    register(server, "late", "gated: [count]", models).raise_for_status()
    assert "did not respond within 0.2 s" in fault(run(server, "late", content=gate.name), 500)


@pytest.mark.parametrize(
    ("dag", "models", "code", "text"),
    [
        ("first: [join], count: [join]", "", 400, "InvalidDAG: DAG should have only one start"),
        ("first: [count], count: [join], join: [count]", "", 400, "count -> join -> count"),
        ("first: 1", "", 400, "InvalidWorkflow: bad.war/spec.yaml is not valid"),
        ("upper: []", "upper: {batch-size: 2}", 400, "has no `url`"),
        ("upper: [absent]", "upper: {url: upper.mar}", 500, "neither a function `absent`"),
        ("first: [upper]", "upper: {url: no.mar}", 500, "Model not found at: no.mar"),
    ],
)
def test_a_workflow_that_cannot_run_leaves_nothing(server, dag, models, code, text):
    assert text in fault(register(server, "bad", dag, models), code)
    for path in ("/workflows/bad", "/models/bad__first", "/models/bad__upper"):
        fault(server.admin.get(path), 404)

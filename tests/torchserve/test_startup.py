"""The command line, config.properties, snapshots, tokens and ports."""

import json
import re
import ssl
import stat
import subprocess
from datetime import UTC, datetime

import grpc
import httpx
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from harness import free_port, wait_for, write
from modelport.torchserve import properties as java
from torchserves import (
    GATED,
    OPEN,
    VERSION,
    TorchServe,
    command,
    fault,
    mar,
    predictions,
    properties,
    refused,
    snapshot,
)

KEEP = ("--disable-token-auth", "--enable-model-api")
# As TorchServe 0.12 writes one.
THEIRS = r"""#Saving snapshot
#Tue Mar 04 10:20:30 UTC 2025
python=/gone/bin/python
model_snapshot={\n  "name"\: "20250304102030400-snapshot.cfg",\n  "modelCount"\: 2,\n  "created"\: 1741083630400,\n  "models"\: {\n    "m"\: {\n      "1.0"\: {\n        "defaultVersion"\: false,\n        "marName"\: "m1.0.mar",\n        "minWorkers"\: 0,\n        "maxWorkers"\: 0,\n        "batchSize"\: 1,\n        "maxBatchDelay"\: 100,\n        "responseTimeout"\: 120,\n        "startupTimeout"\: 120,\n        "runtimeType"\: "python"\n      },\n      "2.0"\: {\n        "defaultVersion"\: true,\n        "marName"\: "m2.0.mar",\n        "minWorkers"\: 1,\n        "maxWorkers"\: 2,\n        "batchSize"\: 3,\n        "maxBatchDelay"\: 0,\n        "responseTimeout"\: 9,\n        "startupTimeout"\: 120,\n        "runtimeType"\: "python"\n      }\n    }\n  }\n}
tsConfigFile=/gone/config.properties
version=0.12.0
number_of_gpu=0
disable_token_authorization=true
"""  # noqa: E501
# Version 1 of our own adds its number, and a model's `marPath` and `handler`.
OURS = THEIRS.replace(
    r'"m2.0.mar",', r'"gone.mar", "marPath"\: "store/m2.0.mar", "handler"\: "handler.py",'
)
OURS += "modelport_snapshot_version=1\n"


@pytest.fixture
def home(tmp_path):
    for version in ("1.0", "2.0"):
        mar(tmp_path / "store", "m", VERSION, version=version, saved_as=f"m{version}.mar")
    return tmp_path


def read(tmp_path, data):
    return {k: v.text for k, v in java.read(write(tmp_path / "p", data)).items()}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a=1\nb : 2\n  c\t3\nd\ne==5\n", {"a": "1", "b": "2", "c": "3", "d": "", "e": "=5"}),
        ("# a=1\\\nb=2\n  ! c=3\n\nb=4 # no comment", {"b": "4 # no comment"}),
        ("a=1,\\\r\n    #2\\\\\r\nb=3\\", {"a": "1,#2\\", "b": "3"}),
        ("a=1\\\n\nb=2\rc=3", {"a": "1", "b": "2", "c": "3"}),
        (r"a\ b\:c=http\://x\t\u00e9\ud83d\ude00\q", {"a b:c": "http://x\té😀q"}),
        ("a=é", {"a": "é"}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_javas_rules(tmp_path, text, values, encoding):
    assert read(tmp_path, text.encode(encoding)) == values


@given(st.dictionaries(st.text(min_size=1), st.text()))
def test_what_is_written_reads_back(tmp_path_factory, values):
    assert read(tmp_path_factory.getbasetemp(), java.write(values).encode("ascii")) == values


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("job_queue_size=many", "`job_queue_size`, `many`, is not valid"),
        ("inference_address=8080", "expected http://HOST:PORT"),
        ('model_snapshot={"models": \\\n {"m" 1}}', "`model_snapshot` is not valid JSON"),
        ('model_snapshot={"models": {"m": {"1": {"minWorkers": -1}}}}', "minWorkers"),
        ("models=[]", "Expected `object`"),
        ("allowed_urls=(", "no regular expression"),
        ("service_envelope=v3", "expected one of `json`"),
        ("metrics_mode=loud", "`loud`"),
        ("token_expiration_min=nan", "`nan`"),
        ("workflow_store=$$NOT_SET$$", "`NOT_SET` is not set"),
        ("workflow_store=c:\\users", "four hexadecimal digits"),
        ("modelport_snapshot_version=2", "needs a later modelport"),
    ],
)
def test_a_wrong_value_is_reported_with_its_line(tmp_path, line, text):
    output = refused(tmp_path, f"# first\n\n{line}\n")
    assert "config.properties:3: " in output
    assert text in output


def test_other_reasons_not_to_start(tmp_path):
    assert "absent is not a folder" in refused(tmp_path, "", "--model-store=absent")
    assert "absent cannot be read" in refused(tmp_path, "", "--ts-config=absent")
    assert "absent cannot be read" in refused(tmp_path, "metrics_config=absent")
    assert "`certificate_file`" in refused(tmp_path, "inference_address=https://127.0.0.1:0")
    assert "after --models" in refused(tmp_path, "", "m.mar")


def test_which_settings_win(home):
    values = {"job_queue_size": 1, "default_response_timeout": "$$SECONDS$$ ", "vmargs": "-Xmx1g"}
    values |= {"load_models": "absent.mar", "max_request_size": "", "enable_envvars_config": "true"}
    named = write(home / "named", properties(**values, default_workers_per_model=3))
    env = {"TS_CONFIG_FILE": str(named), "TS_JOB_QUEUE_SIZE": "7", "SECONDS": "8"}
    env["TS_ALLOWED_URLS"] = ".*"
    flags = ("--ts-config=absent", "--log-config=log4j2.xml", "--models", "a=m1.0.mar", "m2.0.mar")
    with TorchServe(home, *OPEN, *flags, env=env) as server:
        assert (server.text("a"), server.text("m")) == ("1.0", "2.0")
        description = server.describe("a")
        assert (
            description["jobQueueStatus"]["remainingCapacity"],
            description["responseTimeout"],
        ) == (7, 8)
        assert (len(description["workers"]), description["loadedAtStartup"]) == (3, True)
        assert "does not match" in fault(server.register("http://127.0.0.1:1/m.mar"), 404)
        assert "max_request_size" in server.ask("a", b"x" * 6_553_501).text
        assert "no effect here, with no Java: --log-config, vmargs" in server.log


def test_broken_archives_leave_the_others_serving(tmp_path, pool, gate):
    store = tmp_path / "store"
    mar(store, "good", archive_format="tgz")
    mar(store, "slow", GATED, f"gate: {gate.name}")
    mar(store, "unfit", "import not_installed")
    write(store / "corrupt.mar", b"PK")
    write(store / "notes.txt", "")
    with TorchServe(tmp_path, *OPEN, "--models", "ALL", default_workers_per_model=1) as server:
        waiting = pool.submit(server.text, "slow")
        assert server.text("good", "hello") == "hello"
        assert "ModuleNotFoundError" in fault(server.ask("unfit", "x"), 503)
        assert "not_installed" in server.log
        assert "Model `corrupt.mar` failed to load: corrupt.mar cannot be unpacked" in server.log
        assert server.names() == ["good", "slow", "unfit"]
        gate.open()
        assert waiting.result().isdigit()
        assert "corrupt.mar" in (tmp_path / "logs/ts_log.log").read_text()


def test_start_and_stop_in_the_background(home):
    port = free_port()
    write(home / "config.properties", properties(inference_address=f"http://127.0.0.1:{port}"))

    def run(*flags):
        with open(home / "output", "w") as output:
            done = subprocess.run(
                [*command(home), *flags], stdout=output, stderr=output, timeout=90, check=False
            )
        return done.returncode, (home / "output").read_text()

    start = ("--start", "--ncs", "--model-store=store", "--models", "m1.0.mar")
    try:
        assert run(*start)[0] == 0
        key = json.loads((home / "key_file.json").read_text())["inference"]["key"]
        headers = {"Authorization": f"Bearer {key}"}
        response = httpx.post(f"http://127.0.0.1:{port}/invocations", headers=headers, timeout=60)
        assert response.text == "1.0"
        for flags, text in (((), "already running"), (("--foreground",), "already in use")):
            status, output = run(*start, *flags)
            assert (status, text in output) == (1, True)
        assert key in (home / "key_file.json").read_text()
    finally:
        status, output = run("--stop")
    assert (status, "has stopped" in output) == (0, True)
    assert not (home / "key_file.json").exists()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/ping")
    assert run("--stop") == (0, "The server is not currently running.\n")


def test_a_restart_after_a_kill_has_what_was_registered(home, tmp_path_factory):
    elsewhere = mar(tmp_path_factory.mktemp("other"), "e", VERSION + "def other(d, c): return [2]")
    name = "$$é x$$"
    with TorchServe(home, *KEEP) as server:
        server.register("m1.0.mar").raise_for_status()
        server.register("m2.0.mar", batch_size=3, initial_workers=1).raise_for_status()
        server.admin.put("/models/m/2.0/set-default").raise_for_status()
        url = f"file://{elsewhere}"
        server.register(url, model_name=name, handler="handler:other").raise_for_status()
        server.scale(name, 2).raise_for_status()
        server.process.kill()
    (home / "config.properties").unlink()
    write(home / "logs/config/notes.txt", "no snapshot")
    write(home / "logs/config/99990101000000000-snapshot.cfg", "")
    with TorchServe(home, "--models", "absent.mar", text=False) as server:
        assert (server.text("m"), server.text(name), len(server.pids(name))) == ("2.0", "2", 2)
        assert server.describe("m/1.0")["minWorkers"] == 0
        assert server.describe("m")["batchSize"] == 3
        assert "--models has no effect" in server.log
    assert sorted(path.name for path in (home / "logs").iterdir() if path.name[0] == ".") == []
    with TorchServe(home, *OPEN) as server:
        assert server.names() == []


@pytest.mark.parametrize("text", [THEIRS, OURS], ids=["torchserve", "version 1"])
def test_stored_snapshots_open(home, text):
    write(home / "logs/config/20250304102030400-snapshot.cfg", properties() + text)
    with TorchServe(home, text=False) as server:
        assert server.text("m") == "2.0"
        keys = ("minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout")
        assert [server.describe("m")[key] for key in keys] == [1, 2, 3, 0, 9]
        assert server.pids("m/1.0") == []
        assert "no effect" not in server.log


def test_a_model_whose_archive_is_away_stays_in_the_snapshots(home):
    with TorchServe(home, *KEEP, model_snapshot=snapshot("away", "gone")) as server:
        assert "Model `away` failed to load: Model not found at: away.mar" in server.log
        server.admin.delete("/models/gone").raise_for_status()
    mar(home / "store", "away")
    with TorchServe(home, text=False) as server:
        assert server.text("away", "back") == "back"
        assert "`gone`" not in server.log


def test_tokens(tmp_path):
    mar(tmp_path / "store", "m", "def handle(d, c): return d and [c.get_all_request_header(0)]")
    path = tmp_path / "key_file.json"

    def bearer(key_type):
        return {"authorization": f"Bearer {json.loads(path.read_text())[key_type]['key']}"}

    env = {"MODELPORT_API_KEYS": "lasting"}
    with TorchServe(tmp_path, "--ncs", "--models", "m.mar", env=env) as server:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        expiry = datetime.fromisoformat(
            json.loads(path.read_text())["inference"]["expiration time"]
        )
        assert 3000 < (expiry - datetime.now(UTC)).total_seconds() <= 3600
        old, managing = bearer("inference"), bearer("management")
        assert "authorization" not in server.text("m", headers=old).lower()
        assert server.text("m", headers={"Authorization": "Bearer lasting"})
        for wrong in ({}, managing, bearer("API"), {"authorization": "Bearer"}):
            assert fault(server.ask("m", headers=wrong), 400).startswith("InvalidKey")
        fault(server.admin.get("/models", headers=old), 400)
        assert "--enable-model-api" in fault(
            server.admin.delete("/models/m", headers=managing), 405
        )
        assert server.web.get("/ping").status_code == 200
        assert server.predictions("m", metadata=list(old.items()))
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            server.manage("ListModels", metadata=list(old.items()))

        fault(server.admin.get("/token?type=inference", headers=managing), 400)
        assert "must be" in fault(server.admin.get("/token?type=x", headers=bearer("API")), 400)
        server.admin.get("/token?type=inference", headers=bearer("API")).raise_for_status()
        fault(server.ask("m", headers=old), 400)
        assert server.text("m", headers=bearer("inference"))
        assert bearer("management") == managing
    with TorchServe(tmp_path, "--ncs", token_expiration_min=0.001) as server:
        wait_for(lambda: server.admin.get("/models", headers=bearer("management")).is_error)


def test_tls_a_unix_socket_and_cors(home, tmp_path_factory):
    authority, socket = trustme.CA(), tmp_path_factory.mktemp("s") / "inference"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        home / "both.pem"
    )
    context = ssl.create_default_context()
    authority.configure_trust(context)
    values = dict.fromkeys(("certificate_file", "private_key_file"), "both.pem")
    values |= {"management_address": "https://127.0.0.1:0", "enable_grpc_ssl": "true"}
    values |= {"metrics_address": f"unix:{socket}", "cors_allowed_origin": "*"}
    for _ in range(2):  # the socket's file may be left
        with (
            TorchServe(home, *OPEN, **values) as server,
            httpx.Client(verify=context, base_url=server.address("management")) as admin,
            httpx.Client(transport=httpx.HTTPTransport(uds=str(socket))) as local,
        ):
            page = {"Origin": "http://127.0.0.1:1"}
            admin.post("/models?url=m1.0.mar&initial_workers=1", headers=page).raise_for_status()
            assert local.get("http://localhost/metrics").status_code == 200
            preflight = server.web.options("/predictions/m", headers=page)
            assert preflight.headers["Access-Control-Allow-Origin"] == "*"
            assert "/predictions/{name}" in preflight.json()["paths"]
            trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
            with grpc.secure_channel(server.address("gRPC inference"), trust) as channel:
                assert predictions(channel, "m") == [b"1.0"]
            server.process.kill()


def test_it_listens_on_loopback_by_default(home):
    with TorchServe(
        home, *OPEN, inference_address="http://0.0.0.0:0", env={"MODELPORT_HOST": "127.0.0.2"}
    ) as server:
        hosts = re.findall(r"(127\.0\.0\.[0-9]|0\.0\.0\.0):", server.log.partition("Try")[0])
        assert hosts == ["127.0.0.2", "127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.2"]

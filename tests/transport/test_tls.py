"""TLS and mutual TLS, on both transports and under each command."""

import ssl
from types import SimpleNamespace

import grpc
import httpx
import pytest
import trustme

from endpoints import DOUBLER, Endpoint, script
from gateways import Gateway
from harness import Server, failure, one_line, python_model, write
from torchserves import OPEN, TorchServe, mar, predictions


@pytest.fixture(scope="module")
def pem(folder):
    authority = trustme.CA()
    ours, theirs = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
    blobs = {
        "root": authority.cert_pem,
        "cert": ours.cert_chain_pems[0],
        "key": ours.private_key_pem,
        "both": ours.private_key_and_cert_chain_pem,
        "client_cert": theirs.cert_chain_pems[0],
        "client_key": theirs.private_key_pem,
        "client": theirs.private_key_and_cert_chain_pem,
        "untrusted": trustme.CA().issue_cert("client.example").private_key_and_cert_chain_pem,
    }
    return SimpleNamespace(**{k: write(folder / k, v.bytes()) for k, v in blobs.items()})


@pytest.fixture(scope="module")
def model(folder):
    return python_model(folder, "m")


def https(server, pem, certificate=None):
    context = ssl.create_default_context(cafile=pem.root)
    if certificate:
        context.load_cert_chain(certificate)
    return httpx.Client(base_url=server.url, verify=context, timeout=60, trust_env=False)


def channel_options(pem, known):
    credentials = (
        {"private_key": pem.client_key, "certificate_chain": pem.client_cert} if known else {}
    )
    return {"ssl": True, "root_certificates": pem.root, **credentials}


@pytest.mark.parametrize("mutual", [False, True])
def test_both_transports(model, pem, mutual):
    flags = [f"--tls-cert={pem.cert}", f"--tls-key={pem.key}"]
    with Server(model, *flags, *[f"--tls-client-ca={pem.root}"] * mutual) as server:
        values = list(range(300_000))
        with https(server, pem, pem.client) as web:
            assert web.post("/v2/models/m/generate", json={"X": values}).json()["Y"] == values
            too_large = web.get("/v2", headers={"a": "b" * 70_000})
            assert too_large.status_code == 431
        with server.grpc(**channel_options(pem, known=True)) as client:
            assert client.get_model_metadata("m").name == "m"
        with pytest.raises(httpx.TransportError):
            server.web.get(server.url.replace("https", "http") + "/v2")
        with server.grpc(**(channel_options(pem, known=False) if mutual else {})) as client:
            assert failure(client.is_server_live).startswith("UNAVAILABLE")
        for certificate in (None, pem.untrusted) if mutual else ():
            with https(server, pem, certificate) as web, pytest.raises(httpx.TransportError):
                web.get("/v2")
        assert server.metric("nv_inference_request_success") == 1


@pytest.mark.parametrize("mutual", [False, True])
def test_tritons_flags_for_grpc(model, pem, mutual):
    flags = [f"--grpc-server-cert={pem.cert}", f"--grpc-server-key={pem.key}"]
    flags += [f"--grpc-use-ssl{'-mutual' * mutual}=1", f"--grpc-root-cert={pem.root}"]
    with Server(model, *flags) as server:
        with server.grpc(**channel_options(pem, known=True)) as client:
            assert client.get_model_metadata("m").name == "m"
        with server.grpc(**(channel_options(pem, known=False) if mutual else {})) as client:
            assert failure(client.is_server_live).startswith("UNAVAILABLE")
        assert server.ready("m")


def test_a_handshake_that_stalls_is_ended(model, pem):
    flags = (f"--tls-cert={pem.both}", "--stall-timeout=0.5")
    with Server(model, *flags) as server, server.connect() as link:
        assert link.recv(1) == b""


def test_torchserve(tmp_path, pem):
    mar(tmp_path / "store", "m")
    with TorchServe(tmp_path, *OPEN, "--models=m.mar", f"--tls-cert={pem.both}") as server:
        with https(server, pem) as web:
            assert web.post("/predictions/m", content="x").text == "x"
            assert web.get(server.address("management") + "/models").status_code == 200
        trust = grpc.ssl_channel_credentials(pem.root.read_bytes())
        with grpc.secure_channel(server.address("gRPC inference"), trust) as channel:
            assert predictions(channel, "m", data=b"y") == [b"y"]


def test_sagemaker(tmp_path, pem):
    script(tmp_path / "model", DOUBLER)
    with Endpoint(tmp_path, f"--tls-cert={pem.both}") as server, https(server, pem) as web:
        assert web.post("/invocations", json=[2]).json() == [4]


def test_the_gateway(tmp_path, pem, upstream):
    with (
        Gateway(
            tmp_path, upstream, upstream.route("a"), flags=[f"--tls-cert={pem.both}"]
        ) as server,
        https(server, pem) as server.web,
    ):
        assert server.who("a") == "a"


def test_certificates_that_are_unusable(model, pem):
    for flags, expected in (
        ([f"--tls-key={pem.key}"], "--tls-cert"),
        ([f"--tls-client-ca={pem.root}"], "--tls-cert"),
        (["--tls-cert=absent.pem"], "--tls-cert"),
        ([f"--tls-cert={pem.cert}"], "--tls-key"),
        ([f"--tls-cert={pem.cert}", f"--tls-key={pem.client_key}"], "--tls-key"),
        ([f"--tls-cert={pem.both}", f"--tls-client-ca={pem.key}"], "--tls-client-ca"),
    ):
        assert expected in one_line(model, *flags)

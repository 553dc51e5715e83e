"""Measure `modelport gateway` beside LiteLLM and nginx. See docs/performance.md."""

import argparse
import asyncio
import contextlib
import json
import secrets
import shutil
import socket
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rounds import in_turns, report
from servers import free_ports, memory_mb, process
from wires import Http, Result

from modelport.codecs import aws_event_stream
from modelport.server.run import allow_files

KEY = f"sk-{secrets.token_hex(16)}"
REPLY = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11},
}
VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MODE": "PRODUCTION",
}
MODELPORT = [sys.executable, "-m", "modelport", "gateway"]
STREAMS, TOKENS, TOKEN_SECONDS = 1000, 100, 0.2


@dataclass(frozen=True)
class Chat:
    connections: int = 1
    model: str = "m"
    stream: bool = False
    path = "/v1/chat/completions"

    def request(self, number: int = 0) -> tuple[bytes, dict[str, str]]:
        messages = [
            {"role": "user", "content": f"Greet guest {number}" + ", please" * (number % 20)}
        ]
        body = json.dumps({"model": self.model, "messages": messages, "stream": self.stream})
        return body.encode(), {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}


class Door:
    """A server that serves a chat, on a port and in a folder of its own."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (self.port,) = free_ports(1)

    def nginx(self, location: str, more: str = "") -> "Door":
        purposes = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        (self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; user root; pid pid; events {} http { access_log off; "
            + "".join(f"{purpose}_temp_path {self.folder}; " for purpose in purposes)
            + f"keepalive_requests 100000000; default_type application/json; {more} "
            f"server {{ listen 127.0.0.1:{self.port}; location / {{ {location} }} }} }}"
        )
        return self._start(
            ["nginx", "-e", "stderr", "-p", str(self.folder), "-c", "nginx.conf"], {}
        )

    def gateway(self, command: list[str], upstream: int) -> "Door":
        url = f"http://127.0.0.1:{upstream}"
        routes = {
            "m": {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "none"},
            "signed": {"model": "sagemaker_chat/m", "aws_region_name": "us-west-2"},
        }
        config = {
            "model_list": [{"model_name": k, "litellm_params": v} for k, v in routes.items()],
            "general_settings": {"master_key": KEY},
        }
        (self.folder / "config.yaml").write_text(json.dumps(config))
        flags = ["--config", "config.yaml", "--host", "127.0.0.1", "--port", str(self.port)]
        own = {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": url, "ENV_LOG_DIR": "logs"}
        return self._start([*command, *flags], VARIABLES | own)

    def load(self, chat: Chat, seconds: int) -> Result:
        wire = Http(chat, self.port, self.folder)
        result = wire.load(seconds)
        if json.loads(wire.post()[1])["choices"][0]["message"]["content"] != "Hello.":
            raise SystemExit("the response is wrong")
        return result

    def _start(self, command: list[str], variables: dict[str, str]) -> "Door":
        check = Http(Chat(model="absent"), self.port, self.folder).post
        self.process = self._stack.enter_context(process(command, self.folder, variables, check))[0]
        return self


def rates(litellm: str, seconds: int, rounds: int) -> None:
    def compare(name: str, chat: Chat, peer: Door, label: str) -> None:
        theirs = partial(peer.load, Chat(chat.connections))
        theirs(seconds)
        pairs = in_turns(partial(ours.load, chat, seconds), partial(theirs, seconds), rounds)
        if chat.connections == 1:
            report(name, "median ms", [(a.p50_ms, b.p50_ms) for a, b in pairs], label)
        else:
            report(name, "requests/s", [(a.rate, b.rate) for a, b in pairs], label)

    with contextlib.ExitStack() as stack:
        direct = Door(stack).nginx(f"return 200 '{json.dumps(REPLY)}';")
        ours = Door(stack).gateway(MODELPORT, direct.port)
        proxy = Door(stack).nginx(
            'proxy_pass http://up; proxy_http_version 1.1; proxy_set_header Connection "";',
            f"upstream up {{ server 127.0.0.1:{direct.port}; keepalive 128; }}",
        )
        flags = ["--telemetry", "False", "--num_workers", "2", "--run_granian"]
        peer = Door(stack).gateway([litellm, *flags], direct.port)
        compare("w6", Chat(64), peer, "LiteLLM")
        compare("w6", Chat(64), proxy, "nginx")
        compare("w6-signed", Chat(64, "signed"), peer, "LiteLLM")
        compare("w6-c1", Chat(), direct, "direct")
        compare("signed-c1", Chat(1, "signed"), direct, "direct")


async def streams() -> None:
    """All are open at once, from SageMaker, and each must arrive whole."""

    def part(reason: str | None) -> bytes:
        choice = {"index": 0, "delta": {"content": "word "}, "finish_reason": reason}
        return aws_event_stream.parts(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode())

    async def speak(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"true}")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        await everyone.wait()
        for number in range(1, TOKENS + 1):
            writer.write(part("stop" if number == TOKENS else None))
            await asyncio.sleep(TOKEN_SECONDS)
        writer.close()

    async def listen(port: int) -> bool:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = Chat(1, "signed", True).request()[0]
        head = f"POST {Chat.path} HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        response = await reader.read()
        writer.close()
        return response.count(b"word ") == TOKENS and response.endswith(b"[DONE]\n\n")

    everyone = asyncio.Barrier(STREAMS)
    upstream = await asyncio.start_server(speak, "127.0.0.1", 0, backlog=STREAMS)
    with contextlib.ExitStack() as stack:
        ours = Door(stack).gateway(MODELPORT, upstream.sockets[0].getsockname()[1])
        sizes = [memory_mb(ours.process)]
        whole = asyncio.gather(*(listen(ours.port) for _ in range(STREAMS)))
        while not (await asyncio.wait([whole], timeout=1))[0]:
            sizes.append(ours.process.memory_info().rss / 2**20)
    print(f"streams    {sum(whole.result())} of {STREAMS} whole; {max(sizes):.0f} MB at the most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("litellm", help="its command, from an environment of its own")
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not (shutil.which("wrk") and shutil.which("nginx")):
        parser.error("wrk or nginx is not installed; see docs/performance.md")
    if any(name != "lo" for _, name in socket.if_nameindex()):  # LiteLLM would call out
        parser.error("use `make bench-gateway`, which allows no network but loopback")
    allow_files(4 * STREAMS)
    rates(args.litellm, args.seconds, args.rounds)
    asyncio.run(streams())


if __name__ == "__main__":
    main()

"""The `context` that a script's functions may take. Its requests come one at a time."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any, Callable

import modelport
from modelport.core.contract import Launch


class Headers(dict[str, str]):
    """The names are as they were sent, and are found in any letter case."""

    def __missing__(self, key: str) -> str:
        for name, value in self.items():
            if name.lower() == key.lower():
                return value
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def replace(self, key: str, value: object) -> None:
        for name in [name for name in self if name.lower() == key.lower()]:
            del self[name]
        self[key] = str(value)


class RequestProcessor:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self.request = Headers(headers)
        self.response = Headers()
        self.status: tuple[int, str | None] = (200, None)
        self.id = ""

    def get_request_property(self, key: str) -> Any:
        return self.request.get(key)

    def get_request_properties(self) -> Headers:
        return self.request

    def add_response_property(self, key: str, value: object) -> None:
        self.response.replace(key, value)

    def get_response_headers(self) -> Headers:
        return self.response

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self.status = code, reason_phrase


class _Metrics:
    """The containers write a script's metrics to their logs. Here they are dropped."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("add_"):
            raise AttributeError(name)
        return lambda *_, **__: None


class Context:
    """One for the worker's life, since a script may keep the one that `model_fn` got."""

    def __init__(self, launch: Launch) -> None:
        self.model_name = launch.name
        self.manifest = {"model": {"modelName": launch.name}}
        self.system_properties = {
            "model_dir": launch.path,
            "gpu_id": launch.gpu if launch.kind == "GPU" else None,
            "batch_size": 1,
            "server_name": "modelport",
            "server_version": modelport.__version__,
        }
        self.metrics = _Metrics()
        self.request_processor = [RequestProcessor({})]

    @property
    def request_ids(self) -> dict[int, str]:
        return {0: self.get_request_id()}

    def get_request_id(self, idx: int = 0) -> str:
        request = self.request_processor[idx]
        request.id = request.id or str(uuid.uuid4())
        return request.id

    def get_request_header(self, idx: int, key: str) -> Any:
        return self.request_processor[idx].request.get(key)

    def get_all_request_header(self, idx: int) -> Headers:
        return self.request_processor[idx].request

    def set_response_header(self, idx: int, key: str, value: object) -> None:
        self.request_processor[idx].response.replace(key, value)

    def get_response_headers(self, idx: int) -> Headers:
        return self.request_processor[idx].response

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "Content-Type", value)

    def get_response_content_type(self, idx: int) -> Any:
        return self.request_processor[idx].response.get("Content-Type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        self.set_response_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        return self.request_processor[idx].status

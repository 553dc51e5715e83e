"""The `context` that a handler is given. One lasts for the life of its worker."""

from __future__ import annotations

from typing import Any


class RequestProcessor:
    """One request's headers, and the status and headers of its response."""

    __slots__ = ("phrase", "request", "response", "status")

    def __init__(self, request_header: dict[str, Any]) -> None:
        self.request = request_header
        self.response: dict[str, Any] = {}
        self.status = 200
        self.phrase: str | None = None

    @property
    def _request_header(self) -> dict[str, Any]:
        """Private in TorchServe, and read by many handlers all the same."""
        return self.request

    def get_request_property(self, key: str) -> Any:
        return self.request.get(key)

    def get_request_properties(self) -> dict[str, Any]:
        return self.request

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        self.status, self.phrase = code, reason_phrase

    def get_response_status_code(self) -> int:
        return self.status

    def get_response_status_phrase(self) -> str | None:
        return self.phrase

    def add_response_property(self, key: str, value: object) -> None:
        """Set a response header, replacing one of that name in any letter case."""
        for name in [name for name in self.response if name.lower() == key.lower()]:
            del self.response[name]
        self.response[key] = str(value)

    def get_response_header(self, key: str) -> Any:
        return next((v for name, v in self.response.items() if name.lower() == key.lower()), None)

    def get_response_headers(self) -> dict[str, Any]:
        return self.response


class Context:
    """A handler's view of its model and batch. `idx` is a row's index in the handler's list."""

    header_key_sequence_id = "ts_request_sequence_id"
    header_key_sequence_start = "ts_request_sequence_start"
    header_key_sequence_end = "ts_request_sequence_end"

    def __init__(
        self,
        model_name: str,
        model_dir: str,
        manifest: dict[str, Any] | None,
        batch_size: int,
        gpu: int | None,
        mms_version: str,
        limit_max_image_pixels: bool = True,
        metrics: Any = None,
        model_yaml_config: Any = None,
    ) -> None:
        self.model_name = model_name
        self.manifest = manifest
        self.system_properties = self._system_properties = {
            "model_dir": model_dir,
            "gpu_id": gpu,
            "batch_size": batch_size,
            "server_name": "MMS",  # as TorchServe still calls itself here
            "server_version": mms_version,
            "limit_max_image_pixels": limit_max_image_pixels,
        }
        self.metrics = metrics
        self.model_yaml_config = model_yaml_config
        # Both are None until the first request.
        self.request_ids: Any = None
        self.request_processor: Any = None
        self.stopping_criteria: Any = None
        self.cl_socket: Any = None

    @property
    def _request_processor(self) -> Any:
        return self.request_processor

    def get_request_id(self, idx: int = 0) -> Any:
        return (self.request_ids or {}).get(idx)

    def get_sequence_id(self, idx: int) -> Any:
        return self.get_request_header(idx, self.header_key_sequence_id)

    def get_request_header(self, idx: int, key: str) -> Any:
        return self.request_processor[idx].request.get(key)

    def get_all_request_header(self, idx: int) -> Any:
        return self.request_processor[idx].request

    def set_response_header(self, idx: int, key: str, value: object) -> None:
        self.request_processor[idx].add_response_property(key, value)

    def get_response_headers(self, idx: int) -> Any:
        return self.request_processor[idx].response

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "content-type", value)

    def get_response_content_type(self, idx: int) -> Any:
        return self.request_processor[idx].get_response_header("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        if self.request_processor:
            self.request_processor[idx].report_status(code, phrase)

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        for request in self.request_processor or ():
            request.report_status(code, phrase)

    def get_response_status(self, idx: int) -> tuple[int, str | None]:
        request = self.request_processor[idx]
        return request.status, request.phrase

"""Responses that a handler sends before it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Message(NamedTuple):
    """What `context.cl_socket.sendall` takes."""

    results: Sequence[Any] | None
    request_ids: dict[int, str]  # by each result's place
    text: str
    status: int
    more: bool  # whether the requests stay open


def create_predict_response(
    ret: Sequence[Any] | None,
    req_id_map: Mapping[int, str],
    message: str,
    code: int,
    context: Any = None,
    ts_stream_next: bool = False,
) -> Message:
    return Message(ret, dict(req_id_map), message, code, ts_stream_next)


def send_intermediate_predict_response(
    ret: Sequence[Any], req_id_map: Mapping[int, str], message: str, code: int, context: Any
) -> None:
    context.cl_socket.sendall(Message(ret, dict(req_id_map), message, code, True))

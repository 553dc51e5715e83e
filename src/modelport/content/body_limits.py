"""Check a body against the limits on its structure, before it is parsed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from modelport.content import multipart
from modelport.core.errors import Code, ServingError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_CHUNK = 1 << 20


class BodyLimits(NamedTuple):
    """The limits on a request body's structure."""

    json_depth: int
    form_parts: int
    tensor_elements: int
    queue_bytes: int = 1 << 30  # of one model's bodies that wait to be parsed


def check_depth(body: bytes, limit: int) -> None:
    """Raise if JSON is nested too deeply. UTF-16 is left to the parser, which stops near 1000."""
    if len(body) <= limit or _has_few(body, limit) or b"\0" in body[:4]:
        return
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(body.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, quoted = 0, False
    for at in range(0, len(marks), _CHUNK):
        chunk = marks[at : at + _CHUNK]
        inside = np.logical_xor.accumulate(chunk == ord('"')) ^ quoted
        depths = np.cumsum(np.where(inside, 0, _STEPS[chunk]), dtype=np.int32)
        if depth + int(depths.max()) > limit:
            raise ServingError(
                f"the body's JSON is nested too deeply; the limit is {limit} (--max-json-depth)"
            )
        depth, quoted = depth + int(depths[-1]), bool(inside[-1])


def check_parts(body: bytes, content_type: str, limit: int) -> None:
    boundary = multipart.boundary_of(content_type)
    if boundary and body.count(b"\n--" + boundary) - (not body.startswith(b"--")) > limit:
        raise ServingError(f"the form has over {limit} parts (--max-form-parts)", Code.TOO_LARGE)


def _has_few(body: bytes, limit: int) -> bool:
    """Whether it has few brackets. In a large body, `find` is twenty times as quick as `count`."""
    if len(body) < 1024:
        return body.count(b"[") + body.count(b"{") <= limit
    for mark in b"[{":  # benchmarks `w3-json` and `w4`
        at = -1
        while limit >= 0 and (at := body.find(mark, at + 1)) >= 0:
            limit -= 1
    return limit >= 0

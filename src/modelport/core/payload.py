"""The calling convention of handlers: a body with headers, in and out.

The body is a BYTES tensor of one element, and the headers are the parameters. So a payload model
is queued like any other, and answers callers that send tensors too.
"""

from __future__ import annotations

from typing import Any

from modelport.core.spec import Signature, TensorSpec
from modelport.core.tensor import Buffer, Tensor, pack_strings

BODY = "body"
# No header has a colon in its name, and callers cannot send a parameter with one in front.
STATUS = ":status"  # of a response; 200 if it is missing
STREAM = ":stream"  # of a request whose caller takes the answer in pieces


def signature(traits: dict[str, Any]) -> Signature:
    tensors = (TensorSpec(BODY, "BYTES", (1,)),)
    return Signature(tensors, tensors, rows_independent=False, payload=True, traits=traits)


def wrap(body: bytes) -> list[Tensor]:
    return [Tensor(BODY, "BYTES", (1,), pack_strings([body]))]


def unwrap(tensors: list[Tensor]) -> Buffer:
    return tensors[0].data[4:]

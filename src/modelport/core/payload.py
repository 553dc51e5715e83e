"""The calling convention of handlers: a body with headers, in and out.

The body is a BYTES tensor of one element, and the headers are the parameters. So a payload model
is queued like any other, and serves clients that send tensors too. One with open inputs also takes
further parts, each by its name.
"""

from __future__ import annotations

import struct

from modelport.core.spec import Signature, TensorSpec, Traits
from modelport.core.tensor import Buffer, Tensor

BODY = "body"
BODY_SPEC = TensorSpec(BODY, "BYTES", (1,))
RAW = ":"  # before a tensor's name: it is the part of that name, and no header describes it
# No header has a colon in its name, and clients cannot send a parameter with one in front.
STATUS = ":status"  # of a response; 200 if it is missing
STREAM = ":stream"  # of a request whose client reads a streamed response
INSTANCES = ":instances"  # of a request whose body is KServe v1's, for a model with no envelope
OPENAI = ":openai"  # of a request to one of its routes: the field that only that route has
CLIENT = ":client"  # of such a request: a value that differs for each API key
LAST = ":last"  # of a response that ends its sequence

_LENGTH = struct.Struct("<I")


def signature(traits: Traits, parts: bool = False, batching_reason: str = "") -> Signature:
    inputs = None if parts else (BODY_SPEC,)
    return Signature(
        inputs, (BODY_SPEC,), False, payload=True, traits=traits, batching_reason=batching_reason
    )


def status(chosen: object) -> int:
    """The HTTP status that a handler chose, or 500 if no response can have it."""
    return int(chosen) if isinstance(chosen, int) and 200 <= chosen <= 599 else 500


def wrap(body: Buffer, name: str = BODY) -> list[Tensor]:
    return [Tensor(name, "BYTES", (1,), _LENGTH.pack(len(body)) + body)]


def unwrap(tensors: list[Tensor]) -> Buffer:
    return tensors[0].data[_LENGTH.size :]

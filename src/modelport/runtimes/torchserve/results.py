"""A handler's result as bytes, exactly as TorchServe writes it."""

from __future__ import annotations

import io
import json
import sys
from functools import lru_cache
from typing import Any

from modelport.core.errors import Code, ServingError

_SCALARS = frozenset((str, int, float, bool, type(None)))


def to_bytes(result: Any) -> bytes | bytearray:
    """Text and bytes as they are, a tensor as `torch.save` writes it, and the rest as JSON."""
    if isinstance(result, (bytes, bytearray)):
        return result
    if isinstance(result, str):
        return result.encode(errors="replace")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(result, torch.Tensor):
        saved = io.BytesIO()
        # A row of a batch is a view, and would bring the other callers' rows along.
        torch.save(result.clone(), saved)
        return saved.getvalue()
    try:
        return _indented(result, "\n").encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ServingError(f"Unsupported model output data type: {error}", Code.UNKNOWN) from None


def _indented(value: Any, margin: str) -> str:
    """As `json.dumps(value, indent=2)`, which leaves its C encoder unused (benchmark `echo`)."""
    kind, inner = type(value), margin + "  "
    if kind in _SCALARS:
        return _flat("").encode(value)
    if kind not in (list, dict) or not value:
        return json.dumps(value, indent=2).replace("\n", margin)
    if _SCALARS.issuperset(map(type, value if kind is list else value.values())):
        text = _flat(inner).encode(value)
        return f"{text[0]}{inner}{text[1:-1]}{margin}{text[-1]}"
    if kind is list:
        return f"[{inner}{f',{inner}'.join([_indented(item, inner) for item in value])}{margin}]"
    # A key is written as it is in `{KEY: 0}`.
    pairs = [_flat("").encode({k: 0})[1:-2] + _indented(v, inner) for k, v in value.items()]
    return f"{{{inner}{f',{inner}'.join(pairs)}{margin}}}"


@lru_cache(maxsize=64)
def _flat(margin: str) -> json.JSONEncoder:
    return json.JSONEncoder(separators=(f",{margin}", ": "), check_circular=False)

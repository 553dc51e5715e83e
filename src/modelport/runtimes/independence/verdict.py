"""The result of examining a model's rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from modelport.core.errors import summary
from modelport.core.spec import Signature


class UnprovenError(Exception):
    """The rows were not shown to be independent. The message says why, for `modelport check`."""


class DependentError(UnprovenError):
    """The model computes across its rows."""


class ConstantError(UnprovenError):
    """The model's outputs never varied in a probe."""


def decide(signature: Signature, evidence: str, *checks: Callable[[], object]) -> Signature:
    """Return the signature with a verdict. Each of `checks` raises UnprovenError, or passes."""
    tensors = (*(signature.inputs or ()), *(signature.outputs or ()))
    for tensor in tensors:
        if tensor.dims is not None and tensor.dims[:1] != (-1,):
            reason = f"`{tensor.name}` has no free first dimension"
            return replace(signature, batching_reason=reason)
    try:
        for check in checks:
            check()
    except UnprovenError as error:
        independent = False if isinstance(error, DependentError) else None
        return replace(signature, rows_independent=independent, batching_reason=str(error))
    except Exception as error:  # a model that cannot be examined can still be served
        return replace(signature, batching_reason=f"it could not be examined: {summary(error)}")
    reason = f"{evidence} that rows are independent, and a probe agrees"
    return replace(signature, rows_independent=True, batching_reason=reason)

"""Streaming, and classes that a config names."""

from __future__ import annotations

import importlib
from typing import Any

from modelport.compat.ts.protocol.otf_message_handler import send_intermediate_predict_response

__all__ = ["import_class", "send_intermediate_predict_response"]


def import_class(class_name: str, module_prefix: str | None = None) -> Any:
    module, _, name = ".".join(filter(None, [module_prefix, class_name])).rpartition(".")
    if not (class_name and module):
        raise ImportError(f"`{class_name}` does not name a class; expected MODULE.CLASS")
    try:
        return getattr(importlib.import_module(module), name)
    except AttributeError:
        raise ImportError(f"module `{module}` has no class `{name}`") from None

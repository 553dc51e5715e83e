"""Labels, classes and the exception by which a handler chooses its status."""

from __future__ import annotations

import enum
import functools
import json
import logging
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

logger = logging.getLogger(__name__)

CLEANUP_REGEX = re.compile(r"<.*?>|&([a-z0-9]+|#[0-9]{1,6}|#x[0-9a-f]{1,6});")  # tags and entities
_BACKENDS = """
    eager aot_eager inductor nvfuser aot_nvfuser aot_cudagraphs ofi fx2trt onnxrt ipex
    torchxla_trace_once openvino tensorrt hpu_backend
"""
PT2Backend: Any = enum.Enum(  # type: ignore[misc]
    "PT2Backend", {name.upper(): name for name in _BACKENDS.split()}, type=str
)


class PredictionException(Exception):  # noqa: N818
    """The error by which a handler chooses its response's status and message."""

    def __init__(self, message: Any, error_code: int = 500) -> None:
        super().__init__(message)
        self.message = message
        self.error_code = error_code

    def __str__(self) -> str:
        return f"{self.message} : {self.error_code}"


def list_classes_from_module(module: ModuleType, parent_class: type | None = None) -> list[Any]:
    """Those that it defines itself, in the order of their names."""
    members = (value for _, value in sorted(vars(module).items()) if isinstance(value, type))
    defined = (cls for cls in members if cls.__module__ == module.__name__)
    return list(dict.fromkeys(cls for cls in defined if issubclass(cls, parent_class or object)))


def check_valid_pt2_backend(backend: str) -> bool:
    known = backend in _BACKENDS.split()
    if not known:
        logger.warning("`%s` is no backend that TorchServe compiles with", backend)
    return known


def load_label_mapping(mapping_file_path: str) -> dict[str, str] | None:
    """Return the labels by class number, as text. Of a class's list of names, the last counts."""
    if not os.path.isfile(mapping_file_path):
        return None
    name = os.path.basename(mapping_file_path)
    try:
        mapping = json.loads(Path(mapping_file_path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(mapping, dict):
        raise ValueError(f'{name} is no object; expected {{"0": "label", ...}}')
    if isinstance(mapping.get("object_type_names"), list):
        return {str(number): label for number, label in enumerate(mapping["object_type_names"])}
    labels = {key: v[-1] if v and isinstance(v, list) else v for key, v in mapping.items()}
    for key, label in labels.items():
        if not isinstance(label, str):
            raise ValueError(f"{name} has {label!r} for class {key}; expected text")
    return labels


def map_class_to_label(
    probs: list[Any],
    mapping: dict[str, str] | None = None,
    lbl_classes: Iterable[Iterable[Any]] | None = None,
) -> list[dict[str, Any]]:
    """Return each row's values by label. Without `lbl_classes`, a value's index is its class."""
    if not isinstance(probs, list):
        raise TypeError(f"`probs` is a {type(probs).__name__}; expected a list, as from tolist()")
    rows = [range(len(row)) for row in probs] if lbl_classes is None else lbl_classes

    def label(number: object) -> str:
        return str(number) if mapping is None else mapping[str(number)]

    return [dict(zip(map(label, classes), values)) for classes, values in zip(rows, probs)]


def get_yaml_config(yaml_file_path: str) -> Any:
    import yaml

    return yaml.safe_load(Path(yaml_file_path).read_bytes())


def deprecated(
    version: object, replacement: str = "", klass: type[Warning] = PendingDeprecationWarning
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def warn_first(*arguments: Any, **options: Any) -> Any:
            text = f"{function.__name__} is deprecated since {version}; use {replacement}"
            warnings.warn(text, klass, stacklevel=2)
            return function(*arguments, **options)

        return warn_first

    return mark

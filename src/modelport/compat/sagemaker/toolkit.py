"""The functions of `sagemaker_inference`."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from modelport.compat.sagemaker.errors import UnsupportedFormatError
from modelport.content import array_formats, media_types


def decode(obj: Any, content_type: str, dtype: Any = None) -> Any:
    """Read a body. A CSV of one row or column is flat, since scripts that call this reshape it."""
    name = media_types.parse(content_type or "").name
    if name not in array_formats.READABLE:
        raise UnsupportedFormatError(content_type)
    array = array_formats.read(obj, content_type or "")
    array = array.squeeze() if name == media_types.CSV else array
    return array if dtype is None else array.astype(dtype)


def encode(array_like: Any, content_type: str) -> bytes | str:
    name = media_types.parse(content_type).name
    if name not in array_formats.WRITABLE:
        raise UnsupportedFormatError(content_type)
    return array_formats.write(array_like, name)


def decoder_of(content_type: str) -> Any:
    return lambda obj, dtype=None: decode(obj, content_type, dtype)


class DefaultInferenceHandler:
    """The base of a script's own handler class, with the default for each step."""

    def default_model_fn(self, model_dir: str, context: Any = None) -> Any:
        raise NotImplementedError("the script needs a model_fn")

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        return decode(input_data, content_type)

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        raise NotImplementedError("the script needs a predict_fn")

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> Any:
        media_type = media_types.negotiate(accept, array_formats.WRITABLE, media_types.JSON)
        return encode(prediction, media_type), media_type


def get_logger() -> logging.Logger:
    return logging.getLogger("sagemaker-inference")


def _content_type_in(headers: Mapping[str, str]) -> str | None:
    return next((v for k, v in headers.items() if re.fullmatch(r"(?i)content-?type", k)), None)


def _read_file(path: str, mode: str = "r") -> Any:
    return Path(path).read_bytes() if "b" in mode else Path(path).read_text()


def _write_file(path: str, data: Any, mode: str = "w") -> None:
    with open(path, mode) as file:
        file.write(data)


DECODER = {
    "decode": decode,
    "_json_to_numpy": decoder_of(media_types.JSON),
    "_csv_to_numpy": decoder_of(media_types.CSV),
    "_npy_to_numpy": decoder_of(media_types.NPY),
    "_npz_to_sparse": decoder_of(media_types.NPZ),
}
ENCODER = {
    "encode": encode,
    "SUPPORTED_CONTENT_TYPES": set(array_formats.WRITABLE),
    "_array_to_json": partial(encode, content_type=media_types.JSON),
    "_array_to_csv": partial(encode, content_type=media_types.CSV),
    "_array_to_npy": partial(encode, content_type=media_types.NPY),
}
UTILS = {
    "parse_accept": lambda accept: list(media_types.accepted(accept)),
    "retrieve_content_type_header": _content_type_in,
    "remove_crlf": lambda text: re.sub(r"[\r\n]", " ", text),
    "read_file": _read_file,
    "write_file": _write_file,
}

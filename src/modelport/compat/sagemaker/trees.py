"""The functions of `sagemaker_xgboost_container.encoder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.compat.sagemaker.errors import UnsupportedFormatError
from modelport.core import array_formats, media


def features(obj: Any, content_type: str, names: Sequence[str], width: int | None) -> Any:
    """A matrix, dense or sparse. `names` and `width` are the model's, where they are known."""
    kind = media.parse(content_type)
    if kind.name in media.LIBSVM:
        return array_formats.read_libsvm(media.text(obj, kind.charset), width)
    if kind.name not in array_formats.READABLE:
        raise media.unsupported(kind.name, array_formats.READABLE_OR_LIBSVM)
    matrix = array_formats.read(obj, content_type, names, numbers=True)
    return matrix if kind.name == media.NPZ else np.atleast_2d(matrix)


def decode(obj: Any, content_type: str) -> Any:
    import xgboost

    if media.parse(content_type).name not in array_formats.READABLE_OR_LIBSVM:
        raise UnsupportedFormatError(content_type)
    return xgboost.DMatrix(features(obj, content_type, (), None))


ENCODER = {
    "decode": decode,
    "csv_to_dmatrix": lambda body, dtype=None: decode(body, media.CSV),
    "libsvm_to_dmatrix": lambda body: decode(body, media.LIBSVM[0]),
}

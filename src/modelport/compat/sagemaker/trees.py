"""The functions of `sagemaker_xgboost_container.encoder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.compat.sagemaker.errors import UnsupportedFormatError
from modelport.content import array_formats, media_types


def features(obj: Any, content_type: str, names: Sequence[str], width: int | None) -> Any:
    """A matrix, dense or sparse. `names` and `width` are the model's, where they are known."""
    media = media_types.parse(content_type)
    if media.name in media_types.LIBSVM:
        return array_formats.read_libsvm(media_types.text(obj, media.charset), width)
    if media.name not in array_formats.READABLE:
        raise media_types.unsupported(media.name, array_formats.READABLE_OR_LIBSVM)
    matrix = array_formats.read(obj, content_type, names, numbers=True)
    return matrix if media.name == media_types.NPZ else np.atleast_2d(matrix)


def decode(obj: Any, content_type: str) -> Any:
    import xgboost

    if media_types.parse(content_type).name not in array_formats.READABLE_OR_LIBSVM:
        raise UnsupportedFormatError(content_type)
    return xgboost.DMatrix(features(obj, content_type, (), None))


ENCODER = {
    "decode": decode,
    "csv_to_dmatrix": lambda body, dtype=None: decode(body, media_types.CSV),
    "libsvm_to_dmatrix": lambda body: decode(body, media_types.LIBSVM[0]),
}

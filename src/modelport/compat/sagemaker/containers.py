"""What scripts for the scikit-learn and XGBoost containers take from `sagemaker_containers`."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelport.compat.sagemaker import toolkit
from modelport.content import media_types


class Response:
    """A script's response with a status and headers. In the containers this is Flask's."""

    def __init__(
        self,
        response: Any = None,
        accept: str | None = None,
        status: int = 200,
        headers: Any = None,
        mimetype: str | None = None,
        direct_passthrough: bool = False,
    ) -> None:
        self.response = b"" if response is None else response
        self.status_code = status
        content_type = mimetype or accept or media_types.JSON
        self.headers = {"Content-Type": content_type, **dict(headers or {})}


def decode(obj: Any, content_type: str) -> Any:
    csv = media_types.parse(content_type or "").name == media_types.CSV
    return csv_to_numpy(obj) if csv else toolkit.decode(obj, content_type)


def csv_to_numpy(string_like: Any, dtype: Any = None) -> Any:
    """Read a CSV. Unlike in the toolkit, integers become floats too."""
    array = toolkit.decode(string_like, media_types.CSV)
    return array.astype(dtype or (str if array.dtype == object else np.float64))


ENCODERS = {
    "decode": decode,
    "encode": toolkit.encode,
    "csv_to_numpy": csv_to_numpy,
    "json_to_numpy": toolkit.decoder_of(media_types.JSON),
    "npy_to_numpy": toolkit.decoder_of(media_types.NPY),
    **{k[1:]: v for k, v in toolkit.ENCODER.items() if k.startswith("_array_to_")},
}

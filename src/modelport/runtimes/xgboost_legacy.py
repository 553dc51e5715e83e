"""XGBoost's old binary format, which it no longer reads. SageMaker's older jobs wrote it."""

from __future__ import annotations

import io
import json
import pickle
import struct
import tempfile
from typing import Any

_SNAPSHOT = b"CONFIG-offset:"  # in a pickle from XGBoost 1.2: then a size, and the model
_PARAMETERS = 136  # bytes in front of the objective's name


class _Shell:
    handle: bytes


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Shell if module == "xgboost.core" else super().find_class(module, name)


def unpickled(data: bytes) -> bytes:
    """The model in a pickled Booster, in whichever format that XGBoost had."""
    handle = bytes(_Unpickler(io.BytesIO(data)).load().handle)
    if handle.startswith(b'{"'):
        return json.dumps(json.loads(handle)["Model"]).encode()
    if handle.startswith(b"{"):
        return bytes(pickle.loads(data).save_raw())
    if handle.startswith(_SNAPSHOT):
        (size,) = struct.unpack_from("<q", handle, len(_SNAPSHOT))
        return handle[len(_SNAPSHOT) + 8 :][:size]
    return handle


def load(data: bytes) -> tuple[Any, str, int]:
    """Treelite's model of it, its objective, and its number of classes."""
    import treelite

    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        model = treelite.frontend.load_xgboost_model_legacy_binary(file.name)
    data = data.removeprefix(b"binf")
    (classes,), (size,) = (
        struct.unpack_from("<i", data, 8),
        struct.unpack_from("<Q", data, _PARAMETERS),
    )
    return model, data[_PARAMETERS + 8 :][:size].decode(), classes

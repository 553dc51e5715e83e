"""An image file as the tensor that a model's shape asks for."""

from pathlib import Path

import numpy as np

from modelport.core import extras
from modelport.core.errors import SetupError
from modelport.core.spec import TensorSpec
from modelport.core.tensor import DTYPES, Tensor, float_to_bf16, from_array


def tensor(path: Path, declared: TensorSpec) -> Tensor:
    """RGB or grey, resized to any fixed size. Floats run from 0 to 1, and integers to 255."""
    try:
        from PIL import Image, ImageOps
    except ModuleNotFoundError:
        raise SetupError(f"reading an image needs Pillow: {extras.command('image')}") from None
    dims = (-1, 3, -1, -1) if declared.dims is None else declared.dims
    if len(dims) not in (3, 4) or not {dims[-3], dims[-1]} & {1, 3}:
        raise SetupError(f"`{declared.name}` has the shape {list(dims)}, which is not an image's")
    first = dims[-3] in (1, 3)
    channels, height, width = dims[-3:] if first else (dims[-1], *dims[-3:-1])
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SetupError(f"{path} cannot be read as an image: {error}") from None
    size = width if width > 0 else image.width, height if height > 0 else image.height
    array = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    array = array.transpose(2, 0, 1) if first else array
    array, datatype = array[None] if len(dims) == 4 else array, declared.datatype or "FP32"
    if datatype == "BF16":
        return from_array(declared.name, float_to_bf16(array / 255))
    scaled = array / 255 if datatype.startswith("FP") else array
    return from_array(declared.name, scaled.astype(DTYPES[datatype]))

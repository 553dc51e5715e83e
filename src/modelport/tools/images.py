"""An image file as the tensor that a model takes."""

from pathlib import Path
from typing import Any

import numpy as np

from modelport.codecs import preprocessing
from modelport.codecs.preprocessing import PRESETS, Steps
from modelport.core import extras
from modelport.core.errors import SetupError
from modelport.core.spec import TensorSpec
from modelport.core.tensor import DTYPES, Tensor, float_to_bf16, from_array
from modelport.formats import documents

_FIX = f"pass --preprocess with {', '.join(PRESETS)}, or the path of a preprocessor_config.json"
_MAX_PIXELS = 1 << 27  # of the resized image; a very narrow one grows long


def named(choice: str) -> Steps:
    """The steps that `--preprocess` names."""
    if choice in PRESETS:
        return PRESETS[choice]
    if not Path(choice).is_file():
        raise SetupError(f"there is no preprocessing `{choice}`; {_FIX}")
    return preprocessing.parse(documents.text_of(Path(choice)), choice)


def published(config: dict[str, Any]) -> Steps | None:
    """The steps of the `preprocessor_config.json` in a model's config."""
    text = preprocessing.published(config)
    try:
        return None if text is None else preprocessing.parse(text)
    except SetupError as error:
        raise SetupError(f"{error}; {_FIX}") from None


def tensor(path: Path, declared: TensorSpec, steps: Steps | None) -> Tensor:
    """Read an RGB or grey image. An input of integers gets the plain pixels, with no `steps`."""
    dims, datatype = declared.dims or (-1, 3, -1, -1), declared.datatype or "FP32"
    free = dims[-3:] == (-1, -1, -1)
    if len(dims) not in (3, 4) or not (free or {dims[-3], dims[-1]} & {1, 3}):
        raise SetupError(f"`{declared.name}` has the shape {list(dims)}, which is not an image's")
    if datatype in ("BOOL", "INT8", "BYTES"):
        raise SetupError(f"`{declared.name}` is {datatype}, which cannot hold an image's pixels")
    is_integer = "INT" in datatype
    if steps is None and (free or not is_integer):
        raise SetupError(
            f"the model does not say how an image is prepared for `{declared.name}`, and a guess "
            f"would give a wrong result; put its preprocessor_config.json beside it, or {_FIX}"
        )
    steps = steps or PRESETS["zero-to-255"]
    channels_first = free or dims[-3] in (1, 3)
    channels, height, width = dims[-3:] if channels_first else (dims[-1], *dims[-3:-1])
    image = _resized(_open(path, "L" if channels == 1 else "RGB"), steps, height, width)
    if height not in (-1, image.height) or width not in (-1, image.width):
        raise SetupError(
            f"the preprocessing gives a height and width of {image.height} and {image.width}, "
            f"but `{declared.name}` has the shape {list(dims)}"
        )
    array = np.atleast_3d(np.asarray(image))
    if not is_integer:
        if max(len(steps.mean), len(steps.std)) > array.shape[2]:
            raise SetupError(f"the preprocessing is for colour, but `{declared.name}` is grey")
        array = (array * float(steps.scale) - steps.mean) / steps.std
    array = array.transpose(2, 0, 1) if channels_first else array
    array = array[None] if len(dims) == 4 else array
    typed = float_to_bf16(array) if datatype == "BF16" else array.astype(DTYPES[datatype])
    return from_array(declared.name, typed)


def _open(path: Path, mode: str) -> Any:
    try:
        from PIL import Image, ImageOps
    except ModuleNotFoundError:
        raise SetupError(f"reading an image needs Pillow: {extras.command('image')}") from None
    try:
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")):  # Pillow would clip its values at 255
                raise ValueError("it has over 8 bits a channel; send its values as a .npy file")
            return ImageOps.exif_transpose(file).convert(mode)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SetupError(f"{path} cannot be read as an image: {error}") from None


def _resized(image: Any, steps: Steps, height: int, width: int) -> Any:
    """`height` and `width` are the input's, and -1 where they are free."""
    rows, columns = steps.size or (image.height, image.width)
    if steps.fit:
        rows, columns = height if height > 0 else rows, width if width > 0 else columns
    elif steps.shortest_edge:
        short = min(rows, columns)
        rows, columns = (steps.shortest_edge * edge // short for edge in (rows, columns))
    if rows * columns > _MAX_PIXELS:
        raise SetupError(f"the resized image would have {rows} by {columns} pixels; crop it first")
    image = image.resize((columns, rows), steps.resample)
    if steps.crop is None:
        return image
    top, left = (rows - steps.crop[0]) // 2, (columns - steps.crop[1]) // 2
    return image.crop((left, top, left + steps.crop[1], top + steps.crop[0]))

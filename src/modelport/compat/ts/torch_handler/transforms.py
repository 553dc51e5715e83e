"""The built-in handlers' preprocessing.

It gives torchvision's numbers with Pillow alone, so that torchvision need not be installed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from modelport.compat.ts.input_error import InputError


class Compose:
    """Transforms that are applied in turn."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image


def to_rgb(image: Any) -> Any:
    """Convert a grey or transparent image, on which TorchServe fails."""
    return image if image.mode == "RGB" else image.convert("RGB")


def resize(image: Any) -> Any:
    """Scale an image to a shorter side of 256."""
    short = min(image.size)
    size = [int(256 * side / short) for side in image.size]
    if Image.MAX_IMAGE_PIXELS and size[0] * size[1] > Image.MAX_IMAGE_PIXELS:
        raise InputError(f"an image of {image.width} by {image.height} is too narrow to resize")
    return image.resize(size, Image.Resampling.BILINEAR)


def crop(image: Any) -> Any:
    """The 224 by 224 in the middle."""
    left, top = (round((side - 224) / 2) for side in image.size)
    return image.crop((left, top, left + 224, top + 224))


def to_tensor(image: Any) -> Any:
    """Return the pixels with channels first, from 0 to 1."""
    pixels = np.atleast_3d(np.array(image if image.mode == "L" else to_rgb(image)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div_(255)


def normalize(tensor: Any) -> Any:
    """Normalize by the mean and the deviation of ImageNet."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (tensor - mean).div_(deviation)


def for_imagenet() -> Compose:
    return Compose([to_rgb, resize, crop, to_tensor, normalize])

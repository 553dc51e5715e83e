"""The base of handlers that take images."""

from __future__ import annotations

import base64
import importlib
import io
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from modelport.compat.ts.handler_utils.timer import timed
from modelport.compat.ts.input_error import InputError
from modelport.compat.ts.torch_handler.base_handler import BaseHandler


class VisionHandler(BaseHandler):
    """A handler that decodes images, and explains its results by integrated gradients."""

    image_processing: Any  # from a Pillow image to a tensor; a subclass brings it

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        if not context.system_properties.get("limit_max_image_pixels"):
            Image.MAX_IMAGE_PIXELS = None

    @cached_property
    def ig(self) -> Any:
        """Captum's, where that is installed. Importing it takes seconds, so it waits until now."""
        try:
            return importlib.import_module("captum.attr").IntegratedGradients(self.model)
        except ImportError:
            return _IntegratedGradients(self.model)

    @timed
    def preprocess(self, data: Any) -> Any:
        """Stack the rows, each an image's file, that in base64, or the model's own numbers."""
        tensors = []
        for row in data:
            image = row.get("data") or row.get("body")
            if not image:
                raise InputError("the request has no image; expected a body, or the field `data`")
            if isinstance(image, (str, bytes, bytearray)):
                tensors.append(self.image_processing(_open(image)))
            else:
                tensors.append(torch.tensor(image, dtype=torch.float32))
        return torch.stack(tensors).to(self.device)

    def get_insights(self, tensor_data: Any, _: Any, target: Any = 0) -> Any:
        return self.ig.attribute(tensor_data, target=int(target), n_steps=15).tolist()


def _open(image: str | bytes | bytearray) -> Any:
    try:
        return Image.open(io.BytesIO(base64.b64decode(image) if isinstance(image, str) else image))
    except (UnidentifiedImageError, ValueError):
        form = "base64 text of an image" if isinstance(image, str) else "an image"
        raise InputError(f"the request is not {form} in a format that Pillow reads") from None


class _IntegratedGradients:
    """A stand-in for Captum's, with its defaults: a zero baseline and Gauss-Legendre quadrature."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def attribute(self, inputs: Any, *, target: int, n_steps: int = 50) -> Any:
        total = torch.zeros_like(inputs, dtype=torch.float64)
        for node, weight in zip(*np.polynomial.legendre.leggauss(n_steps)):
            with torch.enable_grad():
                point = (inputs * float(node + 1) / 2).detach().requires_grad_()
                (slope,) = torch.autograd.grad(self._model(point)[:, target].sum(), point)
            total += slope * float(weight) / 2
        return total * inputs

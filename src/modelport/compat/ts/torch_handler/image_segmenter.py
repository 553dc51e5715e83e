"""The class of each pixel of an image, and its probability."""

from __future__ import annotations

from typing import Any

import torch

from modelport.compat.ts.torch_handler import transforms
from modelport.compat.ts.torch_handler.vision_handler import VisionHandler


class ImageSegmenter(VisionHandler):
    """The built-in handler `image_segmenter`."""

    image_processing = transforms.for_imagenet()

    def postprocess(self, data: Any) -> Any:
        scores, classes = data["out"].softmax(1).max(1)
        return torch.stack([classes.to(scores.dtype), scores], -1).tolist()

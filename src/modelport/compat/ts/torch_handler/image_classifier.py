"""The likeliest classes of an image."""

from __future__ import annotations

from typing import Any

from modelport.compat.ts.handler_utils.timer import timed
from modelport.compat.ts.torch_handler import transforms
from modelport.compat.ts.torch_handler.vision_handler import VisionHandler
from modelport.compat.ts.utils.util import map_class_to_label


class ImageClassifier(VisionHandler):
    """The built-in handler `image_classifier`."""

    topk = 5
    image_processing = transforms.for_imagenet()

    def set_max_result_classes(self, topk: int) -> None:
        self.topk = topk

    def get_max_result_classes(self) -> int:
        return self.topk

    @timed
    def postprocess(self, data: Any) -> Any:
        best = data.softmax(1).topk(min(self.topk, data.shape[1]), 1)
        return map_class_to_label(best.values.tolist(), self.mapping, best.indices.tolist())

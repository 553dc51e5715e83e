"""The objects in an image, each with its box and its score."""

from __future__ import annotations

from typing import Any

from modelport.compat.ts.torch_handler import transforms
from modelport.compat.ts.torch_handler.vision_handler import VisionHandler
from modelport.compat.ts.utils.util import map_class_to_label


class ObjectDetector(VisionHandler):
    """The built-in handler `object_detector`."""

    threshold = 0.5
    image_processing = transforms.Compose([transforms.to_tensor])

    def postprocess(self, data: Any) -> Any:
        if isinstance(data, tuple):  # a scripted detector also gives its losses
            data = data[1]
        return [
            [
                {**map_class_to_label([[box]], self.mapping, [[label]])[0], "score": score}
                for box, label, score in zip(
                    *(detected[key].tolist() for key in ("boxes", "labels", "scores"))
                )
                if score >= self.threshold
            ]
            for detected in data
        ]

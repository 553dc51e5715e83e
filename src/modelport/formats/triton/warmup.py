"""Turn a config's `model_warmup` into requests."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.core.errors import ServingError
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import DTYPES, Tensor, float_to_bf16, zeros
from modelport.core.validation import InputValidator
from modelport.formats.artifact import Artifact
from modelport.formats.triton import tensor_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """One warm-up. As in Triton, it is `batch_size` requests of one row, and runs `count` times."""

    name: str
    inputs: list[Tensor]
    batch_size: int
    count: int


def samples(artifact: Artifact, spec: ModelSpec, defaults: Sequence[Tensor]) -> list[Sample]:
    """Return the config's warm-ups. `defaults` are for the controls and states that they omit."""
    result = []
    for entry in spec.config["model_warmup"]:
        name, size = entry["name"], entry["batch_size"]
        if not size:  # as Triton does
            log.warning(
                "Model `%s`: warm-up `%s` is skipped: it has no `batch_size`", spec.name, name
            )
            continue
        try:
            if size > max(1, spec.max_rows):
                raise ServingError(
                    f"`batch_size` is {size}; expected at most {max(1, spec.max_rows)}"
                )
            inputs = [_tensor(key, value, artifact, spec) for key, value in entry["inputs"].items()]
            InputValidator(spec, sys.maxsize).check(
                Request([t for t in inputs if t.name not in spec.inner_inputs])
            )
        except ServingError as error:
            raise artifact.config_file.error(
                f"warm-up `{name}`: {error}", "model_warmup", name
            ) from None
        inputs += [tensor for tensor in defaults if tensor.name not in entry["inputs"]]
        result.append(Sample(name, inputs, size, max(1, entry["count"])))
    return result


def _tensor(name: str, entry: dict[str, Any], artifact: Artifact, spec: ModelSpec) -> Tensor:
    datatype = str(entry["data_type"]).removeprefix("TYPE_").replace("STRING", "BYTES")
    shape = (1, *entry["dims"]) if spec.batched else tuple(entry["dims"])
    if datatype not in DTYPES or any(size < 0 for size in shape):
        raise ServingError(f"input `{name}` needs a `data_type`, and `dims` with no -1")
    if "input_data_file" in entry:
        path = artifact.beside("warmup", entry["input_data_file"])
        return tensor_file.read(path, name, datatype, shape)
    if "zero_data" not in entry and "random_data" not in entry:
        raise ServingError(f"input `{name}` needs `zero_data`, `random_data` or `input_data_file`")
    if datatype == "BYTES" or not entry.get("random_data"):
        return zeros(name, datatype, shape)
    # As integers these are 0 or 1, which are valid ids and masks.
    values = np.random.default_rng().random(math.prod(shape)) * 2
    typed = float_to_bf16(values) if datatype == "BF16" else values.astype(DTYPES[datatype])
    return Tensor(name, datatype, shape, typed.tobytes())

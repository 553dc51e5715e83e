"""Check that a completed config makes sense, and agrees with the model itself."""

import math
from collections.abc import Sequence
from itertools import pairwise

from modelport.core.errors import listing
from modelport.core.spec import TensorSpec
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import Message, datatype_name


def check_batching(config: Message, origin: ConfigFile) -> None:
    max_size = config.max_batch_size
    if max_size < 0:
        raise origin.error(f"`max_batch_size` is {max_size}; expected 0 or more", "max_batch_size")
    oldest = config.sequence_batching.oldest
    for size in (*config.dynamic_batching.preferred_batch_size, *oldest.preferred_batch_size):
        if not 0 < size <= max_size:
            expected = f"expected 1 to `max_batch_size`, which is {max_size}"
            raise origin.error(
                f"`preferred_batch_size` is {size}; {expected}", "preferred_batch_size"
            )


def check_cache(config: Message, origin: ConfigFile) -> None:
    if config.response_cache.enable and config.model_transaction_policy.decoupled:
        raise origin.error("a decoupled model cannot use the `response_cache`", "response_cache")


def check_tensors(side: str, tensors: Sequence[Message], origin: ConfigFile) -> None:
    seen = set()
    for tensor in tensors:
        name, dims = tensor.name, list(tensor.dims)
        if not name:
            raise origin.error(f"an {side} has no `name`", side)
        if name in seen:
            raise origin.error(f"{side} `{name}` is declared twice", side, name, name)
        seen.add(name)
        if datatype_name(tensor.data_type) is None:
            raise origin.error(f"{side} `{name}` has no `data_type`", side, name)
        if not dims:
            raise origin.error(
                f"{side} `{name}` has no `dims`; for one value, write `dims: [1]`", side, name
            )
        reshape = list(tensor.reshape.shape)
        for field, sizes in (("dims", dims), ("reshape", reshape)):
            if any(size < 1 and size != -1 for size in sizes):
                message = f"{side} `{name}` has {field} {sizes}; expected sizes of 1 or more, or -1"
                raise origin.error(message, side, name, field)
        if tensor.HasField("reshape") and _runs(dims) != _runs(reshape):
            message = f"{side} `{name}` cannot be reshaped from {dims} to {reshape}"
            raise origin.error(message, side, name, "reshape")


def check_against_model(
    side: str,
    configured: dict[str, TensorSpec],
    tensors: Sequence[TensorSpec],
    batched: bool,
    origin: ConfigFile,
) -> None:
    actual = {tensor.name: tensor for tensor in tensors}
    for name, tensor in configured.items():
        if name not in actual:
            raise origin.error(
                f"the model has no {side} `{name}`; it has {listing(actual)}", side, name
            )
        datatype, dims = actual[name].datatype, actual[name].dims
        if datatype not in (None, tensor.datatype):
            message = (
                f"{side} `{name}` is {tensor.datatype} in the config, and {datatype} in the model"
            )
            raise origin.error(message, side, name, "data_type")
        declared = tensor.dims if tensor.reshape is None else tensor.reshape
        if dims is None or declared is None:
            continue
        shape = (-1, *declared) if batched else declared
        pairs = zip(shape, dims, strict=False)
        agree = [d in (-1, n) or (n == -1 and side == "output") for n, d in pairs]
        if len(shape) != len(dims) or not all(agree):
            why = " (`max_batch_size` adds the first -1)" if batched else ""
            message = (
                f"{side} `{name}` has shape {list(shape)} in the config{why}, and {list(dims)} in "
                "the model"
            )
            raise origin.error(message, side, name, "dims")
    missing = [t.name for t in tensors if not t.optional and t.name not in configured]
    if side == "input" and missing:
        raise origin.error(
            f"the model needs input {listing(missing)}, which the config lacks", side
        )


def _runs(dims: list[int]) -> list[int]:
    """The element counts between the free dimensions. A reshape must keep each of them."""
    edges = [-1, *(i for i, size in enumerate(dims) if size == -1), len(dims)]
    return [math.prod(dims[a + 1 : b]) for a, b in pairwise(edges)]

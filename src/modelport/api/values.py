"""The plain values that the Python API gives and takes."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from numpy.typing import NDArray


class Result(dict[str, NDArray[Any]]):
    """One response's outputs, by name. `version` is that of the model that responded."""

    def __init__(
        self,
        outputs: Mapping[str, NDArray[Any]],
        version: int,
        parameters: Mapping[str, str | int | float | bool],
    ) -> None:
        super().__init__(outputs)
        self.version = version
        self.parameters = dict(parameters)


class BatchProperties(StrEnum):
    """How a model's tensors are batched."""

    FIRST_DIMENSION = "FIRST_DIMENSION"  # every tensor's first dimension counts rows
    UNKNOWN = "UNKNOWN"


class TransactionProperties(StrEnum):
    """How many responses a model gives to a request."""

    ONE_TO_ONE = "ONE_TO_ONE"
    DECOUPLED = "DECOUPLED"  # a request has any number of responses


class InstanceKind(StrEnum):
    """The `kind` of an `instance_group`, in a config that is read or given."""

    AUTO = "KIND_AUTO"
    CPU = "KIND_CPU"
    GPU = "KIND_GPU"
    MODEL = "KIND_MODEL"

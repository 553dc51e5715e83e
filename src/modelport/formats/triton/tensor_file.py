"""A tensor's raw bytes in a file beside its model, as for a warm-up or a sequence's first state."""

import math
from pathlib import Path

from modelport.core.errors import ServingError
from modelport.core.tensor import DTYPES, Shape, Tensor, check_size


def read(path: Path, name: str, datatype: str, shape: Shape) -> Tensor:
    """Read a tensor of that type and shape. Raises ServingError."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ServingError(f"{path} cannot be read: {error.strerror}") from None
    if datatype != "BYTES":  # Triton reads only as much as it needs
        data = data[: math.prod(shape) * DTYPES[datatype].itemsize]
    tensor = Tensor(name, datatype, shape, data)
    check_size(tensor)
    return tensor

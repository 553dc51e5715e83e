"""What the parameters of a v2 request mean, over HTTP and gRPC alike."""

from collections.abc import Callable
from typing import Any, Final, Protocol

from modelport.codecs.v2 import json_data
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Parameters
from modelport.core.tensor import DTYPES, MAX_RANK, Shape, Tensor, check_elements, check_size

MANY_ELEMENTS: Final = 30_000  # one by one, they take some 10 ms
RESERVED: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
}


class Window(Protocol):
    """A part of a client's shared memory. Both methods raise ServingError."""

    def read(self) -> bytes: ...

    def write(self, tensor: Tensor) -> None: ...


Locate = Callable[[str, int, int], Window]  # from a region's name, an offset and a size


class OutputOptions:
    """The form in which the client wants each output."""

    __slots__ = ("all_binary", "binary", "classes", "shared", "typed")

    def __init__(self, all_binary: bool = False) -> None:
        self.all_binary = all_binary
        self.binary: dict[str, bool] = {}
        self.classes: dict[str, int] = {}
        self.shared: dict[str, Window] = {}
        self.typed = False  # over gRPC: in `contents`, and not raw

    def read(self, name: str, parameters: dict[str, Any], locate: Locate) -> None:
        """Read the parameters of one output."""
        what = f"output `{clip(name)}`"
        if (binary := typed(parameters, "binary_data", bool, what)) is not None:
            self.binary[name] = binary
        if classes := typed(parameters, "classification", int, what):
            self.classes[name] = classes
        if window := shared_window(parameters, what, locate):
            if classes:
                raise ServingError(f"{what} cannot have both shared memory and `classification`")
            self.shared[name] = window


DEFAULT_OUTPUT_OPTIONS: Final = OutputOptions()


class TooCostlyError(Exception):
    """The error for a body that is too costly to decode or encode on the event loop.

    Only the parsed envelope shows the cost, so the choice cannot be made before the codec starts.
    The caller then calls again with `may_block`, as a rule in the codec pool.
    """


def nowhere(region: str, offset: int, size: int) -> Window:
    """A `Locate` for another process, which has no regions."""
    raise ServingError("shared memory cannot be used beside so much other data")


def check_parameters(parameters: dict[str, Any]) -> Parameters:
    for name, value in parameters.items():
        allowed = RESERVED.get(name, (str, int, float, bool))
        if type(value) not in allowed:
            expected = " or ".join(cls.__name__ for cls in allowed)
            raise ServingError(
                f"parameter `{clip(name)}` is {json_data.show(value)}; expected {expected}"
            )
        if name.startswith(("triton_", ":")):
            raise ServingError(
                f"parameter `{clip(name)}` has a reserved name; "
                "expected no `triton_` or `:` in front"
            )
    return parameters


def check_input(name: str, datatype: str, shape: Shape, max_elements: int) -> None:
    """Check an input's datatype and shape, before anything is sized by them."""
    if datatype not in DTYPES:
        raise ServingError(
            f"input `{clip(name)}` has datatype `{clip(datatype)}`; "
            f"expected one of {', '.join(DTYPES)}"
        )
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise ServingError(
            f"input `{clip(name)}` has shape {clip(list(shape))}; expected at most {MAX_RANK} "
            "sizes, none negative, that match its data"
        )
    check_elements(name, shape, max_elements)


def shared_input(
    name: str, datatype: str, shape: Shape, parameters: dict[str, Any], locate: Locate
) -> Tensor | None:
    """Return a copy of the input, if its parameters say that it is in shared memory."""
    window = shared_window(parameters, f"input `{clip(name)}`", locate)
    if window is None:
        return None
    tensor = Tensor(name, datatype, shape, window.read())
    check_size(tensor)
    return tensor


def shared_window(parameters: dict[str, Any], what: str, locate: Locate) -> Window | None:
    region = parameters.get("shared_memory_region")
    if region is None:
        return None
    size = typed(parameters, "shared_memory_byte_size", int, what)
    if not isinstance(region, str) or size is None:
        raise ServingError(
            f"{what} needs a name as `shared_memory_region`, and `shared_memory_byte_size`"
        )
    offset = typed(parameters, "shared_memory_offset", int, what) or 0
    try:
        return locate(region, offset, size)
    except ServingError as error:
        raise ServingError(f"{what}: {error.message}", error.code) from None


def typed(parameters: dict[str, Any], key: str, value_type: type[int], what: str) -> Any:
    value: Any = parameters.get(key)
    if value is not None and (type(value) is not value_type or value < 0):
        expected = "true or false" if value_type is bool else "an integer of 0 or more"
        raise ServingError(f"{what} has `{key}` {json_data.show(value)}; expected {expected}")
    return value

"""The messages of our gRPC services."""

from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from modelport.core.errors import ServingError

Message: TypeAlias = Any  # its class is made at run time

# A pool of our own, so that a client's messages of the same names can be imported beside ours.
POOL = descriptor_pool.DescriptorPool()
_COMPILED = (Path(__file__).with_name("protos") / "services.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_COMPILED).file:
    POOL.Add(_file)


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def parse(message_type: Any, data: bytes) -> Message:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise ServingError(f"the message is not a valid {message_type.DESCRIPTOR.name}") from None


def plain_values(parameters: Any) -> dict[str, Any]:
    """Unwrap a map of messages that each hold one of several types. An empty one gives None."""
    values = {}
    for name, parameter in parameters.items():
        field = parameter.WhichOneof("parameter_choice")
        values[name] = field and getattr(parameter, field)
    return values

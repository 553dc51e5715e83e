"""The ModelConfig message, and its JSON form as Triton writes it."""

from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any  # its class is made at run time

# A pool of our own, so that tritonclient's messages of the same names can be imported beside ours.
_POOL = descriptor_pool.DescriptorPool()
_COMPILED = Path(__file__).with_name("model_config.binpb").read_bytes()
_POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(_COMPILED).file[0])

ModelConfig: Any = message_factory.GetMessageClass(
    _POOL.FindMessageTypeByName("inference.ModelConfig")
)
_DATA_TYPES = _POOL.FindEnumTypeByName("inference.DataType")


def datatype_name(number: int) -> str | None:
    """The protocol's name for a config's `data_type`; None if it is unset."""
    if not number or number not in _DATA_TYPES.values_by_number:
        return None
    name: str = _DATA_TYPES.values_by_number[number].name.removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def datatype_number(name: str | None) -> int:
    label = {None: "INVALID", "BYTES": "STRING"}.get(name, name)
    number: int = _DATA_TYPES.values_by_name[f"TYPE_{label}"].number
    return number


def to_json(message: Message) -> dict[str, Any]:
    """Return it as JSON. Unlike protobuf's, this has every default, and int64 as numbers."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if is_map(field):
            value_field = field.message_type.fields_by_name["value"]
            result[field.name] = {
                str(key): _plain(value_field, value[key]) for key in sorted(value)
            }
        elif hasattr(value, "extend"):
            result[field.name] = [_plain(field, item) for item in value]
        else:
            result[field.name] = _plain(field, value)
    return result


def from_json(config: dict[str, Any]) -> Message:
    """Parse a config's JSON. Raises ValueError for what the schema does not allow."""
    from google.protobuf import json_format

    try:
        return json_format.ParseDict(config, ModelConfig())
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _plain(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        return to_json(value)
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value

"""Parse the JSON of a v2 inference request, by the quickest parser that can take it."""

import contextlib
import math
import re
from typing import Any, Final

import msgspec

from modelport.content.media_types import read_json
from modelport.core.errors import ServingError, clip

try:
    import simdjson as simdjson
except ImportError:  # it has no wheel for some Pythons; msgspec then reads large bodies too
    simdjson = None

_LARGE: Final = 8192  # bytes of JSON from which simdjson is the quickest (benchmark `w3-json`)


class Input(msgspec.Struct, gc=False):
    """One of a request's `inputs`."""

    name: str
    shape: tuple[int, ...]
    datatype: str
    data: Any = None  # a list, or simdjson's Array
    parameters: dict[str, Any] | None = None


class Output(msgspec.Struct, gc=False):
    """One of the `outputs` that a request asks for."""

    name: str
    parameters: dict[str, Any] | None = None


class Options(msgspec.Struct, gc=False, kw_only=True):
    """The fields of a request beside its `inputs`."""

    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[Output] | None = None


class Envelope(Options, gc=False):
    """The JSON of any inference request."""

    inputs: list[Input]


class _OnlyOptions(Options, gc=False, forbid_unknown_fields=True):
    pass


parse_options = msgspec.json.Decoder(_OnlyOptions).decode
_parse_strictly = msgspec.json.Decoder(Envelope).decode


def parse(text: bytes) -> Envelope:
    """Parse a request. What a quick parser rejects goes to the lenient one, which words errors."""
    with contextlib.suppress(ValueError, TypeError, RuntimeError, msgspec.DecodeError):
        if simdjson is not None and len(text) >= _LARGE:
            return _parse_lazily(text)
        return _parse_strictly(text)
    return _parse_leniently(text)


def _parse_lazily(text: bytes) -> Envelope:
    """Parse all but the data, which stays in simdjson so that no number becomes an object."""

    def fields(node: Any, known: tuple[str, ...], lazy: str) -> dict[str, Any]:
        # Of a repeated key, simdjson finds the first value, and the other parsers the last.
        if not isinstance(node, simdjson.Object) or len(set(node)) < len(node):
            raise TypeError(node)
        return {
            key: node[key] if key == lazy else _plain(node[key]) for key in known if key in node
        }

    tree = fields(simdjson.Parser().parse(text), Envelope.__struct_fields__, "inputs")
    if not isinstance(tree.get("inputs"), simdjson.Array):
        raise TypeError(tree)
    tree["inputs"] = [fields(item, Input.__struct_fields__, "data") for item in tree["inputs"]]
    for item in tree["inputs"]:
        if isinstance(item.get("data"), simdjson.Object):
            raise TypeError(item)
    return msgspec.convert(tree, Envelope)


def _plain(node: Any) -> Any:
    """Return a value of simdjson's as Python's own objects."""
    if isinstance(node, simdjson.Object):
        return node.as_dict()
    return node.as_list() if isinstance(node, simdjson.Array) else node


def _finite(literal: str) -> float:
    if math.isinf(number := float(literal)):
        raise ServingError(f"the number {clip(literal)} is too large for any datatype")
    return number


def _parse_leniently(text: bytes) -> Envelope:
    tree = read_json(text, parse_float=_finite)
    try:
        parsed = msgspec.convert(tree, Envelope)
        names = [item.name for item in parsed.inputs] + [item.name for item in parsed.outputs or ()]
        "".join([parsed.id or "", *names]).encode()
    except UnicodeEncodeError:
        raise ServingError(
            "a name or the id has half a surrogate pair; expected Unicode text"
        ) from None
    except msgspec.ValidationError as error:
        where = re.search(r"\$\.inputs\[(\d+)\]", str(error))
        item = tree["inputs"][int(where[1])] if where else None
        named = isinstance(item, dict) and item.get("name")
        what = f"input `{clip(named)}`" if named else "the request"
        raise ServingError(f"{what} is not as the v2 protocol expects: {error}") from None
    return parsed

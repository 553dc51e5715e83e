"""Read the flags that pack several settings into one value. Each raises SetupError."""

import logging
import re
from collections.abc import Collection, Iterable

from modelport.core.errors import SetupError, listing
from modelport.telemetry.export import Export
from modelport.transport.auth.policy import Area

log = logging.getLogger(__name__)

_BACKEND_SETTINGS = {  # each with its backend; None for any
    "default-max-batch-size": None,
    "intra_op_thread_count": "onnxruntime",
    "inter_op_thread_count": "onnxruntime",
}
_TRACE_SETTINGS = {
    ("", "level"): "trace_level",
    ("", "rate"): "trace_rate",
    ("", "count"): "trace_count",
    ("triton", "log-frequency"): "log_frequency",
}


def backend_config(values: Iterable[str]) -> dict[tuple[str, str], str]:
    """By backend and setting."""
    settings = _triples("--backend-config", "BACKEND", values)
    for (backend, name), value in settings.items():
        if name == "default-max-batch-size":
            _whole_number("--backend-config", name, value, 2**31 - 1)
        if _BACKEND_SETTINGS.get(name, "") not in (None, backend or "onnxruntime"):
            _unused("--backend-config", backend, name)
    return settings


def cache_size(values: Iterable[str]) -> int:
    """In bytes; 0 for no cache."""
    size = 0
    for (kind, name), value in _triples("--cache-config", "CACHE", values).items():
        if (kind, name) == ("local", "size"):
            size = _whole_number("--cache-config", name, value, 2**62)
        else:
            _unused("--cache-config", kind, name)
    return size


def trace_export(values: Collection[str]) -> Export | None:
    """None unless the mode is `opentelemetry`."""
    given = _triples("--trace-config", "MODE", values)
    mode = given.pop(("", "mode"), "triton")
    if mode not in ("triton", "opentelemetry"):
        raise SetupError(f"--trace-config: `mode` is {mode!r}; expected triton or opentelemetry")
    if mode == "triton" or given.pop(("", "level"), "").upper() == "OFF":
        return None
    url, rate = given.pop(("opentelemetry", "url"), None), given.pop(("", "rate"), None)
    given.pop(("opentelemetry", "resource"), None)  # it may be repeated
    for key in given:
        _unused("--trace-config", *key)
    start = "opentelemetry,resource="
    pairs = (
        value.removeprefix(start).partition("=") for value in values if value.startswith(start)
    )
    every = None if rate is None else _whole_number("--trace-config", "rate", rate, 2**31)
    return Export(url, {name: value for name, _, value in pairs}, every)


def trace_config(values: Collection[str]) -> tuple[str, dict[str, object]]:
    """Of the mode `triton`: the file, and the first settings."""
    given = _triples("--trace-config", "MODE", values)
    file = given.pop(("triton", "file"), "")
    if given.pop(("", "mode"), "triton") != "triton":
        return "", {}
    settings: dict[str, object] = {}
    for key, value in given.items():
        if key in _TRACE_SETTINGS:
            settings[_TRACE_SETTINGS[key]] = value
        else:
            _unused("--trace-config", *key)
    if levels := [value[6:].upper() for value in values if value.startswith("level=")]:
        settings["trace_level"] = levels  # it may be repeated
    return file, settings


def restrictions(flag: str, values: Iterable[str], prefix: str = "") -> dict[Area, tuple[str, str]]:
    """Each area's header, which gets `prefix` in front, and its value."""
    found: dict[Area, tuple[str, str]] = {}
    for value in values:
        match = re.fullmatch(r"([^:]+):([^=]+)=(.+)", value)
        if not match:  # the value is a secret, and is not shown
            raise SetupError(f"{flag} takes AREA,AREA:HEADER=VALUE")
        for name in match[1].split(","):
            if name not in list(Area):
                raise SetupError(f"{flag} has no area `{name}`; expected {listing(Area)}")
            if name in found:
                raise SetupError(f"{flag} names `{name}` twice")
            found[Area(name)] = prefix + match[2], match[3]
    return found


def header_pattern(flag: str, text: str) -> re.Pattern[str] | None:
    """As in Triton, letter case counts only after `(?-i)`."""
    try:
        exact = text.startswith("(?-i)")
        return (
            re.compile(text[5:] if exact else text, 0 if exact else re.IGNORECASE) if text else None
        )
    except re.error as error:
        raise SetupError(f"{flag} is not a regular expression: {error}") from None


def _triples(flag: str, what: str, values: Iterable[str]) -> dict[tuple[str, str], str]:
    found = {}
    for value in values:
        match = re.fullmatch(r"(?:([^,=]*),)?([^,=]+)=(.*)", value)
        if not match:
            raise SetupError(f"{flag} takes {what},SETTING=VALUE, not {value!r}")
        found[match[1] or "", match[2]] = match[3]
    return found


def _whole_number(flag: str, name: str, text: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) > most:
        raise SetupError(f"{flag}: `{name}` is {text!r}; expected a whole number from 0 to {most}")
    return int(text)


def _unused(flag: str, owner: str, name: str) -> None:
    log.warning("%s %s is not supported and has no effect", flag, f"{owner},{name}".lstrip(","))

"""Make the flags of `modelport serve`, some of which other commands share, from its settings."""

import argparse
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import asdict

from modelport.cli.flags import values
from modelport.server import settings
from modelport.server.settings import ACCESS, CONNECTIONS, LIMITS, LOG, MODELS, NETWORK, WORKERS
from modelport.telemetry.json_lines import FORMATS

_DEFAULTS = asdict(settings.Settings()) | asdict(settings.NetworkSettings())
_PARSERS = {"DEVICE": values.device, "FIRST-LAST": values.port_range}
_ALIASES = {"model_repository": ["--model-store"]}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_groups(parser, MODELS, NETWORK, ACCESS, LIMITS, WORKERS, CONNECTIONS)
    add = add_groups(parser, LOG).add_argument
    what = "above 0, log verbose lines too (default: 0)"
    add("--log-verbose", metavar="LEVEL", type=values.level, default=0, help=what)
    for level in ("info", "warning", "error"):
        what = f"log {level} lines (default: true)"
        add(f"--log-{level}", metavar="BOOL", type=values.boolean, default=True, help=what)
    what = "the form of a line (default: MODELPORT_LOG_FORMAT, or else default)"
    add("--log-format", metavar="|".join(FORMATS), choices=FORMATS, help=what)
    add("--log-file", metavar="FILE", default="", help="log there, and not to standard error")


def add_groups(parser: argparse.ArgumentParser, *titles: str) -> Any:
    """Add the flags of these groups of settings. Returns the last group."""
    for title in titles:
        group = parser.add_argument_group(title)
        for name, annotation in settings.TYPES.items():
            if annotation.__metadata__[-1].group == title:
                add_setting(group, name)
    return group


def add_setting(group: Any, name: str) -> None:
    """Add a setting's flag. It is None unless passed, so that the setting's default holds."""
    annotation, default = settings.TYPES[name], _DEFAULTS[name]
    _, text, metavar = annotation.__metadata__[-1]
    if isinstance(default, tuple):
        text += "; may be repeated"
    elif default not in (None, "") and metavar != settings.BARE:
        text += f" (default: {str(default).lower()})"
    names = "--" + name.replace("_", "-"), *_ALIASES.get(name, ())
    group.add_argument(*names, help=text, **_parser_options(annotation, metavar))


def _parser_options(annotation: Any, metavar: str) -> dict[str, Any]:
    parts = [annotation]
    for part in parts:  # a type, its ranges, and the members of a union
        parts += get_args(part)
    if metavar == settings.BARE:
        return {"action": "store_true", "default": None}
    if bool in parts:
        optional = {"nargs": "?", "const": True} if metavar == settings.OPTIONAL else {}
        return {"metavar": "BOOL", "type": values.boolean, **optional}
    if metavar:
        action = "append" if Ellipsis in parts else "store"
        return {"metavar": metavar, "type": _PARSERS.get(metavar, str), "action": action}
    if get_origin(parts[1]) is Literal:
        choices = get_args(parts[1])
        return {"metavar": "|".join(choices), "type": str.lower, "choices": choices}
    if float in parts:
        return {"metavar": "SECONDS", "type": values.seconds}
    bounds: Any = next((p for p in parts if isinstance(p, msgspec.Meta)), msgspec.Meta(ge=0))
    return {"metavar": "N", "type": values.integer(bounds.ge, bounds.le)}

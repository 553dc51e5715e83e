"""The log's form under `--log-format json`."""

import json
import os
import time
from collections.abc import Mapping

from modelport.core.errors import SetupError, clip

FORMATS = ("default", "ISO8601", "json")


def default_format() -> str:
    """The format that MODELPORT_LOG_FORMAT names. Raises SetupError."""
    name = os.environ.get("MODELPORT_LOG_FORMAT", "").strip() or "default"
    if name not in FORMATS:
        raise SetupError(f"MODELPORT_LOG_FORMAT is `{clip(name)}`; expected {' or '.join(FORMATS)}")
    return name


def line(moment: float, level: str, message: str, fields: Mapping[str, object]) -> str:
    """One record, in ASCII and so on one line for every reader. Empty fields are left out."""
    clock = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))
    head = {"time": f"{clock}.{int(moment % 1 * 1e6):06}Z", "level": level, "message": message}
    return json.dumps(head | {k: v for k, v in fields.items() if v not in (None, "", [])})

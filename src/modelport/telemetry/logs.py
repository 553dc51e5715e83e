"""The server's log: one record a line, whatever text a model or a caller put into it."""

import json
import logging
import re
import sys
import time

from modelport.core.errors import SetupError
from modelport.system import terminal
from modelport.telemetry import json_lines
from modelport.telemetry.log_settings import LogSettings

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    def __init__(self, settings: LogSettings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        """Further lines are indented, so that none can pass for a record."""
        text, fields = super().format(record), getattr(record, "fields", {})
        if self._settings.log_format == "json":
            return json_lines.line(record.created, record.levelname.lower(), text, fields)
        if getattr(record, "terse", False):  # its fields are all that it says
            text += "".join(f" {k}={json.dumps(v)}" for k, v in fields.items() if v is not None)
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
        moment, level = (
            time.gmtime(record.created),
            "V" if record.levelno < logging.INFO else record.levelname[0],
        )
        if self._settings.log_format == "ISO8601":
            start = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', moment)} {level}"
        else:
            micros = int(record.created % 1 * 1e6)
            start = f"{level}{time.strftime('%m%d %H:%M:%S', moment)}.{micros:06}"
        return f"{start} {text}".replace("\n", "\n    ")


def configure(settings: LogSettings) -> None:
    """Log to the file or else to standard error. Later changes of the settings take effect."""
    file = settings.log_file or None
    try:
        handler = (
            logging.StreamHandler(sys.stderr)
            if file is None
            else logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
        )
    except OSError as error:
        raise SetupError(f"cannot write the log to {file}: {error.strerror}") from None
    if file is None and terminal.takes_codes(sys.stderr):
        handler.terminator = "\x1b[K\n"  # for what is left of a line of progress
    attach(handler, settings)


def attach(handler: logging.Handler, settings: LogSettings) -> None:
    handler.setFormatter(_Formatter(settings))
    handler.addFilter(lambda record: settings.shows(record.levelno))
    logging.getLogger().addHandler(handler)
    settings.apply()

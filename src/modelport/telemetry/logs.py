"""The server's log: one record a line, whatever text a model or a client put into it."""

import json
import logging
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from modelport.core.errors import Code, ServingError, SetupError, clip, listing
from modelport.system import terminal
from modelport.telemetry import json_lines
from modelport.telemetry.json_lines import FORMATS, default_format

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


@dataclass
class LogSettings:
    """The settings of Triton's logging extension, which a request may change."""

    log_file: str = ""
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: int = 0
    log_format: str = field(default_factory=default_format)

    def shows(self, level: int) -> bool:
        if level >= logging.WARNING:
            return self.log_error if level >= logging.ERROR else self.log_warning
        return self.log_info if level >= logging.INFO else self.log_verbose_level > 0

    def update(self, values: Mapping[str, object]) -> None:
        """Apply all of the values that are not None, or raise ServingError and apply none."""
        changes = {name: value for name, value in values.items() if value is not None}
        for name, value in changes.items():
            self._check(name, value)
        vars(self).update(changes)
        if changes:
            self.apply()

    def apply(self) -> None:
        levels = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
        lowest = next(filter(self.shows, levels), logging.CRITICAL)
        logging.getLogger("modelport").setLevel(lowest)

    def _check(self, name: str, value: object) -> None:
        known = asdict(self)
        if name == "log_file":
            raise ServingError("`log_file` cannot be changed by a call", Code.UNSUPPORTED)
        if name not in known:
            raise ServingError(f"there is no setting `{clip(name)}`; expected {listing(known)}")
        if name == "log_format":
            # As in Triton, so that no call can turn the log into what its reader does not expect.
            fits, expected = value in (*FORMATS[:2], self.log_format), " or ".join(FORMATS[:2])
        elif name == "log_verbose_level":
            fits, expected = type(value) is int and 0 <= value < 2**31, "a number of 0 or more"
        else:
            fits, expected = isinstance(value, bool), "true or false"
        if not fits:
            raise ServingError(f"`{name}` is {clip(repr(value))}; expected {expected}")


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
        moment = time.gmtime(record.created)
        level = "V" if record.levelno < logging.INFO else record.levelname[0]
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

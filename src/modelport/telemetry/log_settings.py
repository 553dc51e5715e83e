"""What the log shows, as Triton's flags and its logging calls set it."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from modelport.core.errors import Code, ServingError, clip, listing
from modelport.telemetry.json_lines import FORMATS, default_format


@dataclass
class LogSettings:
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

    def update(self, given: Mapping[str, object]) -> None:
        """A value of None changes nothing. Raises ServingError, and then changes nothing at all."""
        changes = {name: value for name, value in given.items() if value is not None}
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

"""Read a config.pbtxt, and point at the line that is wrong."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from modelport.core.errors import SetupError, clip
from modelport.formats.config.schema import Message, ModelConfig

_NO_SUCH_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(\w+)"')


@dataclass(frozen=True)
class ConfigFile:
    """A config.pbtxt. If a model has none, `text` is empty and `path` is the model's own."""

    path: Path
    text: str = ""

    def parse(self) -> Message:
        try:
            return text_format.Parse(self.text, ModelConfig())
        except text_format.ParseError as error:
            line = error.GetLine() or self.text.rstrip().count("\n") + 1
            raise SetupError(f"{self.path}:{line}: {_explain(error)}") from None

    def at(self, *words: str) -> str:
        """`path:line` of the last of `words`, each sought after the one before it."""
        code = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", lambda match: match[1] or "", self.text)
        position, start = None, 0
        for word in words:
            if match := re.compile(rf"(?<!\w){re.escape(word)}(?!\w)").search(code, start):
                position, start = match.start(), match.end()
        if position is None:
            return str(self.path)
        line = code.count("\n", 0, position) + 1
        return f"{self.path}:{line}"

    def error(self, message: str, *words: str) -> SetupError:
        return SetupError(f"{self.at(*words)}: {message}")


def _explain(error: text_format.ParseError) -> str:
    reason = re.sub(r"^\d+(:\d+)? : ", "", str(error))
    if match := _NO_SUCH_FIELD.search(reason):
        fields = ModelConfig.DESCRIPTOR.file.pool.FindMessageTypeByName(match[1]).fields_by_name
        close = difflib.get_close_matches(match[2], list(fields), 1)
        hint = f"; did you mean `{close[0]}`?" if close else ""
        return f"{match[1].removeprefix('inference.')} has no field `{match[2]}`{hint}"
    return clip(reason, 400)

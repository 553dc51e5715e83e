"""Keep values whose names suggest a secret out of the launcher's own log."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

_HIDDEN = "******"
_WORDS = r"SECRET|PASSW|KEY|TOKEN|PRIVATE|CREDS|CREDENTIAL"
_SECRET = re.compile(_WORDS, re.IGNORECASE)
# In a command line: `--token X` and `TOKEN=X`. In a URL: its password.
_INLINE = re.compile(
    rf"((?<![\w-])(?:--[\w-]{{0,40}}(?:{_WORDS})[\w-]{{0,40}}[ =]"
    rf"|\w{{0,40}}(?:{_WORDS})\w{{0,40}}=))"
    r"""(?:'[^']*'|"[^"]*"|[^\s,'"]+)|(://[^/\s:@]*:)[^/\s@]+(?=@)""",
    re.IGNORECASE,
)
_MIN_SECRET = 6  # a shorter value is hidden only beside its name, since it may stand anywhere


class Mask:
    """A filter for the log. It hides the secrets in `named`, and values beside a secret's name."""

    def __init__(self, *named: Mapping[str, object]) -> None:
        forms = set()
        for value in _secrets(list(named), False):
            once = json.dumps(value)[1:-1]
            forms |= {value, once, json.dumps(once)[1:-1], repr(value)[1:-1]}
        self._forms = sorted(forms, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Hide only the values that it knows."""
        for form in self._forms:
            text = text.replace(form, _HIDDEN)
        return text

    def variable(self, name: str, value: str) -> str:
        return shlex.quote(f"{name}={_HIDDEN if _SECRET.search(name) else self._word(value)}")

    def command(self, words: Sequence[str]) -> str:
        return shlex.join(self._words(words))

    def _words(self, words: Sequence[str]) -> list[str]:
        flags = [w.startswith("-") and "=" not in w and _SECRET.search(w) for w in ["", *words]]
        return [_HIDDEN if flag else self._word(w) for w, flag in zip(words, flags, strict=False)]

    def _word(self, text: str) -> str:
        try:
            value = json.loads(text) if text[:1] in "[{" else None
        except (ValueError, RecursionError):
            value = None
        if value is not None and (hidden := self._value(value)) != value:
            return json.dumps(hidden)
        return _INLINE.sub(lambda match: (match[1] or match[2]) + _HIDDEN, self.text(text))

    def _value(self, value: object) -> object:
        if isinstance(value, dict):
            return {k: _HIDDEN if _SECRET.search(k) else self._value(v) for k, v in value.items()}
        if isinstance(value, list):
            is_command = all(isinstance(item, str) for item in value)
            return self._words(value) if is_command else list(map(self._value, value))
        return self._word(value) if isinstance(value, str) else value


def _secrets(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET.search(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str) and len(value) >= _MIN_SECRET:
        yield value

"""Remove the gateway's own credentials from what an upstream says, before a client sees it."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import parse_qsl, urlsplit

from modelport.gateway.plan import OpenAIRoute

_REDACTED = "[redacted]"
_SHORT = 8  # a shorter secret is removed only as a whole word, since it may be part of any
_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential|sig|code", re.IGNORECASE)
_AWS_SIGNATURE = r"(?<=Signature=)[0-9a-f]{64}"


class Redactor:
    """Replaces secrets in a text, also where JSON, a URL or HTML has escaped their punctuation."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        patterns = map(_pattern, sorted(filter(None, set(secrets)), key=len, reverse=True))
        self._pattern = re.compile("|".join([*patterns, _AWS_SIGNATURE]).encode())

    def __call__(self, text: bytes) -> bytes:
        return self._pattern.sub(_REDACTED.encode(), text)


def secrets_of(route: OpenAIRoute) -> Iterator[str]:
    """Its key, and the values of its headers and query. Any that is long may be a secret."""
    for name, value in (*route.headers, *parse_qsl(urlsplit(route.base).query)):
        if _SECRET_NAME.search(name):
            yield value.split()[-1] if value.split() else ""  # without `Bearer`
            yield from (part for part in re.split(r"[\s;,=]+", value) if len(part) >= _SHORT)
        elif len(value) >= _SHORT and "version" not in name.lower():
            yield value


def _pattern(secret: str) -> str:
    pattern = "".join(c if c.isascii() and c.isalnum() else _escapes(c) for c in secret)
    start = r"(?:(?<![\w-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # which may be after an escape
    return pattern if len(secret) >= _SHORT else rf"{start}{pattern}(?![\w-])"


def _escapes(character: str) -> str:
    code = ord(character)
    forms = rf"\\{{1,8}}u{code:04x}|%{code:02x}|&#x{code:x};|&#{code};"
    return rf"(?:\\{{0,8}}{re.escape(character)}|(?i:{forms}))"

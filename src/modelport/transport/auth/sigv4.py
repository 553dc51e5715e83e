"""Check an AWS Signature Version 4, which is how boto3 shows that it has a key.

This is our own code because botocore is an optional dependency, and keys must work without it.
"""

import calendar
import hashlib
import hmac
import re
import time
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote

from modelport.transport.auth.keys import ApiKey, Right
from modelport.transport.exchange import Exchange, SignatureError
from modelport.transport.request_head import RequestHead

SCHEME = b"AWS4-HMAC-SHA256"

_HEADER = re.compile(
    SCHEME + rb" +Credential=[^,]{0,256}?/([0-9]{8}/[^/,]{0,64}/[^/,]{1,64}/aws4_request), *"
    rb"SignedHeaders=([^, ]+), *Signature=([0-9a-f]{64})"
)
_MAX_SKEW = 15 * 60


def check_form(head: RequestHead) -> tuple[re.Match[bytes], bytes]:
    """Check all that can be checked without the body. Returns the header's parts, and the time."""
    match = _HEADER.fullmatch(head.headers[b"authorization"].strip())
    if not match or b"host" not in match[2].split(b";"):
        raise SignatureError("The Authorization header is not a Signature Version 4")
    moment = head.headers.get(b"x-amz-date", b"").strip()
    if not (moment.startswith(match[1][:8]) and _is_recent(moment)):
        raise SignatureError("The signature's X-Amz-Date is not within 15 minutes of the server's")
    return match, moment


def rights_of(exchange: Exchange, keys: Sequence[ApiKey]) -> Right:
    """Return the rights of the key that signed, whatever the access key id. Raises if none did."""
    head = exchange.head
    match, moment = check_form(head)
    scope, names = match[1], match[2].split(b";")
    path, _, query = head.signed.partition(b"?")
    pairs = sorted(item.partition(b"=")[::2] for item in query.split(b"&") if item)
    request = (
        head.method,
        quote(path, safe="/~").encode(),
        b"&".join(b"%b=%b" % pair for pair in pairs),
        *(b"%b:%b" % (name, b" ".join(head.headers.get(name, b"").split())) for name in names),
        b"",
        match[2],
        _hex(exchange.body),
    )
    text, rights = b"\n".join([SCHEME, moment, scope, _hex(b"\n".join(request))]), Right(0)
    for key in keys:
        signature = hmac.digest(_signing_key(key.secret, scope), text, "sha256").hex().encode()
        if key.secret and hmac.compare_digest(signature, match[3]):
            rights |= key.rights
    if not rights:
        raise SignatureError(
            "The signature does not match; "
            "give one of the server's MODELPORT_API_KEYS as the secret access key"
        )
    return rights


def _is_recent(moment: bytes) -> bool:
    match = re.fullmatch(rb"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)Z", moment)
    try:
        then = calendar.timegm(tuple(map(int, match.groups()))) if match else 0
    except ValueError:
        return False
    return abs(time.time() - then) <= _MAX_SKEW


@lru_cache(maxsize=1024)
def _signing_key(secret: bytes, scope: bytes) -> bytes:
    key = b"AWS4" + secret
    for part in scope.split(b"/"):
        key = hmac.digest(key, part, "sha256")
    return key


def _hex(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()

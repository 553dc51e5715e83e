"""A SageMaker endpoint as an upstream: InvokeEndpoint and InvokeEndpointWithResponseStream."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.eventstream import EventStreamBuffer, ParserError

from modelport.codecs.openai import Api
from modelport.gateway.settings import SageMakerRoute
from modelport.gateway.upstreams import aws, failures
from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.gateway.upstreams.upstream import COMMON_HEADERS, Unframe, Upstream
from modelport.transport.client.connect import origin_of
from modelport.transport.client.pool import ConnectionPools
from modelport.transport.exchange import header_lines

_THROTTLED = re.compile(r"Throttl|TooManyRequests|ModelNotReady")
_TOO_LONG = re.compile(r"at 'body'.*length|content length|too large", re.IGNORECASE)


class SageMakerUpstream(Upstream):
    """A SageMaker endpoint, whose requests are signed with SigV4."""

    def __init__(
        self, route: SageMakerRoute, identity: aws.Identity, pools: ConnectionPools
    ) -> None:
        self._identity, self._region = identity, identity.region(route.region)
        base, authorities = identity.endpoint(self._region)
        url = urlsplit(base)
        label = f"{route.endpoint}/{route.component}".rstrip("/")
        super().__init__(route, label, pools.to(origin_of(url, authorities)))
        self._root = f"{url.scheme}://{url.netloc}"
        self._path = f"{url.path.rstrip('/')}/endpoints/{route.endpoint}/invocations"
        self._signed = {"host": url.netloc, "content-type": "application/json"}
        if route.component:
            self._signed["x-amzn-sagemaker-inference-component"] = route.component
        self._unsigned = header_lines(COMMON_HEADERS)

    def message(self, api: Api, body: bytes, stream: bool) -> bytes | UpstreamFailure:
        """Build the request. All APIs have one path: a container tells them apart by the body."""
        credentials = self._identity.credentials
        if credentials is None:
            what = "was not called, as the gateway has no AWS credentials"
            return UpstreamFailure(FailureKind.BROKEN, what)
        path = f"{self._path}-response-stream" if stream else self._path
        request = AWSRequest("POST", self._root + path, self._signed, body)
        SigV4Auth(credentials, "sagemaker", self._region).add_auth(request)
        lines = "".join([f"{name}: {value}\r\n" for name, value in request.headers.items()])
        head = f"POST {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n{lines}"
        return b"%b%b\r\n%b" % (head.encode(), self._unsigned, body)

    def classify(self, status: int, headers: dict[bytes, bytes], body: bytes) -> UpstreamFailure:
        """Classify an error. AWS's message is dropped: it may name the account or the request."""
        fields = _fields(body)
        named = headers.get(b"x-amzn-errortype", b"").decode("latin-1") or fields.get("__type")
        code = _word(str(named or "").partition(":")[0].rpartition("#")[2])
        if isinstance(original := fields.get("OriginalStatusCode"), int):
            if not original:
                what = "did not respond within SageMaker's time limit"
                return UpstreamFailure(FailureKind.TIMEOUT, what)
            detail = str(fields.get("OriginalMessage") or "").encode(errors="replace")
            return failures.by_status(original, self.redact(detail))
        what = f"returned {status} {code}".rstrip()
        message = str(fields.get("Message") or fields.get("message") or "")
        if status == 429 or _THROTTLED.search(code):
            return UpstreamFailure(FailureKind.THROTTLED, what)
        if status == 413 or (status == 400 and _TOO_LONG.search(message)):
            message = "The request is too large for SageMaker"
            return UpstreamFailure(FailureKind.CLIENT_ERROR, what, message, 413)
        if status in (401, 403):
            self._identity.mark_stale()
            what = f"rejected the gateway's AWS credentials ({code or status})"
        elif status == 400 and "not found" in message:
            what += ", as the endpoint or its component does not exist"
        elif status == 400 and "inference component" in message.lower():
            what += ", as it needs the right inference component in `model_id`"
        timed_out = status in (408, 504)
        return UpstreamFailure(FailureKind.TIMEOUT if timed_out else FailureKind.BROKEN, what)

    def redact(self, text: bytes) -> bytes:
        return self._identity.redactor(text)

    def unframe(self) -> Unframe:
        return partial(_parts, EventStreamBuffer())


def _parts(frames: Any, data: bytes) -> Iterator[bytes | UpstreamFailure]:
    frames.add_data(data)
    try:
        for frame in frames:
            headers = frame.headers
            if headers.get(":message-type") != "event":
                named = headers.get(":exception-type") or headers.get(":error-code")
                code = _word(_fields(frame.payload).get("ErrorCode") or named)
                timed_out = code == "ModelInvocationTimeExceeded"
                failure_kind = FailureKind.TIMEOUT if timed_out else FailureKind.BROKEN
                yield UpstreamFailure(failure_kind, f"broke off its stream ({code})")
            elif headers.get(":event-type") == "PayloadPart":
                yield frame.payload
    except ParserError:
        yield UpstreamFailure(FailureKind.BROKEN, "sent a damaged frame")


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _word(code: object) -> str:
    return code if isinstance(code, str) and re.fullmatch(r"[A-Za-z_]{1,64}", code) else ""

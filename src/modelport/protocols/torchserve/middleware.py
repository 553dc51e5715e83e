"""What TorchServe does to every HTTP response: its request id, its headers and its error bodies."""

import itertools
import json
import uuid
from collections.abc import Callable
from urllib.parse import parse_qsl

from modelport.core.errors import Code, Reason, ServingError
from modelport.formats.torchserve.errors import NamedError
from modelport.transport.exchange import (
    JSON,
    Exchange,
    ExchangeWithId,
    NoRouteError,
    error_lines,
    status_of,
)
from modelport.transport.http.router import Router

_NO_CACHE = (
    b"Pragma: no-cache\r\nCache-Control: no-cache; no-store, must-revalidate, private\r\n"
    b"Expires: Thu, 01 Jan 1970 00:00:00 UTC\r\n"
)
_BY_ROUTE = {
    404: ("ResourceNotFoundException", "Requested resource is not found"),
    405: ("MethodNotAllowedException", "Requested method is not allowed"),
}
_BY_CODE = {
    Code.UNAVAILABLE: "ServiceUnavailableException",
    Code.INVALID_ARG: "BadRequestException",
    Code.NOT_FOUND: "ModelNotFoundException",
    Code.FORBIDDEN: "InvalidKeyException",
    Code.UNAUTHENTICATED: "InvalidKeyException",
}
STATUSES = 600
_ID, _ID_NUMBERS = f"{str(uuid.uuid4())[:24]}%012x", itertools.count()


def new_id() -> str:
    """Return an id in the form of a UUID, which is quicker to make than a random one."""
    return _ID % next(_ID_NUMBERS)


class TorchServeMiddleware:
    """An Application around `routes`, whose handlers are given a `TorchServeExchange`."""

    def __init__(
        self,
        routes: Router,
        statuses: list[int] | None = None,
        cors: bytes = b"",
        own_errors: bool = True,
    ) -> None:
        """`statuses` counts responses by status. Without `own_errors`, errors keep our body."""
        self.routes = routes
        self.statuses = statuses or [0] * STATUSES
        # To be filled with the number of a request's id.
        self.lines = b"x-request-id: %b\r\n" % _ID.encode() + _NO_CACHE + cors.replace(b"%", b"%%")
        self.own_errors = own_errors

    def __call__(self, exchange: Exchange) -> None:
        self.routes(TorchServeExchange(exchange, self))


class TorchServeExchange(ExchangeWithId):
    """An exchange that adds TorchServe's headers to its response, and writes its error bodies."""

    __slots__ = ("_middleware", "_number")

    def __init__(self, outer: Exchange, middleware: TorchServeMiddleware) -> None:
        self._outer, self._middleware, self.head = outer, middleware, outer.head
        self._number = number = next(_ID_NUMBERS)
        self.id = _ID % number

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        if headers:
            self._outer.respond(status, body, self._stamp(status, headers))
        else:  # the usual prediction (benchmark `echo`)
            self._middleware.statuses[status] += 1
            self._outer.respond(status, body, self._middleware.lines % self._number)

    def begin(self, status: int, headers: bytes) -> None:
        self._outer.begin(status, self._stamp(status, headers))

    def send_error(self, error: ServingError) -> None:
        if not self._middleware.own_errors:
            super().send_error(error)
            return
        status, error_type, message = explain(error)
        body = pretty({"code": status, "type": error_type, "message": message})
        self.respond(status, f"{body}\n".encode(), JSON + error_lines(error))

    def _stamp(self, status: int, headers: bytes) -> bytes:
        """Count the response, and add TorchServe's headers. A handler's own headers win."""
        self._middleware.statuses[status] += 1
        added = self._middleware.lines % self._number
        if headers in (b"", JSON):
            return headers + added
        names = {line.partition(b":")[0].lower() for line in headers.splitlines()}
        lines = added.splitlines(keepends=True)
        return headers + b"".join([x for x in lines if x.partition(b":")[0].lower() not in names])


def explain(error: ServingError) -> tuple[int, str, str]:
    """Return the status, the exception's name and the message, as TorchServe would give them."""
    if isinstance(error, NamedError):
        return error.status, error.exception_name, error.message
    if isinstance(error, NoRouteError):
        error_type, message = _BY_ROUTE[error.status]
        return error.status, error_type, f"{message}, please refer to API document."
    if error.retry_after:
        return 503, _BY_CODE[Code.UNAVAILABLE], error.message
    if error.status or error.code == Code.UNKNOWN:  # from the handler, whose words stand alone
        status = {0: 503, 413: 507}.get(error.status, error.status)
        return status, "InternalServerException", error.detail
    timed_out = error.reason is Reason.EXECUTION_TIMEOUT
    status = 500 if timed_out else status_of(error)  # TorchServe knows no client's deadline
    return status, _BY_CODE.get(error.code, "InternalServerException"), error.message


def pretty(value: object) -> str:
    return json.dumps(value, indent=2)


def respond(exchange: Exchange, value: object, status: int = 200) -> None:
    exchange.respond(status, f"{pretty(value)}\n".encode(), JSON)


def query(exchange: Exchange) -> dict[str, str]:
    """Return the query's fields. Of a name that is given twice, the first counts."""
    text = exchange.head.target.partition(b"?")[2].decode(errors="replace")
    return dict(reversed(parse_qsl(text, keep_blank_values=True)))


def describe_api(routes: Router) -> Callable[..., None]:
    """Return the handler of `OPTIONS`, which also serves a browser's preflight."""

    def handle(exchange: Exchange, *_: object) -> None:
        operation = {"responses": {"200": {"description": "OK"}}}
        paths = {
            path.removesuffix("/?"): {m.lower().replace("*", "post"): operation for m in methods}
            for path, methods in routes.paths().items()
        }
        about = {"title": "TorchServe APIs", "version": "0.12.0"}
        respond(exchange, {"openapi": "3.0.1", "info": about, "paths": paths})

    return handle

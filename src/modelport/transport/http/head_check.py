"""Check a request's key when its headers arrive, so that an unauthorized body is never kept."""

from collections.abc import Callable

from modelport.core.errors import ServingError
from modelport.transport.exchange import Application, Exchange
from modelport.transport.request_head import BodyUse, RequestHead


class HeadCheck(Exchange):
    """An exchange with no body, for an application that is a `Router` or leads to one.

    That runs the route's guard and not its handler. It either sets `body_use` on the head, or
    rejects the request, in the form of the route's dialect.
    """

    def __init__(self, application: Application, head: RequestHead) -> None:
        self.head = head.copy()
        self.head.body_use = BodyUse.DISCARD
        self.body, self.deadline, self.on_disconnect = b"", 0, None
        self.rejection: tuple[int, bytes, bytes] | None = None  # the arguments of `respond`
        application(self)
        self.on_disconnect = None
        self.body_use: BodyUse = self.head.body_use

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        if status >= 400:
            self.rejection = status, body, headers

    def begin(self, status: int, headers: bytes) -> None:
        raise NotImplementedError("no handler runs in a check")

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        raise NotImplementedError("no handler runs in a check")

    def end(self) -> None:
        raise NotImplementedError("no handler runs in a check")

    def abort(self, error: ServingError) -> None:
        raise NotImplementedError("no handler runs in a check")

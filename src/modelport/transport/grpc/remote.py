"""A gRPC call whose connection another process holds."""

from collections import deque
from collections.abc import Callable

from modelport.core.errors import ServingError
from modelport.transport.grpc import status
from modelport.transport.grpc.call import Call
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http2.headers import Headers


class RemoteCall(Call):
    """It has no stream. What a service does is passed on; `act` and below are the caller's."""

    def __init__(
        self,
        methods: GrpcRouter,
        headers: Headers,
        deadline: int,
        pass_on: Callable[..., object],
        forget: Callable[[], object],
    ) -> None:
        """`pass_on` gets a method's name and arguments. `forget` is called once it is over."""
        self._methods, self.headers, self.deadline = methods, headers, deadline
        self._pass_on, self._forget = pass_on, forget
        self.on_disconnect = self._handler = None
        self.ended = self.paused = False
        self.backlog = 0
        self._unheard: deque[bytes | None] = deque()  # None is the caller's end
        self._untaken: deque[tuple[int, Callable[[], None] | None]] = deque()

    def over_limit(self) -> str:
        return ""

    def reply(self, message: bytes) -> None:
        self._tell("reply", message)
        self._finish(well=True)

    def send(self, message: bytes, taken: Callable[[], None] | None = None) -> None:
        self.backlog += len(message)
        self._untaken.append((len(message), taken))
        self._tell("send", message)

    def end(self, error: ServingError | None = None) -> None:
        why = (error.message, status.number_of(error), error.retry_after) if error else ()
        self._tell("end", *why)
        self._finish(well=error is None)

    def pause(self) -> None:
        self.paused = True
        self._tell("pause")

    def resume(self) -> None:
        self.paused = False
        self._tell("resume")
        try:
            self._hear_more()
        except Exception as error:
            self._methods.fail(self, error)

    def act(self, action: str, *arguments: object) -> None:
        """One of the methods below, by its name. Whatever it raises ends the call."""
        try:
            if not self.ended:
                getattr(self, action)(*arguments)
        except Exception as error:
            self._methods.fail(self, error)

    def begin(self, message: bytes | None) -> None:
        self._handler = self._methods.open(self)
        if message is not None:
            self._methods.serve(self, message)

    def said(self, message: bytes | None) -> None:
        self._unheard.append(message)
        self._hear_more()

    def taken(self) -> None:
        size, taken = self._untaken.popleft()
        self.backlog -= size
        if taken is not None:
            taken()

    def on_reset(self) -> None:
        self._finish(well=False)

    def _hear_more(self) -> None:
        while self._unheard and self._handler is not None and not self.paused:
            if (message := self._unheard.popleft()) is None:
                self._handler.on_half_close()
            else:
                self._methods.record(self, message)
                self._handler.on_message(message)

    def _tell(self, *action: object) -> None:
        if not self.ended:
            self._pass_on(*action)

    def _finish(self, well: bool) -> None:
        if not self.ended:
            on_leave, self.on_disconnect, self._handler, self.ended = (
                self.on_disconnect,
                None,
                None,
                True,
            )
            self._forget()
            if on_leave is not None and not well:
                on_leave()

"""A gRPC call that a front leaves to the main process. Both ends are here."""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from modelport.app.fronts.channel import Channel
from modelport.core.errors import ServingError
from modelport.transport.grpc import status
from modelport.transport.grpc.call import Call, Conversation
from modelport.transport.grpc.methods import Methods
from modelport.transport.http2.headers import Headers


class CallSender:
    """In the front."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[int, Call] = {}
        channel.on("call", self._act)

    def send(self, call: Call, message: bytes) -> None:
        self._begin(call, message)

    def converse(self, call: Call) -> Conversation:
        return _Interpreter(call, partial(self._channel.send, "caller", self._begin(call, None)))

    def _begin(self, call: Call, message: bytes | None) -> int:
        key = next(self._channel.keys)
        self._open[key], call.on_leave = call, partial(self._left, key)
        self._channel.send("new call", key, call.headers, call.deadline, message)
        return key

    def _left(self, key: int) -> None:
        if self._open.pop(key, None) is not None:
            self._channel.send("caller", key, "left")

    def _act(self, key: int, action: str, *arguments: Any) -> None:
        if (call := self._open.get(key)) is None:
            return
        if action in ("reply", "end"):
            del self._open[key]
        if action == "send":
            call.send(arguments[0], partial(self._channel.send, "caller", key, "taken"))
        elif action == "end" and arguments:
            call.end(status.StatusError(*arguments))
        else:
            getattr(call, action)(*arguments)


class _Interpreter(Conversation):
    def __init__(self, call: Call, tell: Callable[..., None]) -> None:
        super().__init__(call)
        self._tell = tell
        self._heard_all = False

    def hear(self, message: bytes) -> None:
        self._tell("said", message)

    def hear_end(self) -> None:
        if not self._heard_all:
            self._heard_all = True
            self._tell("said", None)

    def wind_down(self) -> None:
        self._tell("wind_down")


class CallReceiver:
    """In the main process, for one front."""

    def __init__(self, channel: Channel, methods: Methods) -> None:
        self.channel, self.methods = channel, methods
        self.open: dict[int, _Distant] = {}
        channel.on("new call", self._begin)
        channel.on("caller", self._act)
        channel.on_close(self._all_left)

    def _begin(self, key: int, headers: Headers, deadline: int, message: bytes | None) -> None:
        self.open[key] = _Distant(self, key, headers, deadline)
        self._act(key, "begin", message)

    def _act(self, key: int, action: str, *arguments: object) -> None:
        if (call := self.open.get(key)) is not None:
            try:
                getattr(call, action)(*arguments)
            except Exception as error:
                self.methods.fail(cast(Call, call), error)

    def _all_left(self) -> None:
        for key in list(self.open):
            self._act(key, "left")


class _Distant:
    """All that a service uses of a `Call`, and below that, what its caller does."""

    connection = SimpleNamespace(surplus="")  # which the front has seen to

    def __init__(self, receiver: CallReceiver, key: int, headers: Headers, deadline: int) -> None:
        self._receiver, self._key = receiver, key
        self.headers, self.deadline = headers, deadline
        self.on_leave: Callable[[], None] | None = None
        self.over = self.paused = False
        self.backlog = 0
        self._conversation: Conversation | None = None
        self._unheard = deque[bytes | None]()  # None is the caller's end
        self._untaken = deque[tuple[int, Callable[[], None] | None]]()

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
            self._hear()
        except Exception as error:
            self._receiver.methods.fail(cast(Call, self), error)

    def begin(self, message: bytes | None) -> None:
        self._conversation = self._receiver.methods.open(cast(Call, self))
        if message is not None:
            self._receiver.methods.serve(cast(Call, self), message)

    def said(self, message: bytes | None) -> None:
        self._unheard.append(message)
        self._hear()

    def taken(self) -> None:
        size, taken = self._untaken.popleft()
        self.backlog -= size
        if taken is not None:
            taken()

    def wind_down(self) -> None:
        if self._conversation is not None:
            self._conversation.wind_down()

    def left(self) -> None:
        self._finish(well=False)

    def _hear(self) -> None:
        while self._unheard and self._conversation is not None and not self.paused:
            if (message := self._unheard.popleft()) is None:
                self._conversation.hear_end()
            else:
                self._receiver.methods.record(cast(Call, self), message)
                self._conversation.hear(message)

    def _tell(self, *action: object) -> None:
        if not self.over:
            self._receiver.channel.send("call", self._key, *action)

    def _finish(self, well: bool) -> None:
        if not self.over:
            on_leave, self.on_leave, self._conversation, self.over = self.on_leave, None, None, True
            del self._receiver.open[self._key]
            if on_leave is not None and not well:
                on_leave()

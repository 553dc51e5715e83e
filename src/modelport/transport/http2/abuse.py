"""Hold an HTTP/2 client to its limits over time: resets, and streams that stall."""

from collections.abc import Iterable
from time import monotonic

from modelport.transport import connections
from modelport.transport.connections import ConnectionManager, StallDetector
from modelport.transport.http2.frames import CANCEL, ENHANCE_YOUR_CALM, ProtocolError
from modelport.transport.http2.stream import Http2Stream
from modelport.transport.limits import RESET_SECONDS


class AbuseGuard:
    """The policy that ends a connection that resets too many streams, and streams that stall."""

    def __init__(self, manager: ConnectionManager) -> None:
        self._manager = manager
        self._limits = manager.limits
        self._counting_since = monotonic()
        self._detectors: dict[tuple[int, bool], StallDetector] = {}  # by stream and direction

    def check_resets(self, resets: int) -> bool:
        """Raise if there were too many, since the limit on open streams does not bound them.

        Returns whether the count starts again.
        """
        now, limit = monotonic(), self._limits.max_stream_resets
        if resets > limit:
            message = f"over {limit} streams were reset in {RESET_SECONDS} s (--max-stream-resets)"
            self._manager.warn(f"A client is disconnected, as {message}")
            raise ProtocolError(message, ENHANCE_YOUR_CALM)
        if is_over := now - self._counting_since > RESET_SECONDS:
            self._counting_since = now
        return is_over

    def check_stalled(self, streams: Iterable[Http2Stream], received: int, now: float) -> None:
        """End stalled streams. They share a socket, so all that was `received` on it counts."""
        before, self._detectors, timeout = self._detectors, {}, self._limits.stall_timeout
        for stream in list(streams):
            if not (stream.backlog or stream.awaited):
                continue
            key = stream.id, bool(stream.backlog)
            detector = self._detectors[key] = before.get(key) or StallDetector()
            if stream.backlog:
                if detector.has_stalled(stream.sent, 1, now, timeout):
                    self._manager.warn(connections.NOT_READ)
                    stream.reset(CANCEL)
            else:
                progress = received + stream.messages_received * connections.COMPLETED
                if detector.has_stalled(progress, connections.MIN_RATE * timeout, now, timeout):
                    stream.on_stall(connections.too_slow(timeout))

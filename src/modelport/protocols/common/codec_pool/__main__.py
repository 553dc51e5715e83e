"""A helper: call each function that the server sends, until it closes the socket."""

import contextlib
import signal
import socket
import sys
import traceback

from modelport.core.errors import ServingError
from modelport.protocols.common.codec_pool import wire


def _outcome(link: socket.socket) -> tuple[str, object]:
    function, arguments = wire.receive(link)
    try:
        return "value", function(*arguments)
    except ServingError as error:
        return "refusal", (error.message, error.code, error.status)
    except Exception:
        return "fault", traceback.format_exc()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # the server drains first
        signal.signal(number, signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as own, contextlib.suppress(EOFError, OSError):
        while True:
            wire.send(own, _outcome(own))

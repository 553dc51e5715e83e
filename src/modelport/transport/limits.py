"""The limits that a port sets on its clients."""

from dataclasses import dataclass

RESET_SECONDS = 10


@dataclass(frozen=True)
class ConnectionLimits:
    """The limits on one port's connections. Each field is a flag."""

    max_header_size: int = 64 << 10
    max_body_memory: int | None = None  # of all ports together; None leaves it to the server
    max_connections: int = 20_000
    max_pipelined_requests: int = 4096
    max_streams: int = 10_000
    max_stream_resets: int = 20_000  # in RESET_SECONDS
    stall_timeout: float = 60
    keep_alive: float = 120  # longer than a load balancer keeps an idle connection

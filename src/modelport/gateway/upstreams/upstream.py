"""A server behind the gateway: how its requests are built, and how its errors are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

import modelport
from modelport.codecs.openai import APIS, Api
from modelport.gateway.settings import OpenAIRoute, Route
from modelport.gateway.upstreams import failures, redaction
from modelport.gateway.upstreams.failures import UpstreamFailure
from modelport.transport.client.connect import origin_of
from modelport.transport.client.pool import ConnectionPool, ConnectionPools
from modelport.transport.exchange import header_lines

COMMON_HEADERS = {"user-agent": f"modelport/{modelport.__version__}", "accept-encoding": "identity"}
# From a stream's bytes as they arrive, to the model's own. An UpstreamFailure is the last item.
Unframe = Callable[[bytes], Iterable[bytes | UpstreamFailure]]


class Upstream(ABC):
    """The server of one route, with its state in the balancer."""

    def __init__(self, route: Route, label: str, pool: ConnectionPool) -> None:
        self.route = route
        self.label = label  # for the log and the metrics
        self.pool = pool
        # These belong to the balancer.
        self.weight = route.weight
        self.credit = 0.0
        self.busy = 0
        self.cool_until = 0.0  # 0 unless its last try failed

    @abstractmethod
    def message(self, api: Api, body: bytes, stream: bool) -> bytes | UpstreamFailure:
        """Build the whole HTTP request. Nothing of the client's is in it but the body."""

    @abstractmethod
    def classify(self, status: int, headers: dict[bytes, bytes], body: bytes) -> UpstreamFailure:
        """Classify a response that is no success."""

    @abstractmethod
    def redact(self, text: bytes) -> bytes:
        """Remove the credentials that the gateway has sent from an error of this upstream's."""

    def unframe(self) -> Unframe:
        return lambda data: (data,)


class OpenAIUpstream(Upstream):
    """A server of OpenAI's API."""

    def __init__(self, route: OpenAIRoute, pools: ConnectionPools) -> None:
        url = urlsplit(route.base)
        base, query = url.path.rstrip("/"), url.query and f"?{url.query}"
        super().__init__(route, url.netloc + base, pools.to(origin_of(url)))
        defaults = {"host": url.netloc, "content-type": "application/json", **COMMON_HEADERS}
        self._redactor = redaction.Redactor(redaction.secrets_of(route))
        lines = header_lines(defaults | dict(route.headers))
        self._heads = {
            api.path: f"POST {base}{api.path}{query} HTTP/1.1\r\n".encode() + lines for api in APIS
        }

    def message(self, api: Api, body: bytes, stream: bool) -> bytes:
        return b"%bcontent-length: %d\r\n\r\n%b" % (self._heads[api.path], len(body), body)

    def classify(self, status: int, headers: dict[bytes, bytes], body: bytes) -> UpstreamFailure:
        return failures.by_status(status, self.redact(body), headers.get(b"retry-after", b""))

    def redact(self, text: bytes) -> bytes:
        return self._redactor(text)

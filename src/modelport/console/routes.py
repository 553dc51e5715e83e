"""The console's files, and the two routes that it reads."""

from functools import cache, partial
from pathlib import Path

from modelport.console import state
from modelport.core.errors import ServingError
from modelport.engine.engine import Engine
from modelport.transport.auth.policy import AccessPolicy, Area, Effect
from modelport.transport.exchange import Exchange, NoRouteError, respond_json
from modelport.transport.http.router import Router

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Even if a model's text got into the page as markup, it could run nothing and reach nobody.
_HEADERS = (
    b"Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; "
    b"connect-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'\r\nX-Content-Type-Options: nosniff\r\nCache-Control: no-cache\r\n"
)


def add_routes(routes: Router, access: AccessPolicy, engine: Engine) -> None:
    """Add the routes. The files need no key: they hold no data, and a browser has none yet."""

    def may(area: Area, exchange: Exchange) -> bool:
        try:
            if guard := access.guard(area, Effect.RUNS_CODE):
                guard(exchange.head.headers, exchange)
        except ServingError:
            return False
        return True

    def overview(exchange: Exchange) -> None:
        manages, reads_log = may(Area.MODEL_REPOSITORY, exchange), may(Area.LOGGING, exchange)
        respond_json(exchange, state.overview(engine, manages, reads_log))

    def card(exchange: Exchange, name: str) -> None:
        respond_json(exchange, state.card(engine.model(name, None).spec))

    # It is relative, since the app may be mounted anywhere.
    routes.add("GET", "/ui", lambda e: e.respond(307, b"", b"Location: ui/\r\n"), Area.HEALTH)
    routes.add("GET", "/ui/", partial(_send_file, name="index.html"), Area.HEALTH)
    routes.add("GET", "/ui/static/{name}", _send_file, Area.HEALTH)
    routes.add("GET", "/ui/state", overview, Area.STATISTICS)
    routes.add("GET", "/ui/models/{name}", card, Area.METADATA)


def _send_file(exchange: Exchange, name: str) -> None:
    if name not in _files():
        raise NoRouteError("Not Found: the console has no such file")
    content_type = f"Content-Type: {_TYPES[Path(name).suffix]}; charset=utf-8\r\n".encode()
    exchange.respond(200, _files()[name], content_type + _HEADERS)


@cache
def _files() -> dict[str, bytes]:
    paths = Path(__file__).with_name("static").iterdir()
    return {path.name: path.read_bytes() for path in paths if path.suffix in _TYPES}

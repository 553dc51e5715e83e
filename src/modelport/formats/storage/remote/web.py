"""`https://` and `http://`: a file, or a folder whose server shows its index as a page of links."""

import base64
import contextlib
from collections.abc import Iterator
from html.parser import HTMLParser
from http.client import HTTPException, HTTPResponse, InvalidURL, responses
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import BaseHandler, Request, build_opener

from modelport.core.errors import SetupError
from modelport.formats.storage import cache
from modelport.formats.storage.remote import signatures, store
from modelport.formats.storage.remote.store import Item, Listing, RemoteStore, UnreachableError

_PLAIN = "/%:@!$&'()*+,;="
_MAX_DEPTH = 16  # folders; a link to a parent folder would otherwise never end


class _NoConnectionError(UnreachableError):
    """A failure to connect, after which no other request would fare better."""


class _Login(BaseHandler):
    """A handler that adds credentials to each request for one origin, also after a redirect."""

    def __init__(self, url: str, login: str) -> None:
        self._origin = _origin(url)
        user, _, password = login.partition(":")
        self._header = f"Basic {base64.b64encode(unquote(f'{user}:{password}').encode()).decode()}"

    def http_request(self, request: Request) -> Request:
        if _origin(request.full_url) == self._origin:
            request.add_unredirected_header("Authorization", self._header)
        return request

    https_request = http_request


class WebStore(RemoteStore):
    """A file on a web server, or a folder that is listed by following its index pages."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        path, query = quote(parts.path, _PLAIN) or "/", quote(parts.query, _PLAIN + "?[]")
        parts = parts._replace(netloc=host, path=path, query=query)
        self._full_url = parts._replace(fragment="").geturl()
        self.url = parts._replace(query="", fragment="").geturl()
        self.scope = signatures.unsigned(query), login.partition(":")[0]
        self._opener = build_opener(*([_Login(self.url, login)] if login else []))
        self._addresses: dict[str, str] = {}

    def list(self) -> Listing:
        item, address = self._describe(self._full_url)
        if urlsplit(address).path.endswith("/"):  # perhaps after a redirect
            folder, mark, query = address.partition("?")
            return Listing(dict(self._walk(folder, mark + query, "")))
        name = unquote(self.url.rpartition("/")[2])
        self._addresses[name] = self._full_url
        return Listing({name: item}, name)

    def read(self, path: str, item: Item) -> Iterator[bytes]:
        with self._open(self._addresses[path], "GET") as response:
            while chunk := response.read(store.CHUNK):
                yield chunk
            if response.length:  # `read` passes over a connection that closed early
                raise UnreachableError(f"the download of {self.url} was cut short")

    def _walk(self, address: str, query: str, prefix: str) -> Iterator[tuple[str, Item]]:
        """Yield all that is in a folder, to each address of which its `query` applies."""
        if prefix.count("/") > _MAX_DEPTH:
            raise SetupError(f"{self.url} has folders more than {_MAX_DEPTH} deep")
        page = _Links()
        with self._open(address + query, "GET") as response:
            page.feed(response.read().decode(errors="replace"))
        if prefix:
            yield prefix, Item(0, "folder")
        for link in dict.fromkeys(urljoin(address, href) for href in page.links):
            name = link.removeprefix(address)
            if name in (link, "") or set(name) & set("?#") or "/" in name[:-1]:
                continue  # it leads elsewhere, or sorts the page
            path = prefix + unquote(name)
            if name.endswith("/"):
                yield from self._walk(link, query, path)
            else:
                self._addresses[path] = link + query
                yield path, self._describe(link + query)[0]

    def _describe(self, address: str) -> tuple[Item, str]:
        """Return a file's item and final address. A signed URL allows only GET, so try that too."""
        try:
            return self._headers(address, "HEAD")
        except _NoConnectionError:
            raise
        except SetupError:
            return self._headers(address, "GET")

    def _headers(self, address: str, method: str) -> tuple[Item, str]:
        with self._open(address, method) as response:
            size = response.headers.get("Content-Length", "")
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            if tag and response.url != address:  # a tag holds for one resource only
                target = urlsplit(response.url)
                same_origin = _origin(response.url) == _origin(address)  # others add their tokens
                query = signatures.unsigned(target.query) if same_origin else ""
                tag += f" {cache.digest((target.path, query))}"
            return Item(int(size) if size.isdecimal() else -1, tag), response.url

    @contextlib.contextmanager
    def _open(self, address: str, method: str) -> Iterator[HTTPResponse]:
        shown = address.partition("?")[0]
        try:
            request = Request(address, method=method, headers={"User-Agent": "modelport"})
            with self._opener.open(request, timeout=store.TIMEOUT) as response:
                yield response
        except HTTPError as error:
            error.close()
            reason = f"HTTP {error.code} {responses.get(error.code, '')}".rstrip()
            raise store.failure(shown, error.code, reason) from None
        except (URLError, TimeoutError) as error:
            cause = getattr(error, "reason", error)
            raise _NoConnectionError(f"{shown} cannot be reached: {cause}") from None
        except (InvalidURL, ValueError):  # whose text may quote the query
            raise SetupError(f"{shown} is not a valid URL, or redirects to none") from None
        except (HTTPException, OSError) as error:
            raise store.failure(shown, None, error) from None


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return parts.scheme, parts.netloc.lower().removesuffix(default_port)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.links.append(href)

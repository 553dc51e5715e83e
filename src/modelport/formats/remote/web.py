"""`https://` and `http://`: a file, or a folder whose server shows its index as a page of links."""

import base64
import contextlib
from collections.abc import Iterator
from html.parser import HTMLParser
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import Request, urlopen

from modelport.core.errors import SetupError
from modelport.formats.remote import place
from modelport.formats.remote.place import Item, Listing, Place, UnreachableError

_DEEPEST = 16  # folders; a link to a parent folder would otherwise never end


class Web(Place):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self._login = base64.b64encode(unquote(login).encode()).decode()
        parts = parts._replace(netloc=host, path=quote(parts.path, "/%:@!$&'()*+,;=") or "/")
        self._whole = parts._replace(fragment="").geturl()
        self.url = parts._replace(query="", fragment="").geturl()
        self._addresses: dict[str, str] = {}

    def list(self) -> Listing:
        item, address = self._describe(self._whole)
        if urlsplit(address).path.endswith("/"):  # perhaps after a redirect
            return Listing(dict(self._walk(address.partition("?")[0], "")))
        name = unquote(self.url.rpartition("/")[2])
        self._addresses[name] = self._whole
        return Listing({name: item}, name)

    def read(self, path: str, item: Item) -> Iterator[bytes]:
        if path not in self._addresses:  # the listing is the cache's
            raise UnreachableError(
                f"{self.url} cannot be reached, and `{path}` is not in the cache"
            )
        with self._open(self._addresses[path], "GET") as response:
            while chunk := response.read(place.CHUNK):
                yield chunk
            if response.length:  # `read` passes over a connection that closed early
                raise SetupError(f"the download of {self.url} was cut short")

    def _walk(self, address: str, prefix: str) -> Iterator[tuple[str, Item]]:
        if prefix.count("/") > _DEEPEST:
            raise SetupError(f"{self.url} has folders more than {_DEEPEST} deep")
        page = _Links()
        with self._open(address, "GET") as response:
            page.feed(response.read().decode(errors="replace"))
        if prefix:
            yield prefix, Item(0, "folder")
        for link in dict.fromkeys(urljoin(address, href) for href in page.links):
            name = link.removeprefix(address)
            if name in (link, "") or set(name) & set("?#") or "/" in name[:-1]:
                continue  # it leads elsewhere, or sorts the page
            path = prefix + unquote(name)
            if name.endswith("/"):
                yield from self._walk(link, path)
            else:
                self._addresses[path] = link
                yield path, self._describe(link)[0]

    def _describe(self, address: str) -> tuple[Item, str]:
        """A signed URL is good for GET alone, so that is tried too; its body is left unread."""
        try:
            return self._headers(address, "HEAD")
        except UnreachableError:
            raise
        except SetupError:
            return self._headers(address, "GET")

    def _headers(self, address: str, method: str) -> tuple[Item, str]:
        with self._open(address, method) as response:
            size = response.headers.get("Content-Length", "")
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            return Item(int(size) if size.isdecimal() else -1, tag), response.url

    @contextlib.contextmanager
    def _open(self, address: str, method: str) -> Iterator[HTTPResponse]:
        shown = address.partition("?")[0]
        try:
            request = Request(address, method=method, headers={"User-Agent": "modelport"})
            if self._login and urlsplit(address)[:2] == urlsplit(self.url)[:2]:
                request.add_unredirected_header("Authorization", f"Basic {self._login}")
            with urlopen(request, timeout=place.TIMEOUT) as response:
                yield response
        except HTTPError as error:
            error.close()
            raise SetupError(f"{shown} cannot be read: HTTP {error.code} {error.reason}") from None
        except URLError as error:
            raise UnreachableError(f"{shown} cannot be reached: {error.reason}") from None
        except (HTTPException, OSError, ValueError) as error:
            raise SetupError(f"{shown} cannot be read: {error}") from None


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.links.append(href)

"""`hf://OWNER/NAME[@REVISION][/PATH]`, on the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from modelport.core.errors import SetupError, clip
from modelport.formats.storage.remote import store
from modelport.formats.storage.remote.store import Item, Listing, RemoteStore

# The base classes of a failed connection in httpx, in requests and in the HubStore's own client.
_NO_RESPONSE = {"TransportError", "ConnectionError", "Timeout", "ChunkedEncodingError"}


class HubStore(RemoteStore):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            from huggingface_hub import HfFileSystem
        except ImportError:
            raise store.missing_extra(url, "huggingface-hub", "hf") from None
        self._files: Any = HfFileSystem(skip_instance_cache=True)
        self._folder, self.scope = self.url, (self._files.endpoint,)

    def list(self) -> Listing:
        with self._explained():
            self._files.invalidate_cache()
            top = self._files.info(self.url)
            if top["type"] != "file":
                return Listing(
                    _items(self._files.find(self.url, detail=True).values(), top["name"])
                )
            self._folder, _, name = self.url.rpartition("/")
            items = _items(self._files.ls(self._folder), top["name"].rpartition("/")[0])
            return Listing({k: v for k, v in items.items() if store.belongs_to(name, k)}, name)

    def read(self, path: str, item: Item) -> Iterator[bytes]:
        with self._explained(), self._files.open(f"{self._folder}/{path}", block_size=0) as file:
            while chunk := file.read(store.CHUNK):
                yield chunk

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """The library's errors are those of its HTTP client, which differs between versions."""
        try:
            yield
        except FileNotFoundError:
            raise SetupError(f"{self.url} does not exist, or needs a token in HF_TOKEN") from None
        except Exception as error:
            # A download is redirected to a signed URL, which the error may quote.
            reason = clip(re.sub(r"\?[^\s'\"]+", "", " ".join(str(error).split())), 300)
            status = getattr(getattr(error, "response", None), "status_code", 0)
            failed = _NO_RESPONSE & {kind.__name__ for kind in type(error).__mro__}
            raise store.failure(self.url, None if failed else status, reason) from None


def _items(found: Any, folder: str) -> dict[str, Item]:
    return {
        file["name"].removeprefix(f"{folder}/"): Item(file["size"], file["blob_id"])
        for file in found
        if file["type"] == "file"
    }

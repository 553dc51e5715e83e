"""`hf://OWNER/NAME[@REVISION][/PATH]`, on the Hugging Face Hub."""

import contextlib
from collections.abc import Iterator
from typing import Any

from modelport.core.errors import SetupError, clip
from modelport.formats.remote import place
from modelport.formats.remote.place import Item, Listing, Place, UnreachableError

_NO_ANSWER = ("ConnectError", "ConnectTimeout", "ConnectionError", "OfflineModeIsEnabled")


class Hub(Place):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            from huggingface_hub import HfFileSystem
        except ImportError:
            raise place.missing_extra(url, "huggingface-hub", "hf") from None
        self._files: Any = HfFileSystem(skip_instance_cache=True)
        self._folder = self.url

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
            return Listing({k: v for k, v in items.items() if place.belongs_to(name, k)}, name)

    def read(self, path: str, item: Item) -> Iterator[bytes]:
        with self._explained(), self._files.open(f"{self._folder}/{path}", block_size=0) as file:
            while chunk := file.read(place.CHUNK):
                yield chunk

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """The library's errors are those of its HTTP client, which differs between versions."""
        try:
            yield
        except FileNotFoundError:
            raise SetupError(f"{self.url} does not exist, or needs a token in HF_TOKEN") from None
        except Exception as error:
            reason = clip(" ".join(str(error).split()), 300)
            if type(error).__name__ in _NO_ANSWER:
                raise UnreachableError(f"{self.url} cannot be reached: {reason}") from None
            raise SetupError(f"{self.url} cannot be read: {reason}") from None


def _items(found: Any, folder: str) -> dict[str, Item]:
    return {
        file["name"].removeprefix(f"{folder}/"): Item(file["size"], file["blob_id"])
        for file in found
        if file["type"] == "file"
    }

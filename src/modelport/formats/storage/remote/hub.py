"""`hf://OWNER/NAME[@REVISION][/PATH]`, on the Hugging Face Hub."""

import contextlib
import errno
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from modelport.core.errors import SetupError, clip
from modelport.formats.storage import cache
from modelport.formats.storage.remote import store
from modelport.formats.storage.remote.store import Item, Listing, RemoteStore

_URL = re.compile(
    r"hf://(?:(model|dataset|space)s/)?([^/@]+/[^/@]+)"
    r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.+))?"
)
# The base classes of a failed connection in httpx, in requests and in the Hub's own client.
_NO_RESPONSE = {"TransportError", "ConnectionError", "Timeout", "ChunkedEncodingError"}
_NOT_FOUND = {"RepositoryNotFoundError", "RevisionNotFoundError", "EntryNotFoundError"}
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


class HubStore(RemoteStore):
    """A file or folder on the Hub, which `huggingface_hub` downloads into the user's Hub cache.

    A file comes from the commit that it was listed at, even if its branch has moved on since.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        if not (match := _URL.fullmatch(self.url)):
            raise SetupError(
                f"{url} is not a Hub address; expected hf://OWNER/NAME[@REVISION][/PATH]"
            )
        try:
            from huggingface_hub import HfApi, constants
        except ImportError:
            raise store.missing_extra(url, "huggingface-hub", "hf") from None
        self._type, self._repo, self._path = match[1] or "model", match[2], match[4] or ""
        self._revision = unquote(match[3] or "main")
        self._api, self._timeout = HfApi(), constants.HF_HUB_ETAG_TIMEOUT
        self._cached = Path(constants.HF_HUB_CACHE, f"{self._type}s--{match[2].replace('/', '--')}")
        self._origins: dict[tuple[str, Item], tuple[str, str]] = {}  # the commit, and the full path
        self.scope = (self._api.endpoint,)
        for name in ("huggingface_hub.file_download", "huggingface_hub.utils._http"):
            logging.getLogger(name).addFilter(_hide_queries)

    def list(self) -> Listing:
        with self._explained():
            commit = self._api.repo_info(
                self._repo, repo_type=self._type, revision=self._revision, timeout=self._timeout
            ).sha
            assert commit
            files = self._files(commit, self._path.rpartition("/")[0], False) if self._path else {}
            if self._path not in files:
                files = self._files(commit, self._path, True)
        return self._listing(commit, files)

    def list_offline(self) -> Listing | None:
        try:
            commit = (self._cached / "refs" / self._revision).read_text().strip()
        except OSError:
            commit = self._revision
        snapshot = self._cached / "snapshots" / commit
        files = {
            str(path.relative_to(snapshot)): Item(path.stat().st_size, commit)
            for path in filter(Path.is_file, snapshot.rglob("*"))
        }
        listing = self._listing(commit, files)
        return listing if listing.items else None

    def read(self, path: str, item: Item) -> Path:
        from huggingface_hub import hf_hub_download

        if (path, item) not in self._origins:  # it is from a listing that stood in during an outage
            raise store.failure(self.url, None, f"`{path}` has changed since it was listed")
        commit, name = self._origins[path, item]
        download = partial(hf_hub_download, self._repo, name, repo_type=self._type, revision=commit)
        with self._explained():
            try:
                file = download()
            except OSError as error:
                if error.errno not in _UNWRITABLE:  # as a container's home often is
                    raise
                file = download(cache_dir=cache.root() / "hub")
        if commit != self._revision:
            # Given a commit, the library does not note its branch, by which it is found offline.
            with contextlib.suppress(OSError):
                ref = self._cached / "refs" / self._revision
                ref.parent.mkdir(parents=True, exist_ok=True)
                if not ref.exists() or ref.read_text() != commit:
                    ref.write_text(commit)
        return Path(file).resolve()

    def _files(self, commit: str, folder: str, recursive: bool) -> dict[str, Item]:
        entries = self._api.list_repo_tree(
            self._repo, folder or None, recursive=recursive, repo_type=self._type, revision=commit
        )
        return {e.path: Item(e.size, e.blob_id) for e in entries if hasattr(e, "blob_id")}

    def _listing(self, commit: str, files: dict[str, Item]) -> Listing:
        """Return those of a commit's files that the URL names, and note where they are."""
        file = self._path.rpartition("/")[2] if self._path in files else None
        prefix = self._path.removesuffix(file) if file else f"{self._path}/".lstrip("/")
        items = {k.removeprefix(prefix): v for k, v in files.items() if k.startswith(prefix)}
        items = {k: v for k, v in items.items() if not file or store.belongs_to(file, k)}
        self._origins |= {(path, item): (commit, prefix + path) for path, item in items.items()}
        return Listing(items, file)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the library's errors into ours. Their classes differ between its versions."""
        try:
            yield
        except Exception as raised:
            is_wrapper = type(raised).__name__ == "LocalEntryNotFoundError"
            error = (raised.__cause__ or raised) if is_wrapper else raised
            classes = {base.__name__ for base in type(error).__mro__}
            if classes & _NOT_FOUND and "GatedRepoError" not in classes:
                message = f"{self.url} does not exist, or needs a token in HF_TOKEN"
                raise SetupError(message) from None
            reason = clip(_without_queries(" ".join(str(error).split())), 300)
            status = getattr(getattr(error, "response", None), "status_code", 0)
            is_cut = classes & _NO_RESPONSE or reason.startswith("Consistency check failed")
            raise store.failure(self.url, None if is_cut else status, reason) from None


def _without_queries(text: str) -> str:
    """Strip URLs' queries, since the library's errors and warnings quote signed ones."""
    return re.sub(r"\?[^\s'\"]+", "", text)


def _hide_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = _without_queries(record.getMessage()), ()
    return True

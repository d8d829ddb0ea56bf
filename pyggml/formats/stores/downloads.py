"""Download one file into the hub's cache, so that an interrupted download goes on where it stopped.

huggingface_hub deletes a partial file when its process is interrupted, and never reads one that is left. So for `pull`,
weights are first fetched here to where the library keeps its blobs. It then finds them there, and makes the links.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pyggml.errors import ModelError
from pyggml.formats import families
from pyggml.formats.gguf.skimming import SkimmedHeader, UnfinishedHeaderError
from pyggml.formats.stored import ModelFiles
from pyggml.formats.stores.hub_cache import repo_folder

N_TRIES = 4  # in a row that bring nothing new
PAUSE = 0.5  # seconds between them

_PARTIAL = ".pyggml.incomplete"
_FIRST_LOOK = 1 << 16  # the bytes after which a GGUF header is first tried, and again whenever they have doubled
_is_resumable = ContextVar("is_resumable", default=False)


@contextlib.contextmanager
def resumably() -> Iterator[None]:
    """Has weights come in one stream that can be resumed. The library's own way may use several, and be faster."""
    token = _is_resumable.set(True)
    try:
        yield
    finally:
        _is_resumable.reset(token)


def download(repo: str, name: str, revision: str, cache: Path | None = None) -> Path:
    """The file in the cache. What a `pull` has begun is resumed by any download."""
    from huggingface_hub import hf_hub_download

    root = repo_folder(repo, cache)
    is_weights = name.lower().endswith((".gguf", ".safetensors"))
    if is_weights and (_is_resumable.get() or any(root.glob(f"blobs/*{_PARTIAL}"))):
        _fetch_blob(repo, name, revision, root)
    return Path(hf_hub_download(repo, name, revision=revision, cache_dir=cache))


def _fetch_blob(repo: str, name: str, revision: str, root: Path) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    remote = get_hf_file_metadata(hf_hub_url(repo, name, revision=revision))
    etag = remote.etag or ""
    if not (re.fullmatch("[0-9a-f]{40,64}", etag) and remote.size and remote.commit_hash):
        return  # a mirror that does not say which bytes it has; the library may still manage
    blob = root / "blobs" / etag
    lock = root.parent / ".locks" / root.name / f"{etag}.lock"  # the library's own for this blob
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists() or (root / "snapshots" / remote.commit_hash / name).exists():
            return
        url = hf_hub_url(repo, name, revision=remote.commit_hash)
        transfer = _Transfer(url, name, blob.with_name(etag + _PARTIAL), remote.size)
        try:
            transfer.complete()
        except ModelError as error:  # it cannot be run
            transfer.path.unlink(missing_ok=True)
            raise ModelError(str(error).replace(str(transfer.path), f"{repo}/{name}")) from None
        transfer.verify(etag)
        transfer.path.replace(blob)


class _Transfer:
    """A file of `size` bytes on its way to `path`, which is named for its contents and may hold their start."""

    def __init__(self, url: str, name: str, path: Path, size: int) -> None:
        self.path = path
        self._url = url
        self._name = name
        self._size = size
        self._next_look = min(_FIRST_LOOK, size) if name.lower().endswith(".gguf") else None

    @property
    def _n_done(self) -> int:
        return self.path.stat().st_size

    def complete(self) -> None:
        """Fetches the rest, over as many connections as keep bringing more."""
        self.path.touch()
        n_free = shutil.disk_usage(self.path).free
        if (n_wanted := self._size - self._n_done) > n_free:
            raise OSError(f"{self.path.parent} has {n_free / 1e9:.1f} GB free, and needs {n_wanted / 1e9:.1f} GB")
        n_tries = 0
        most = self._n_done
        with self._bar() as show:
            while self._n_done < self._size:
                failure = self._try_the_rest(show)
                n_tries = 0 if self._n_done > most else n_tries + 1
                most = max(most, self._n_done)
                if n_tries == N_TRIES:
                    kept = f"{self._n_done:,} of {self._size:,} bytes are kept, so run the command again to go on"
                    raise OSError(f"the connection keeps failing; {kept} ({failure or 'it ended early'})")
                time.sleep(PAUSE if n_tries else 0)
        self._look_at_header()

    def verify(self, etag: str) -> None:
        """The hub names a large file by its SHA-256."""
        is_right = self._n_done == self._size
        if is_right and len(etag) == 64:
            with self.path.open("rb") as file:
                is_right = hashlib.file_digest(file, "sha256").hexdigest() == etag
        if not is_right:
            self.path.unlink()
            raise OSError(f"{self._name} came with the wrong checksum, and was deleted; run the command again")

    def _try_the_rest(self, show: Callable[[int], None]) -> Exception | None:
        """Gives the error that cut the connection, if any. A refusal by the hub or the disk is raised."""
        try:
            self._receive(show)
        except (ModelError, OSError):
            raise
        except Exception as error:  # of the HTTP library, which differs between versions of huggingface_hub
            return error
        return None

    def _receive(self, show: Callable[[int], None]) -> None:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        # On a redirect to another host, the client leaves out the token.
        headers = build_hf_headers() | {"Range": f"bytes={self._n_done}-", "Accept-Encoding": "identity"}
        options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with get_session().stream("GET", self._url, headers=headers, **options) as response:
            hf_raise_for_status(response)
            is_the_rest = response.status_code == 206  # a server may ignore the range, and send it all
            with self.path.open("ab" if is_the_rest else "wb") as file:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    show(file.tell())
                    if file.tell() > self._size:
                        return
                    if self._next_look is not None and file.tell() >= self._next_look:
                        file.flush()
                        self._look_at_header()

    def _look_at_header(self) -> None:
        """Refuses a GGUF file that cannot be run, as soon as its header has come."""
        if self._next_look is None:
            return
        try:
            header = SkimmedHeader(self.path)
            _check_family(ModelFiles(str(self.path), header.metadata, {}))
            header.check_types()
            self._next_look = None
        except UnfinishedHeaderError:
            self._next_look = 2 * self._n_done

    @contextlib.contextmanager
    def _bar(self) -> Iterator[Callable[[int], None]]:
        """Like the library's own, and hidden by the same settings. A log file gets it only now and then."""
        from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

        label = self._name if self._name.isprintable() else ascii(self._name)
        seconds = 0.1 if sys.stderr and sys.stderr.isatty() else 10
        options: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": seconds, "maxinterval": 60}
        bar = tqdm(desc=label[-40:], total=self._size, initial=self._n_done, **options)  # type: ignore[no-untyped-call]
        with bar:
            yield lambda n_done: bar.update(n_done - bar.n)


def _check_family(files: ModelFiles) -> None:
    if files.metadata.get("general.architecture") == "clip":
        families.tower_of(files)
    elif not files.metadata.get("split.no"):  # only the first part says what the model is
        families.architecture_of(files)

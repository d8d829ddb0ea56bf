"""An `LLM`'s prompt cache on disk: whose entries are whose, and when a request may use them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pyggml.formats import ModelFiles
from pyggml.kv.cells import Integers
from pyggml.kv.disk.folder import Folder, UnreadableError
from pyggml.kv.disk.prompts import SEGMENT, DiskPrompt, root_of
from pyggml.kv.sequence import CachedSequence
from pyggml.runtime.engine.request import Request
from pyggml.runtime.fingerprints import whole_digest
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.loaded import LoadedModel, files_of, tower_files_of

PROMPT_CACHE_BYTES = 16 << 30


class PromptCache:
    """The entries in a folder that are for this model on this decoder's kind of cache."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int, model: LoadedModel, decoder: Decoder) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"prompt_cache must name a folder, not {path!r:.40}")
        self._folder = Folder(path, max_bytes)
        self._model = model
        self._decoder = decoder
        weights = self._digest(files_of(model), model.fingerprint)
        self._root = root_of(decoder.store, f"{type(model.network).__qualname__} {weights}")

    def prepare(self, request: Request) -> None:
        """Does in the caller's thread what would hold up a step."""
        if request.spans:
            self._tower_salt  # noqa: B018

    def open(self, request: Request, sequence: CachedSequence, keys: Integers) -> DiskPrompt | None:
        """The disk's side of a prompt that the cache knows by `keys`, unless it is short."""
        decoder = self._decoder
        if len(keys) < SEGMENT:
            return None
        disk_keys = keys.copy()
        for span in request.spans:
            disk_keys[span.start : span.end] ^= self._tower_salt
        is_long = len(request.tokens) > decoder.store.size.short_length
        return DiskPrompt(self._folder, self._root, decoder.store, sequence.number, keys, disk_keys, is_long=is_long)

    def close(self) -> None:
        """Waits until all is written."""
        self._folder.close()

    @functools.cached_property
    def _tower_salt(self) -> int:
        """In memory a picture's keys go by samples of the tower's weights. On disk they go by all of them."""
        return int(self._digest(tower_files_of(self._model), self._model.tower_fingerprint)[:10], 16)

    def _digest(self, files: ModelFiles, sampled: str) -> str:
        """That of every byte of the weights. It is noted in the folder, for as long as their files stay as they are."""
        stamps = _stamps(files.paths)
        name = hashlib.sha256(f"{sampled} {stamps}".encode()).hexdigest()[:32] + ".weights"
        if stamps and name in self._folder.names():
            with contextlib.suppress(UnreadableError):
                (noted,) = self._folder.read(name, "digest")
                self._folder.touch([name])
                return str(noted)
        digest = whole_digest(files)
        if stamps:
            self._folder.write(name, {"digest": np.array(digest)})
        return digest


def _stamps(paths: Sequence[Path]) -> list[tuple[int, ...]]:
    """What changes when a file does. Nothing, if one has gone."""
    try:
        statuses = [path.stat() for path in paths]
    except OSError:
        return []
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]

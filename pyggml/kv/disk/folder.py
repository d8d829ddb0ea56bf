"""A folder of entries, which several processes may share. There is no index and no lock: a file is whole or absent.

An entry is NumPy's .npz, which has a checksum for each array. Its array `id` repeats the file's name, which starts with
the format's version. Files with other names are never touched.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import Error
from pyggml.system.atomic import replacing
from pyggml.system.forking import at_fork
from pyggml.system.pools import submit

PREFIX = "pyggml1-"
MAX_PENDING_BYTES = 1 << 30  # of copies that wait for a slow disk; no stream waits for it

_OF_ANY_VERSION = re.compile(r"pyggml\d+-[0-9a-f-]+\.\w+\.npz")
_LOG = logging.getLogger("pyggml")


class UnreadableError(Exception):
    """An entry has gone, or was damaged and has been removed."""


def prepared_folder(given: str | os.PathLike[str]) -> Path:
    """Makes the folder if need be, and refuses one that cannot hold a cache."""
    if not os.fspath(given):
        raise Error("the prompt cache's name is empty; name a folder")
    path = Path(given).expanduser().absolute()
    reason = None
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if path.is_file() else error.strerror
    if reason or not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        reason = reason or "permission denied"
        raise Error(f"cannot keep a prompt cache in {path}: {reason}; name a folder that you can write to")
    return path


class Folder:
    """Holds at most `max_bytes` of entries. Past that, those go that have been unused for longest."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        self.path = prepared_folder(path)
        self._max_bytes = max_bytes
        self._has_warned = False
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        """Forgets the writer's thread and its work, as a forked child must."""
        self._writer = ThreadPoolExecutor(1, "pyggml-prompt-cache")  # Python waits for it at exit
        self._pending: dict[str, int] = {}  # the size of each entry that has yet to be written

    @property
    def is_behind(self) -> bool:
        """Whether so much waits to be written that no more should be copied."""
        return sum(list(self._pending.values())) > MAX_PENDING_BYTES

    def is_pending(self, name: str) -> bool:
        """Whether the entry is about to be written."""
        return name in self._pending

    def names(self) -> list[str]:
        """Those of this version's entries."""
        try:
            files = os.listdir(self.path)
        except OSError:
            return []
        ours = [file for file in files if file.startswith(PREFIX) and _OF_ANY_VERSION.fullmatch(file)]
        return [file.removeprefix(PREFIX).removesuffix(".npz") for file in ours]

    def last_use(self, name: str) -> int:
        """In nanoseconds, or 0 if it has gone."""
        try:
            return self._file(name).stat().st_mtime_ns
        except OSError:
            return 0

    def read(self, name: str, *arrays: str) -> list[NDArray[Any]]:
        """These arrays of an entry."""
        try:
            with self._file(name).open("rb") as file, np.load(file) as entry:
                if entry["id"].item() != PREFIX + name:
                    raise ValueError("it is another entry")
                return [entry[array] for array in arrays]
        except Exception as error:  # damage shows as any of a dozen kinds
            raise self.discard(name, error) from error

    def read_each(self, names: Sequence[str], *arrays: str) -> Iterator[list[NDArray[Any]]]:
        """As `read`, for one entry after another. The next is read and checked while the caller works on one."""
        with ThreadPoolExecutor(1) as reader:
            readings = (submit(reader, self.read, name, *arrays) for name in names)
            for reading, _ in itertools.pairwise(itertools.chain(readings, [None])):
                assert reading
                yield reading.result()

    def discard(self, name: str, reason: object) -> UnreadableError:
        """Removes an entry that cannot be used, and gives the error to raise."""
        _LOG.info("%s is left out of the prompt cache: %s", self._file(name), reason)
        with contextlib.suppress(OSError):
            self._file(name).unlink()
        return UnreadableError(name)

    def write(self, name: str, arrays: Mapping[str, NDArray[Any]], needs: Sequence[str] = ()) -> None:
        """Returns at once. The entry is of no use without those that it `needs`, each of which needs those before."""
        self._pending[name] = sum(array.nbytes for array in arrays.values())
        submit(self._writer, self._write, name, arrays, needs)

    def touch(self, names: Sequence[str]) -> None:
        """Notes that these entries, each of which needs those before, are in use."""
        submit(self._writer, self._touch, names)

    def close(self) -> None:
        """Waits until all is written."""
        self._writer.shutdown()

    def _file(self, name: str) -> Path:
        return self.path / f"{PREFIX}{name}.npz"

    # The rest runs in the writer's thread.

    def _write(self, name: str, arrays: Mapping[str, Any], needs: Sequence[str]) -> None:
        try:
            if self._pending.get(name, 0) <= self._max_bytes:
                self.path.mkdir(0o700, parents=True, exist_ok=True)  # deleting it is how users clear the cache
                with replacing(self._file(name), private=True) as draft, draft.open("wb") as file:
                    np.savez(file, id=PREFIX + name, **arrays)
                self._touch([*needs, name])
                self._trim()
        except OSError as error:
            level = logging.DEBUG if self._has_warned else logging.WARNING
            _LOG.log(level, "The prompt cache in %s cannot be written: %s", self.path, error.strerror or error)
            self._has_warned = True
        finally:
            self._pending.pop(name, None)

    def _touch(self, names: Sequence[str]) -> None:
        """Each is made a little older than those that it needs, so that a prompt goes from its end."""
        now = time.time_ns()
        for depth, name in enumerate(names):
            with contextlib.suppress(OSError):
                os.utime(self._file(name), ns=(now - 1000 * depth, now - 1000 * depth))

    def _trim(self) -> None:
        files = []
        for file in os.listdir(self.path):
            if _OF_ANY_VERSION.fullmatch(file):
                with contextlib.suppress(OSError):  # another process may be trimming too
                    status = (self.path / file).stat()
                    files.append((status.st_mtime_ns, status.st_size, file))
        total = 0
        for _, size, file in sorted(files, reverse=True):
            total += size
            if total > self._max_bytes:
                with contextlib.suppress(OSError):
                    (self.path / file).unlink()


def _reset_all() -> None:
    for folder in _all:
        folder.reset()


_all = weakref.WeakSet[Folder]()
at_fork(after_in_child=_reset_all)

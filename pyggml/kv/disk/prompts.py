"""Prompts on disk, as chains of segments. What prompts share is stored once, and a chat's next turn only adds to it.

A prompt of 600 tokens, on a model with recurrent layers, may have these entries:

    root-256-a.rows    tokens 0 to 256     `root` is a hash of the model and the cache's layout, and
    a-256-b.rows       256 to 512          each further hash is of the one before it and of the entry's tokens
    b-88-c.rows        512 to 600
    b-87-d.state       the state after 599 tokens

A segment has its `keys`, and for each window `w` (or 0) the `w.positions` that were still held and their `w.rows`.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ContextFullError
from pyggml.kv import reuse, transfer
from pyggml.kv.cells import Integers
from pyggml.kv.disk.folder import Folder, UnreadableError
from pyggml.kv.prefixes import common_length
from pyggml.kv.store import Store

SEGMENT = 256  # tokens. A prompt is written once it has this many that the disk lacks.
MIN_READ = 16  # fewer tokens are not worth a file
MAX_COMPARED = 8  # of the segments that turn off at one point, the latest are opened to see how far they agree

_NAME = re.compile(r"(?P<parent>[0-9a-f]+)-(?P<n>\d{1,3})-[0-9a-f]+\.(?P<kind>rows|state)")


class Found(NamedTuple):
    """The segments that hold a prompt's first `n_common` tokens, and the states among those by their length."""

    segments: list[str]
    n_common: int
    states: dict[int, str]


def root_of(store: Store, model: str) -> str:
    """The start of all chains that this model, given by a digest, can use in such a cache."""
    state_bytes = store.states.slot_bytes if store.states else 0
    layout = f"{model} {store.size.type_k} {store.size.type_v} {transfer.row_bytes(store)} {state_bytes}"
    return _hashed(layout.encode())


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class DiskPrompt:
    """One sequence's dealings with the folder. The store knows its prompt by `keys`, and the disk by `disk_keys`."""

    def __init__(
        self, folder: Folder, root: str, store: Store, seq: int, keys: Integers, disk_keys: Integers, *, is_long: bool
    ) -> None:
        self._folder = folder
        self._store = store
        self._seq = seq
        self._keys = keys
        self._disk_keys = disk_keys.astype("<i8")
        self._is_long = is_long
        self._parents = [root]  # the hash that each segment starts from
        for end in range(SEGMENT, len(keys), SEGMENT):
            self._parents.append(self._hash(end))
        self._n_written = len(keys)  # the tokens that need no writing

    def _hash(self, end: int) -> str:
        index = (end - 1) // SEGMENT
        return _hashed(self._parents[index].encode() + self._disk_keys[index * SEGMENT : end].tobytes())

    def _name(self, end: int, kind: str) -> str:
        """That of the entry which ends after so many of the prompt's tokens."""
        index = (end - 1) // SEGMENT
        return f"{self._parents[index]}-{end - index * SEGMENT}-{self._hash(end)}.{kind}"

    # Reading

    def restore(self, limit: int) -> int:
        """Extends the sequence as far towards `limit` as the disk can. Gives how many tokens are there in common."""
        names = set(self._folder.names())
        while True:
            try:
                found = self._find(names)
                lengths = self._resumable_lengths(found)
                self._load(found, int(lengths[lengths <= limit][-1]))
                break
            except UnreadableError as error:
                names.remove(str(error))
        self._folder.touch(found.segments)
        is_worth_writing = len(self._keys) - lengths[-1] >= SEGMENT
        self._n_written = int(lengths[-1]) if is_worth_writing else len(self._keys)
        return found.n_common

    def _find(self, names: Collection[str]) -> Found:
        children: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)  # by parent and kind: each one's tokens
        for name in names:
            if (match := _NAME.fullmatch(name)) and 0 < int(match["n"]) <= SEGMENT:
                children[match["parent"], match["kind"]][name] = int(match["n"])

        segments = []
        states = {}
        n_common = 0
        for parent in self._parents:
            start = n_common
            segment, n_common = self._best_segment(start, children[parent, "rows"])
            if not segment:
                break
            segments.append(segment)
            for name, n in children[parent, "state"].items():
                if start + n <= n_common and name == self._name(start + n, "state"):
                    states[start + n] = name
            if n_common < start + SEGMENT:
                break
        return Found(segments, n_common, states)

    def _best_segment(self, start: int, sizes: dict[str, int]) -> tuple[str, int]:
        """Of the segments from `start` on, the one that agrees longest with the prompt, and where that ends."""
        own = self._disk_keys[start : start + SEGMENT]
        if (whole := self._name(start + len(own), "rows")) in sizes:
            return whole, start + len(own)
        agreeing = {name: n for name, n in sizes.items() if n < len(own) and name == self._name(start + n, "rows")}
        for name in sorted(sizes, key=self._folder.last_use)[-MAX_COMPARED:]:
            (keys,) = self._folder.read(name, "keys")
            agreeing[name] = common_length(keys, own)
        n, name = max([(0, ""), *((n, name) for name, n in agreeing.items() if n)])
        return name, start + n

    def _resumable_lengths(self, found: Found) -> Integers:
        """The lengths at which the windows are whole and there is a state, from 0 up."""
        store = self._store
        lengths = np.array([0, *sorted(found.states)]) if store.states else np.arange(found.n_common + 1)
        for window, table in store.tables.items():
            if window and found.segments:
                held = np.concatenate([self._folder.read(name, f"{window}.positions")[0] for name in found.segments])
                firsts = transfer.first_needed(store, table, lengths)
                n_held = np.searchsorted(held, lengths) - np.searchsorted(held, firsts)
                lengths = lengths[n_held == lengths - firsts]
        return lengths

    def _load(self, found: Found, length: int) -> None:
        store = self._store
        if length < store.full.next_position(self._seq) + MIN_READ:
            return
        row_bytes = transfer.row_bytes(store)

        def read(window: int | None, first: int) -> Iterator[transfer.Rows]:
            names = found.segments[first // SEGMENT : (length - 1) // SEGMENT + 1]
            pieces = self._folder.read_each(names, f"{window or 0}.positions", f"{window or 0}.rows")
            for name, (positions, data) in zip(names, pieces, strict=True):
                if data.shape != (len(positions), row_bytes[window]) or data.dtype != np.uint8:
                    raise self._folder.discard(name, "its rows have the wrong size")
                yield transfer.Rows(positions, data)

        state = self._read_state(found.states[length]) if store.states else None
        # Either way the tokens are computed. Rows go missing if another process replaces a segment meanwhile.
        with contextlib.suppress(ContextFullError, transfer.MissingRowsError):
            transfer.import_rows(store, self._seq, self._keys[:length], read, state, is_long=self._is_long)
        if state is not None:
            self._folder.touch([found.states[length]])

    def _read_state(self, name: str) -> NDArray[np.float32]:
        assert self._store.states
        (state,) = self._folder.read(name, "state")
        if state.shape != (self._store.states.slot_bytes // 4,) or state.dtype != np.float32:
            raise self._folder.discard(name, "its state has the wrong size")
        return state

    # Writing

    def save(self, marks: Collection[int], *, ending: bool) -> None:
        """Copies out the segments that are complete, and the states at `marks`. When `ending`, a part of one too."""
        if self._n_written == len(self._keys):
            return
        store = self._store
        n_done = min(store.full.next_position(self._seq), len(self._keys))
        if n_done < len(self._keys) and ending:
            marks = {*marks, n_done}
        elif n_done < len(self._keys):
            n_done -= n_done % SEGMENT
        if n_done <= self._n_written or n_done < SEGMENT:
            return
        if not np.array_equal(reuse.keys_of(store, self._seq)[:n_done], self._keys[:n_done]):
            return  # a hook or an intervention has been at its cells
        first = self._n_written - self._n_written % SEGMENT
        needs = [self._name(end, "rows") for end in range(SEGMENT, first + 1, SEGMENT)]
        for start in range(first, n_done, SEGMENT):
            if self._folder.is_behind:
                return
            end = min(start + SEGMENT, n_done)
            needs = [*needs, self._save_segment(start, end, needs)]
            for mark in sorted(marks):
                if max(start, self._n_written) < mark <= end:
                    self._save_state(mark, needs)
            self._n_written = end

    def _save_segment(self, start: int, end: int, needs: list[str]) -> str:
        name = self._name(end, "rows")
        if not self._folder.is_pending(name):
            arrays: dict[str, NDArray[np.generic]] = {"keys": self._disk_keys[start:end]}
            for window, rows in transfer.export_rows(self._store, self._seq, start, end).items():
                arrays |= {f"{window or 0}.positions": rows.positions, f"{window or 0}.rows": rows.data}
            self._folder.write(name, arrays, needs)
        return name

    def _save_state(self, length: int, needs: list[str]) -> None:
        name = self._name(length, "state")
        if self._folder.is_pending(name):
            return
        if (state := transfer.export_state(self._store, self._seq, length)) is not None:
            self._folder.write(name, {"state": state}, needs)

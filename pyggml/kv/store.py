"""All the cells and buffers of a context, and the changes that keep them consistent.

`full` has a cell for every token. Layers with a window have a smaller table of their own, which recycles old cells.
Every change keeps this true: each sequence still has all the window cells that its next token will see.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pyggml.errors import ContextFullError, Error, ModelError
from pyggml.graph.graph import Graph
from pyggml.graph.leaves import tensor
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import Type
from pyggml.kv.buffers import CacheLayout, LayerBuffers, cell_bytes
from pyggml.kv.cells import NO_TOKEN, CellTable, Integers
from pyggml.kv.prefixes import PrefixTree

MAX_POSITION = 1 << 30
FIRST_OWN_SEQUENCE = 1 << 32  # the runtime numbers its own sequences from here, out of the way of callers' numbers
MAX_STORED_PREFIXES = 1024


@dataclass(frozen=True, kw_only=True)
class CacheSize:
    """The options that decide how much memory a cache takes."""

    n_ctx: int
    n_ubatch: int
    n_seq_max: int
    type_k: Type
    type_v: Type
    swa_full: bool

    def n_cells(self, window: int | None) -> int:
        """The cells of a layer with this window."""
        return min(self.n_ctx, window * self.n_seq_max + self.n_ubatch) if window and not self.swa_full else self.n_ctx

    def bytes(self, layouts: Sequence[CacheLayout]) -> tuple[int, int]:
        """The bytes of K and of V in all these layers."""
        sizes = [(self.n_cells(layout.window), *cell_bytes(layout, self.type_k, self.type_v)) for layout in layouts]
        return sum(n * k for n, k, _ in sizes), sum(n * v for n, _, v in sizes)


class Store:
    """The state behind a `Cache`. Its methods trust their arguments, and expect the caller to hold `lock`."""

    def __init__(self, layouts: Sequence[CacheLayout], size: CacheSize, *, n_pad: int, flash_attn: bool) -> None:
        self.size, self.n_pad = size, n_pad
        self.layers = [
            LayerBuffers(layout, size.n_cells(layout.window), size.type_k, size.type_v, v_transposed=not flash_attn)
            for layout in layouts
        ]
        windows = dict.fromkeys([None, *(layout.window for layout in layouts)])
        self.tables = {window: CellTable(size.n_cells(window), window) for window in windows}
        self.full = self.tables[None]
        self.recycling = self._small_tables()  # the tables that may lack old cells; a restored state can add to them
        self.prefixes = PrefixTree()  # sequences that are kept for reuse, and evicted when their cells are needed
        self.lock = threading.RLock()
        self.closed = False
        self._numbers = itertools.count(FIRST_OWN_SEQUENCE)

    def _small_tables(self) -> list[CellTable]:
        return [table for table in self.tables.values() if table.size < self.size.n_ctx]

    def check_open(self) -> None:
        """Raises if the context was closed."""
        if self.closed:
            raise Error("this context is closed; make a new one")

    def close(self) -> None:
        """Lets the buffers go."""
        self.layers, self.closed = [], True
        self.clear()

    def new_sequence(self) -> int:
        """A number that no sequence has had."""
        return next(self._numbers)

    def next_positions(self) -> dict[int, int]:
        """Where each sequence's next token goes."""
        return {seq: self.full.next_position(seq) for seq in self.full.sequences}

    def n_available(self) -> int:
        """The cells that are free, or would be if all stored prefixes were evicted."""
        live = np.zeros(self.full.size, np.bool_)
        for seq in self.full.sequences.keys() - self.prefixes.stored.keys():
            live[self.full.cells(seq)] = True
        return self.full.size - int(np.count_nonzero(live))

    # Making room

    def reserve(self, micro_batches: Sequence[Mapping[int, int]], n_tokens: int) -> None:
        """Makes sure that these token counts, by sequence, can be appended in turn. Stored prefixes give way."""
        self._free(n_tokens)
        for table in self.recycling:
            if table.n_used + n_tokens > table.size:
                while (needed := self._window_demand(table, micro_batches)) > table.size:
                    self._evict_for(table, needed)

    def _free(self, n: int) -> None:
        full = self.full
        if full.n_used + n > full.size and n > (available := self.n_available()):
            raise ContextFullError(
                f"{n:,} more tokens do not fit: {full.size - available:,} of the {full.size:,} cells are in use; "
                "remove some with cache.seq_rm, or use a larger n_ctx"
            )
        while full.n_used + n > full.size:
            self.remove(next(iter(self.prefixes.stored)))

    def _evict_for(self, table: CellTable, needed: int) -> None:
        if not self.prefixes.stored:
            raise ContextFullError(
                f"the window layers need {needed:,} cells for these sequences, but have {table.size:,}; "
                f"remove a sequence, or use swa_full=True or an n_seq_max above {self.size.n_seq_max}"
            )
        self.remove(next(iter(self.prefixes.stored)))

    def _window_demand(self, table: CellTable, micro_batches: Sequence[Mapping[int, int]]) -> int:
        """The most cells that the table must hold at once: the new ones, and those inside any sequence's window."""
        assert table.window
        starts, done, demand = self.next_positions(), Counter[int](), 0
        for counts in micro_batches:
            old = table.ages({seq: start + done[seq] for seq, start in starts.items()}) < table.window
            recent = sum(min(n, table.window - 1) for n in done.values())
            demand = max(demand, int(np.count_nonzero(old)) + recent + sum(counts.values()))
            done.update(counts)
        return demand

    def roll_back(self, starts: Mapping[int, int]) -> None:
        """Undoes appends that began at these positions. A sequence whose window was recycled since is emptied."""
        self._repair()
        for seq, start in starts.items():
            try:
                self.remove(seq, start)
            except ContextFullError:
                self.remove(seq)

    # Changing sequences

    def remove(self, seq: int, p0: int = 0, p1: int = 2 * MAX_POSITION) -> None:
        """Takes positions `p0` to `p1` from the sequence."""
        self.assign(seq, {table: _split(table, seq, p0, p1)[1] for table in self.tables.values()})

    def copy(self, src: int, dst: int, p0: int = 0, p1: int = 2 * MAX_POSITION) -> None:
        """Makes `dst` another owner of the cells that `src` has at positions `p0` to `p1`."""
        tables = self.tables.values()
        cells = {table: np.concatenate([table.cells(dst), _split(table, src, p0, p1)[0]]) for table in tables}
        _check_distinct(self.full.positions[cells[self.full]], dst)
        self.assign(dst, cells)

    def clear(self) -> None:
        """Removes every sequence."""
        self.prefixes, self.recycling = PrefixTree(), self._small_tables()
        for table in self.tables.values():
            table.sequences.clear()
            table.recount()
            self._wipe(table, slice(table.reach))
            table.reach = 0

    def _wipe(self, table: CellTable, cells: Integers | slice) -> None:
        """Zeroes free cells, because without flash attention a NaN in one would survive the mask."""
        for layer in self.layers:
            if layer.layout.window == table.window:
                for rows in layer.rows().values():
                    rows[cells] = 0

    def assign(self, seq: int, cells: Mapping[CellTable, Integers]) -> None:
        """Replaces the sequence's cells in every table."""
        self._check_windows(seq, {table: table.positions[own] for table, own in cells.items()})
        with self._changing(seq):
            for table, own in cells.items():
                if len(freed := table.assign(seq, own)):
                    self._wipe(table, freed)
            for table in self.recycling:
                if table.has_recycled and seq not in table.sequences:  # wiping at each step would slow decoding
                    self._wipe(table, np.flatnonzero(table.owners[: table.reach] == 0))
                    table.has_recycled = False

    @contextlib.contextmanager
    def _changing(self, seq: int) -> Iterator[None]:
        """A changed sequence leaves the tree. One whose change is interrupted is emptied, not left half changed."""
        try:
            self.prefixes.discard(seq)
            yield
        except BaseException:
            for table in self.tables.values():
                table.sequences.pop(seq, None)
            self._repair()
            raise

    def _repair(self) -> None:
        """Derives the counts and the tree anew, after an interruption."""
        stored, self.prefixes = self.prefixes.stored, PrefixTree()
        for seq, tokens in stored.items():
            if seq in self.full.sequences:
                self.prefixes.add(seq, tokens)
        for table in self.tables.values():
            table.recount()

    def _check_windows(self, seq: int, positions: Mapping[CellTable, Integers]) -> None:
        """Refuses to leave the sequence with these positions if its next token would see a recycled cell."""
        for table in self.recycling:
            assert table.window
            oldest = int(positions[self.full].max(initial=-1)) + 2 - table.window
            if np.count_nonzero(positions[table] >= oldest) < np.count_nonzero(positions[self.full] >= oldest):
                raise ContextFullError(
                    f"sequence {seq} would need positions from {max(oldest, 0):,} on, which the window layers have "
                    "dropped; remove the whole sequence and decode it again, or use swa_full=True"
                )

    def shift(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Adds `delta` to positions `p0` to `p1`, and turns their keys to match. Shared cells are copied first."""

        def moved(table: CellTable) -> Integers:
            positions = table.positions[table.cells(seq)]
            return positions + delta * ((positions >= p0) & (positions < p1))

        def shared(table: CellTable) -> Integers:
            """Those of the moving cells that have other owners, and that the sequence will still look at."""
            cells = _split(table, seq, p0, p1)[0]
            oldest = end - table.window if table in self.recycling and table.window else -1
            return cells[(table.owners[cells] > 1) & (table.positions[cells] + delta > oldest)]

        if not delta or not len(_split(self.full, seq, p0, p1)[0]):
            return
        if not all(layer.layout.shift for layer in self.layers):
            raise ModelError("this architecture does not say how its keys move; decode the tokens again instead")
        if abs(delta) > MAX_POSITION or moved(self.full).min() < 0 or moved(self.full).max() > MAX_POSITION:
            raise ValueError(f"a shift of {delta:,} would take sequence {seq} outside positions 0 to {MAX_POSITION:,}")
        _check_distinct(moved(self.full), seq)
        end = int(moved(self.full).max()) + 1
        self._check_windows(seq, {table: moved(table) for table in self.tables.values()})

        if seq in self.prefixes.stored:
            self.prefixes.touch(seq)  # so that it is not evicted to make room for itself
        self._free(len(shared(self.full)))
        for table in self.recycling:
            while (needed := self._window_demand(table, [{seq: len(shared(table))}])) > table.size:
                self._evict_for(table, needed)
            table.recycle(len(shared(table)), self.next_positions())
        self._check_windows(seq, {table: moved(table) for table in self.tables.values()})

        with self._changing(seq):
            writes = [self._move(table, seq, p0, p1, delta, shared(table)) for table in self.tables.values()]
            Graph(*itertools.chain(*writes)).compute()

    def _move(self, table: CellTable, seq: int, p0: int, p1: int, delta: int, shared: Integers) -> list[Tensor]:
        """Moves the cells in one table, and gives the writes that turn their keys."""
        layers = [layer for layer in self.layers if layer.layout.window == table.window]
        (moving, staying), copies = _split(table, seq, p0, p1), table.free_cells(len(shared))
        for rows in (table.positions, *(rows for layer in layers for rows in layer.rows().values())):
            rows[copies] = rows[shared]
        moving = np.concatenate([moving[table.owners[moving] == 1], copies])
        table.positions[moving] += delta
        table.tokens[moving] = NO_TOKEN
        table.assign(seq, np.concatenate([staying, moving]))
        cells, deltas = tensor(moving), tensor(np.full(len(moving), delta, np.int32))
        return [layer.shifted(cells, deltas) for layer in layers] if len(moving) else []

    # Stored prefixes

    def remember(self, seq: int) -> int | None:
        """Keeps a copy of the sequence for reuse, if it can serve as a prefix, and gives the copy's number."""
        cells = self.full.cells(seq)
        tokens = self.full.tokens[cells]
        if not len(cells) or tokens.min() == NO_TOKEN or self.full.positions[cells[-1]] != len(cells) - 1:
            return None
        if not self.recycling:
            for other, common in itertools.islice(self.prefixes.matches(tokens), 1):
                if common == len(tokens):
                    self.prefixes.touch(other)
                    return None
        kept = self.new_sequence()
        self.copy(seq, kept)
        # A longer sequence serves for its own prefixes, except that each of those holds on to a window of its own.
        for other in self.prefixes.prefixes_of(tokens):
            if not self.recycling or len(self.prefixes.stored[other]) == len(tokens):
                self.remove(other)
        self.prefixes.add(kept, tokens)
        if len(self.prefixes.stored) > MAX_STORED_PREFIXES:
            self.remove(next(iter(self.prefixes.stored)))
        return kept

    def release(self, seq: int) -> None:
        """Turns the sequence into a stored prefix, which gives way when others need the room."""
        self.remember(seq)
        self.remove(seq)

    def release_all(self) -> None:
        """Releases all the runtime's own sequences, even those that an interruption has left behind."""
        self._repair()
        for seq in [
            seq for seq in self.full.sequences if seq >= FIRST_OWN_SEQUENCE and seq not in self.prefixes.stored
        ]:
            self.release(seq)

    def reuse(self, tokens: Integers, seq: int) -> int:
        """Gives an empty sequence the longest stored prefix of `tokens` whose window is whole; returns its length."""
        source, length = None, 0
        for candidate, common in self.prefixes.matches(tokens):
            if common <= length:
                break
            if (usable := self._resumable(candidate, common)) > length:
                source, length = candidate, usable
        if source is not None:
            self.prefixes.touch(source)
            self.copy(source, seq, 0, length)
            if self.recycling:  # where one request has branched off, more are likely to
                self.remember(seq)
        return length

    def _resumable(self, seq: int, limit: int) -> int:
        """The last position up to `limit` at which a stored sequence can be continued."""
        whole, ends = np.ones(limit + 1, np.bool_), np.arange(limit + 1)
        for table in self.recycling:
            assert table.window
            positions, starts = table.positions[table.cells(seq)], np.maximum(ends - table.window + 1, 0)
            whole &= np.searchsorted(positions, ends) - np.searchsorted(positions, starts) == ends - starts
        return int(np.flatnonzero(whole)[-1])

    def forget(self) -> None:
        """Drops the stored prefixes, and keeps the cells that are in use now from becoming any."""
        for seq in list(self.prefixes.stored):
            self.remove(seq)
        self.full.tokens[:] = NO_TOKEN


def _split(table: CellTable, seq: int, p0: int, p1: int) -> tuple[Integers, Integers]:
    """The sequence's cells at positions `p0` to `p1`, and its other cells."""
    cells = table.cells(seq)
    inside = (table.positions[cells] >= p0) & (table.positions[cells] < p1)
    return cells[inside], cells[~inside]


def _check_distinct(positions: Integers, seq: int) -> None:
    ordered = np.sort(positions)
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"sequence {seq} already has position {twice[0]}; remove it first with seq_rm")

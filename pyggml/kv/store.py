"""All the cells, buffers and states of a context, and the changes of ownership that keep them consistent.

`full` has a cell for every token. Layers with a window have a smaller table of their own, which recycles old cells.
Every change keeps this true: each sequence still has the window cells and the state that its next token needs. Only a
stored prefix may lose its state. `room`, `shift` and `reuse` are the larger jobs on a store.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ContextFullError, Error, ModelError
from pyggml.kv.buffers import LayerBuffers
from pyggml.kv.cells import CellTable, Integers
from pyggml.kv.layouts import CacheLayout, CacheSize, Layout, StateLayout, attended_layers
from pyggml.kv.prefixes import PrefixTree
from pyggml.kv.recurrent import States
from pyggml.system.forking import at_fork, is_abandoned

MAX_POSITION = 1 << 30
FIRST_OWN_SEQUENCE = 1 << 32  # the runtime numbers its own sequences from here, out of the way of callers' numbers


class Store:
    """The state behind a `Cache`. Its methods trust their arguments, and expect the caller to hold `lock`.

    A model may compute a sequence of over `size.short_length` tokens with another network, which has `long_layouts`.
    Cells of the two networks never mix in one sequence. The last `n_head_layer` of the `layouts` are a draft head's.
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        size: CacheSize,
        *,
        n_pad: int,
        flash_attn: bool,
        long_layouts: Sequence[Layout] = (),
        n_head_layer: int = 0,
    ) -> None:
        self.long_layouts = long_layouts
        self.long: set[int] = set()  # the sequences whose cells come from that network
        self.size = size
        self.n_pad = n_pad
        self.n_layer = len(layouts) - n_head_layer
        self.n_head_layer = n_head_layer
        self.sources = attended_layers(layouts)
        self.layers = {
            i: LayerBuffers(layout, size.n_cells(layout.window), size.type_k, size.type_v, v_transposed=not flash_attn)
            for i, layout in enumerate(layouts)
            if isinstance(layout, CacheLayout)
        }
        windows = dict.fromkeys([None, *(layer.layout.window for layer in self.layers.values())])
        self.tables = {window: CellTable(size.n_cells(window), window) for window in windows}
        self.full = self.tables[None]
        self.recycling = self._small_tables()  # the tables that may lack old cells; a restored state can add to them
        recurrent = {i: layout for i, layout in enumerate(layouts) if isinstance(layout, StateLayout)}
        self.states = States(recurrent, self.full, size) if recurrent else None
        self.prefixes = PrefixTree()  # sequences that are kept for reuse, and evicted when their cells are needed
        self.anchors: dict[int, int] = {}  # a sequence may be cut back as far as this position; see `settle`
        self.lock = threading.RLock()
        self.unusable = ""  # the reason, once there is one
        self.is_decoding = False  # only that call's hooks and interventions can see this set, since it holds the lock
        self._numbers = itertools.count(FIRST_OWN_SEQUENCE)
        _stores.add(self)

    def _small_tables(self) -> list[CellTable]:
        return [table for table in self.tables.values() if table.size < self.size.n_ctx]

    @property
    def is_held_by_this_thread(self) -> bool:
        """Whether the calling thread has the lock."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    @property
    def n_live(self) -> int:
        """How many sequences there are besides the stored prefixes."""
        return len(self.full.sequences) - len(self.prefixes.stored)

    def check_open(self) -> None:
        """Raises if the context can no longer be used."""
        if self.unusable:
            raise Error(f"this context {self.unusable}; make a new one")

    def check_idle(self) -> None:
        """Raises unless the context can be changed, which it cannot while a call has written half of its cells."""
        self.check_open()
        if self.is_decoding:
            raise Error("a context cannot be changed or saved from inside its own hooks or interventions; use another")

    def close(self) -> None:
        """Lets the buffers go."""
        self.layers = {}
        self.states = None
        self.unusable = "is closed"
        self.clear()

    def new_sequence(self) -> int:
        """A number that no sequence has had."""
        return next(self._numbers)

    def table_of(self, layer: int) -> CellTable:
        """The table whose cells a layer attends to; `full` if it does not attend."""
        return self.tables[self.layers[self.sources[layer]].layout.window] if layer in self.sources else self.full

    def layers_of(self, table: CellTable) -> list[LayerBuffers]:
        """The buffers that have a row for each cell of the table."""
        return [layer for layer in self.layers.values() if layer.layout.window == table.window]

    def columns(self, table: CellTable) -> list[NDArray[Any]]:
        """Every array that has an entry for each cell of the table, in place."""
        buffers = [rows for layer in self.layers_of(table) for rows in layer.rows().values()]
        return [table.positions, table.tokens, table.lags, *buffers]

    def resume_position(self, seq: int) -> int:
        """The lowest position from which the sequence must be able to go on."""
        return min(self.anchors.get(seq, 2 * MAX_POSITION), self.full.next_position(seq))

    def resume_positions(self) -> dict[int, int]:
        """That of every sequence."""
        return {seq: self.resume_position(seq) for seq in self.full.sequences}

    def remove(self, seq: int, p0: int = 0, p1: int = 2 * MAX_POSITION) -> None:
        """Takes positions `p0` to `p1` from the sequence."""
        self._assign(seq, {table: table.split(seq, p0, p1)[1] for table in self.tables.values()}, history=seq)

    def copy(self, src: int, dst: int, p0: int = 0, p1: int = 2 * MAX_POSITION) -> None:
        """Makes `dst` another owner of the cells that `src` has at positions `p0` to `p1`."""
        tables = self.tables.values()
        cells = {table: np.concatenate([table.cells(dst), table.split(src, p0, p1)[0]]) for table in tables}
        check_distinct(self.full.positions[cells[self.full]], dst)
        if dst in self.full.sequences and src in self.full.sequences and (dst in self.long) != (src in self.long):
            raise ValueError(
                f"of sequences {src} and {dst}, one has the rope factors for a long text and one those for a short; "
                "decode the tokens instead, or give n_ctx, which settles the factors for all"
            )
        self._assign(dst, cells, history=src)

    def replace(self, seq: int, other: int) -> None:
        """Makes the sequence an owner of the other's cells, in place of its own."""
        with self.changing(seq):
            self.set_long(seq, other in self.long)
            for table in self.tables.values():
                table.assign(seq, table.cells(other))

    def settle(self, seq: int, position: int) -> None:
        """Ends a draft, taking back its tokens from `position` on. Each costs a few operations, whatever the cache.

        Setting `anchors[seq]` before decoding a draft keeps the window cells and the states that this needs.
        """
        with self.changing(seq):
            for table in self.tables.values():
                table.take_back(seq, position)

    def clear(self) -> None:
        """Removes every sequence."""
        self.prefixes = PrefixTree()
        self.anchors = {}
        self.recycling = self._small_tables()
        for table in self.tables.values():
            table.sequences.clear()
            table.recount()
        self.long.clear()
        if self.states:
            self.states.clear()

    def _assign(self, seq: int, cells: Mapping[CellTable, Integers], *, history: int) -> None:
        """Replaces the sequence's cells in every table. Any new ones come from the sequence `history`."""
        self._check_state(seq, cells[self.full], history)
        self.check_windows(seq, {table: table.positions[own] for table, own in cells.items()})
        with self.changing(seq):
            if seq not in self.full.sequences:
                self.set_long(seq, history in self.long)
            for table, own in cells.items():
                table.assign(seq, own)
            if seq not in self.full.sequences:
                self.long.discard(seq)

    def set_long(self, seq: int, is_long: bool) -> None:
        """Notes which network the cells of a new sequence come from."""
        if is_long:
            self.long.add(seq)
        else:
            self.long.discard(seq)

    @contextlib.contextmanager
    def changing(self, seq: int) -> Iterator[None]:
        """A changed sequence leaves the tree. One whose change is interrupted is emptied, not left half changed."""
        try:
            self.prefixes.discard(seq)
            self.anchors.pop(seq, None)
            yield
        except BaseException:
            for table in self.tables.values():
                table.sequences.pop(seq, None)
            self.repair()
            raise

    def repair(self) -> None:
        """Derives the counts and the tree anew, after an interruption."""
        stored = self.prefixes.stored
        self.prefixes = PrefixTree()
        for seq, tokens in stored.items():
            if seq in self.full.sequences:
                self.prefixes.add(seq, tokens)
        for table in self.tables.values():
            table.recount()

    def check_windows(self, seq: int, positions: Mapping[CellTable, Integers]) -> None:
        """Refuses to leave the sequence with these positions if its next token would see a recycled cell."""
        for table in self.recycling:
            assert table.window
            oldest = int(positions[self.full].max(initial=-1)) + 2 - table.window
            if np.count_nonzero(positions[table] >= oldest) < np.count_nonzero(positions[self.full] >= oldest):
                raise ContextFullError(
                    f"sequence {seq} would need positions from {max(oldest, 0):,} on, which the window layers have "
                    "dropped; remove the whole sequence and decode it again, or use swa_full=True"
                )

    def _check_state(self, seq: int, cells: Integers, history: int) -> None:
        """Refuses to leave the sequence with these cells unless there is a state that sums up exactly them."""
        if not self.states or not len(cells) or np.array_equal(cells, self.full.cells(seq)):
            return
        if not np.array_equal(cells, self.full.cells(history)[: len(cells)]):
            raise ModelError(
                "a recurrent layer's state sums up all of a sequence's tokens in their order, so only the end of a "
                "sequence can be removed, and only its start can be copied; decode the tokens again instead"
            )
        if cells[-1] not in self.states.slots:
            raise ContextFullError(
                f"sequence {seq} would need the recurrent layers' state after {len(cells):,} tokens, which was not "
                "kept; remove the whole sequence and decode it again, or seq_cp it before decoding past that point"
            )


def check_distinct(positions: Integers, seq: int) -> None:
    """Refuses to give a sequence any position twice."""
    ordered = np.sort(positions)
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"sequence {seq} already has position {twice[0]}; remove it first with seq_rm")


def _give_up_busy_stores() -> None:
    """A forked child has only the thread that forked, so a change that another had begun would never end."""
    for store in _stores:
        if is_abandoned(store.lock):
            store.lock = threading.RLock()
            store.unusable = "was in use by another thread when the process forked"
            store.is_decoding = False


_stores = weakref.WeakSet[Store]()
at_fork(after_in_child=_give_up_busy_stores)

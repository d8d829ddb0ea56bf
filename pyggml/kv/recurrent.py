"""The states of recurrent and convolution layers.

A state belongs to a cell: it is the state after that cell's token. So sequences that share cells share states, and a
sequence can go on from any of its cells that still has one. A step reads one slot and writes another, never in place,
which is why it can be undone. Slots that nobody needs any more are swept up when the free ones run out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ContextFullError
from pyggml.graph.leaves import new_tensor
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32
from pyggml.kv.cells import CellTable, Integers
from pyggml.kv.layouts import CacheSize, StateLayout

ZEROS = 0  # the slot from which every sequence starts
MAX_SNAPSHOTS = 1024

# Where snapshots of a prompt are kept. The same prompt again resumes one token before its end. A chat's next turn may
# resume a little earlier, as templates open an answer with tokens that they leave out of past turns.
SNAPSHOTS_BEFORE_END = 1, 8, 32
SNAPSHOT_SPACING = 1024


class States:
    """`buffers[layer][part]` is F32 `[size, capacity]`, with a row for each slot. Unused rows take no memory."""

    def __init__(self, layouts: Mapping[int, StateLayout], table: CellTable, size: CacheSize) -> None:
        self._layouts = layouts
        self._table = table
        self.slot_bytes = 4 * sum(sum(layout.sizes) for layout in layouts.values())
        self._max_snapshots = min(size.snapshot_bytes // max(self.slot_bytes, 1), MAX_SNAPSHOTS, size.n_ctx)
        self.slots: dict[int, int] = {}  # by cell
        self.snapshots: dict[int, None] = {}  # cells that keep their state for reuse, least recently used first
        self._free: list[int] = []
        self.n_slots = 1  # all that have been handed out, and ZEROS
        self.capacity = 0
        self.buffers: dict[int, list[Tensor]] = {}
        self._grow(self._max_snapshots + 16)

    def most_bytes(self, n_sequences: int) -> int:
        """What so many sequences' states take, with as many snapshots as are kept."""
        return (n_sequences + self._max_snapshots) * self.slot_bytes

    def rows(self) -> dict[str, NDArray[np.float32]]:
        """Each buffer in place, `(capacity, size)`, by a name for its layer and part."""
        return {
            f"{layer}.state{part}": buffer.memory.view(np.float32).reshape(buffer.ne[1], -1)
            for layer, buffers in self.buffers.items()
            for part, buffer in enumerate(buffers)
        }

    def has_state(self, cells: Integers) -> NDArray[np.bool_]:
        """For each of the cells, whether a sequence can go on from it."""
        return np.isin(cells, np.fromiter(self.slots, np.int64, len(self.slots)))

    def keep(self, cell: int) -> None:
        """Makes the cell's state the most recently used snapshot."""
        if cell in self.slots:
            self.snapshots.pop(cell, None)
            self.snapshots[cell] = None
        while len(self.snapshots) > self._max_snapshots:
            del self.snapshots[next(iter(self.snapshots))]

    def forget(self, cell: int) -> None:
        """Drops what a cell's earlier token has left."""
        self.snapshots.pop(cell, None)
        self.slots.pop(cell, None)

    def new_slot(self, cell: int) -> int:
        """Where to store the cell's state. The caller has made room."""
        self.slots[cell] = self._free.pop()
        return self.slots[cell]

    def make_room(self, n: int, needed: Callable[[], Iterable[int]]) -> None:
        """Frees `n` slots. Snapshots keep their states, and so do the cells that `needed` gives."""
        if len(self._free) >= n:
            return
        self.snapshots = {cell: None for cell in self.snapshots if self._table.owners[cell]}
        slots = {cell: self.slots[cell] for cell in (*needed(), *self.snapshots) if cell in self.slots}
        self.widen(len(slots) + n + len(slots) // 16)  # the spare ones make sweeps rare where they are long
        self.slots = slots
        self._free = sorted(set(range(1, self.n_slots)).difference(slots.values()), reverse=True)

    def widen(self, n_states: int) -> None:
        """Makes sure that the buffers can hold this many states."""
        if n_states >= self.capacity:
            import psutil

            if n_states * self.slot_bytes > (memory := psutil.virtual_memory().total) // 2:
                raise ContextFullError(
                    f"{n_states:,} recurrent states of {self.slot_bytes / 2**20:,.1f} MiB would take over half of this "
                    f"machine's {memory / 2**30:,.1f} GiB; use fewer sequences at once, or a smaller snapshot_bytes"
                )
            self._grow(n_states + n_states // 2 + 1)
        self.n_slots = max(self.n_slots, n_states + 1)

    def fill(self, cells: Sequence[int], rows: Mapping[str, NDArray[np.float32]]) -> None:
        """Gives the cells these states, which are named as by `rows`."""
        self.make_room(len(cells), lambda: self.slots)
        slots = [self.new_slot(cell) for cell in cells]
        for name, buffer in self.rows().items():
            buffer[slots] = rows[name]
        for cell in cells:
            self.keep(cell)

    def clear(self) -> None:
        """Drops every state."""
        self.slots = {}
        self.snapshots = {}
        self._free = []

    def _grow(self, capacity: int) -> None:
        grown = {
            layer: [new_tensor(F32, size, capacity, name="cache_state") for size in layout.sizes]
            for layer, layout in self._layouts.items()
        }
        for layer, buffers in self.buffers.items():
            for old, new in zip(buffers, grown[layer], strict=True):
                used = self.n_slots * old.nb[1]
                new.memory[:used] = old.memory[:used]
        self.buffers = grown
        self.capacity = capacity

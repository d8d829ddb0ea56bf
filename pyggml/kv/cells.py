"""The cell table: each cell's position and token, and the cells of each sequence. No keys or values are here.

The tables are `array`s, because a decoding step touches single entries. Bulk work uses NumPy views of them.
"""

from __future__ import annotations

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

NO_TOKEN = -1  # the cell's keys do not follow from token ids alone, so it must not serve as anyone's prefix
MASKED = -np.inf
MAX_KEPT_ROWS = 128  # of the mask, each for one of the latest sequences


class CellTable:
    """`size` cells for the layers that share one `window`, or that have none.

    `sequences` is the truth about ownership; `recount` derives all the counts from it.
    """

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size, self.window = size, window
        self.sequences: dict[int, array[int]] = {}  # each one's cells, in position order
        self._positions, self._tokens, self._owners = (array("q", [0]) * size for _ in range(3))
        self.positions, self.tokens, self.owners = (
            np.frombuffer(column, np.int64) for column in (self._positions, self._tokens, self._owners)
        )
        self._holes: list[int] = []  # a heap of the free cells below `end`, and maybe of some that it has shrunk past
        self._last_rows: dict[int, memoryview[float]] = {}  # mask rows that are still right, but for appended cells
        self.n_used = 0
        self.end = 0  # the last used cell, plus one

    def cells(self, seq: int) -> Integers:
        """A sequence's cells in position order, as a new array."""
        return np.array(self.sequences.get(seq, ()), np.int64)

    def split(self, seq: int, p0: int, p1: int) -> tuple[Integers, Integers]:
        """The sequence's cells at positions `p0` to `p1`, and its other cells."""
        cells = self.cells(seq)
        inside = (self.positions[cells] >= p0) & (self.positions[cells] < p1)
        return cells[inside], cells[~inside]

    def next_position(self, seq: int) -> int:
        """Where the sequence's next token goes."""
        cells = self.sequences.get(seq)
        return self._positions[cells[-1]] + 1 if cells else 0

    def n_kv(self, n_pad: int) -> int:
        """How many cells attention looks at: all up to the last used one, padded so that graphs can be reused."""
        padded = (self.end + n_pad - 1) // n_pad * n_pad or n_pad
        return padded if padded < self.size else self.size

    def append(self, seq: int, position: int, token: int) -> int:
        """Gives a token the lowest free cell, and returns that. The caller has made room."""
        if self.n_used == self.end:
            cell = self.end
            self.end += 1
            self._holes.clear()
        else:
            cell = heapq.heappop(self._holes)
        self.n_used += 1
        self._owners[cell], self._positions[cell], self._tokens[cell] = 1, position, token
        if seq not in self.sequences:
            self.sequences[seq] = array("q")
        self.sequences[seq].append(cell)
        return cell

    def take_back(self, seq: int, position: int) -> None:
        """Takes the sequence's cells from this position on, one by one."""
        cells, last_row = self.sequences.get(seq), self._last_rows.get(seq)
        while cells and self._positions[cells[-1]] >= position:
            cell = cells.pop()
            self._owners[cell] -= 1
            if not self._owners[cell]:
                self._free(cell)
            if last_row is not None:
                last_row[cell] = MASKED
        if not cells:
            self.sequences.pop(seq, None)

    def _free(self, cell: int) -> None:
        self.n_used -= 1
        heapq.heappush(self._holes, cell)
        while self.end and not self._owners[self.end - 1]:
            self.end -= 1

    def free_cells(self, n: int) -> Integers:
        """The lowest `n` cells that nobody owns."""
        return np.flatnonzero(self.owners[: self.end + n] == 0)[:n]

    def assign(self, seq: int, cells: Integers) -> None:
        """Makes `cells` the sequence's own, in place of those that it had."""
        old, takes_free_cells = self.cells(seq), not self.owners[cells].all()
        self._last_rows.pop(seq, None)
        self.owners[old] -= 1
        self.owners[cells] += 1
        self._put(seq, cells)
        if takes_free_cells:
            self._count(max(self.end, int(cells.max()) + 1))
        else:
            for cell in old[self.owners[old] == 0].tolist():
                self._free(cell)

    def fill(self, sequences: Mapping[int, Integers]) -> None:
        """Gives many sequences their cells at once."""
        for seq, cells in sequences.items():
            self._put(seq, cells)
        self.recount()

    def _put(self, seq: int, cells: Integers) -> None:
        if len(cells):
            self.sequences[seq] = array("q", cells[np.argsort(self.positions[cells], kind="stable")].tobytes())
        else:
            self.sequences.pop(seq, None)

    def recount(self) -> None:
        """Rebuilds the counts, after an interruption that may have left them half updated."""
        self._last_rows.clear()
        self.owners[:] = 0
        for seq in self.sequences:
            self.owners[self.cells(seq)] += 1
        self._count(self.size)

    def _count(self, end: int) -> None:
        used = np.flatnonzero(self.owners[:end])
        self.n_used, self.end = len(used), int(used[-1]) + 1 if len(used) else 0
        self._holes = np.flatnonzero(self.owners[: self.end] == 0).tolist()

    def fill_mask(self, mask: memoryview[float], seq: int, n_kv: int) -> None:
        """Fills a row of `n_kv` for each token appended since the last call: 0 for a cell that it sees, else -inf."""
        cells, last_row, n_tokens = self.sequences[seq], self._last_rows.get(seq), len(mask) // n_kv
        if last_row is not None and len(last_row) == n_kv:  # an ordinary step: each token sees one more cell
            for row in range(n_tokens):
                last_row[cells[row - n_tokens]] = 0.0
                mask[row * n_kv : (row + 1) * n_kv] = last_row
            return

        rows = np.asarray(mask, np.float32).reshape(-1, n_kv)
        if self.window:
            cells = cells[self._window_start(cells, self._positions[cells[-n_tokens]]) :]
        rows[0] = MASKED
        rows[0, cells] = 0
        if n_tokens > 1:
            # All rows are alike, except at the new cells and at the old ones that the window slides past.
            rows[1:] = rows[0]
            n_passed = self._window_start(cells, self._positions[cells[-1]]) if self.window else 0
            edges = np.array(cells[: min(n_passed, len(cells) - n_tokens)] + cells[-n_tokens:])
            distance = self.positions[cells[-n_tokens:]][:, None] - self.positions[edges]
            seen = (distance >= 0) & (distance < self.window) if self.window else distance >= 0
            rows[:, edges] = np.where(seen, np.float32(0), np.float32(MASKED))
        if not self.window:
            self._last_rows[seq] = rows[-1].copy().data
            if len(self._last_rows) > MAX_KEPT_ROWS:
                del self._last_rows[next(iter(self._last_rows))]

    def _window_start(self, cells: array[int], position: int) -> int:
        """The index of the first of `cells` that a token at `position` sees."""
        assert self.window
        return bisect_left(cells, position - self.window + 1, key=self._positions.__getitem__)

    def ages(self, next_positions: Mapping[int, int]) -> Integers:
        """For each cell, how far it lies behind the next position of its nearest owner among `next_positions`.

        A cell whose age has reached the window will not be seen again. Cells without an owner have the greatest age.
        """
        ages = np.full(self.size, np.iinfo(np.int64).max)
        for seq, position in next_positions.items():
            cells = self.cells(seq)
            ages[cells] = np.minimum(ages[cells], position - self.positions[cells])
        return ages

    def recycle(self, n: int, next_positions: Mapping[int, int]) -> None:
        """Frees the oldest cells that have left every owner's window, until `n` are free or none is left."""
        missing = n - (self.size - self.n_used)
        if missing > 0 and self.window:
            ages = self.ages(next_positions)
            stale = np.flatnonzero((ages >= self.window) & (self.owners > 0))
            # Taking a good share at once spares the following steps this search; the rest allows for rewinding.
            kept = np.ones(self.size, np.bool_)
            kept[stale[np.argsort(-ages[stale], kind="stable")[: max(missing, len(stale) // 4)]]] = False
            for seq in list(self.sequences):
                cells = self.cells(seq)
                self.sequences[seq] = array("q", cells[kept[cells]].tobytes())
            self.owners[~kept] = 0
            self._count(self.end)

"""One call's new tokens: their cells, masks and states, all of which can be taken back.

A pass over the weights empties the CPU's caches, so each line here that runs at every step costs about a microsecond,
and a NumPy call or a comprehension several. Hence the plain loops and the memoryviews.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.kv import room
from pyggml.kv.recurrent import ZEROS
from pyggml.kv.store import Store


class NewTokens(Protocol):
    """Tokens for one sequence. Recurrent layers keep a snapshot where it reaches a length in `marks`."""

    @property
    def seq(self) -> int: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def marks(self) -> Collection[int]: ...


class Appending:
    """Makes room for micro-batches. If appending them fails, `roll_back` leaves the cache as it was before.

    `starts` has the position at which the call found each sequence.
    """

    __slots__ = "_starts", "_store", "_windows"

    def __init__(
        self, store: Store, starts: dict[int, int], batches: Sequence[Sequence[NewTokens]], n_tokens: int
    ) -> None:
        self._store = store
        self._starts = starts
        if store.recycling or store.full.n_used + n_tokens > store.full.size:
            counts = [{new.seq: len(new.tokens) for new in batch} for batch in batches]
            room.reserve(store, counts, n_tokens)
        self._windows = room.copy_windows(store, starts, n_tokens) if len(batches) > 1 else []

    def roll_back(self) -> None:
        """Takes back all that the call has appended."""
        room.roll_back(self._store, self._starts, self._windows)

    def recycle(self, batch: Sequence[NewTokens]) -> None:
        """Frees the window cells that the next micro-batch needs."""
        for table in self._store.recycling:
            room.recycle(self._store, table, sum([len(new.tokens) for new in batch]))

    def route_states(self, batch: Sequence[NewTokens], reads: memoryview[int], writes: memoryview[int]) -> None:
        """For each token of a micro-batch that has its cells: the slot of the state before it, and of that after it.

        A state is stored at a sequence's end, at its marks, and all along a draft.
        """
        store = self._store
        states = store.states
        assert states
        to_store: list[tuple[int, int, bool]] = []  # a row, its cell, and whether its state is a snapshot
        last_cells: list[int] = []  # of each sequence before this micro-batch
        row = 0
        for new in batch:
            cells = store.full.sequences[new.seq]
            start = len(cells) - len(new.tokens)
            anchor = store.resume_position(new.seq)
            slot = ZEROS
            if start:
                last_cells.append(cells[start - 1])
                slot = states.slots[cells[start - 1]]
            for length in range(start + 1, len(cells) + 1):
                cell = cells[length - 1]
                states.forget(cell)
                if length >= anchor or length in new.marks:
                    to_store.append((row, cell, length in new.marks))
                reads[row] = slot
                writes[row] = NO_SLOT
                slot = NO_SLOT  # the next token follows on from this one
                row += 1

        states.make_room(len(to_store), lambda: (*last_cells, *room.cells_that_need_states(store, self._starts)))
        for row, cell, is_snapshot in to_store:
            writes[row] = states.new_slot(cell)
            if is_snapshot:
                states.keep(cell)

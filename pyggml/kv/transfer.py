"""One sequence's cells as plain arrays, and back. Its positions must be 0, 1, 2 and so on, as a request's are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.graph.storage import Bytes
from pyggml.kv import reuse, room
from pyggml.kv.cells import CellTable, Integers
from pyggml.kv.store import Store


class MissingRowsError(Exception):
    """A reader has not given all the rows that a sequence needs."""


class Rows(NamedTuple):
    """What the layers of one window keep for some `positions`: a row of bytes for each."""

    positions: Integers
    data: Bytes


RowReader = Callable[[int | None, int], Iterable[Rows]]  # gives a window's rows, from about a position on


def row_bytes(store: Store) -> dict[int | None, int]:
    """The length of a row, for each window."""
    return {
        window: sum(column.itemsize * column.shape[1] for column in _columns(store, table))
        for window, table in store.tables.items()
    }


def export_rows(store: Store, seq: int, start: int, end: int) -> dict[int | None, Rows]:
    """Copies of these positions, for each window. A window's table may have dropped some."""
    exported = {}
    for window, table in store.tables.items():
        cells, _ = table.split(seq, start, end)
        parts = [np.ascontiguousarray(column[cells]).view(np.uint8) for column in _columns(store, table)]
        exported[window] = Rows(table.positions[cells], np.hstack(parts))
    return exported


def export_state(store: Store, seq: int, length: int) -> NDArray[np.float32] | None:
    """A copy of the recurrent layers' state after so many tokens, if that was kept."""
    states = store.states
    slot = states.slots.get(store.full.sequences[seq][length - 1]) if states else None
    if states is None or slot is None:
        return None
    return np.concatenate([rows[slot] for rows in states.rows().values()])


def first_needed(store: Store, table: CellTable, lengths: Any) -> Any:
    """The first position that a sequence of each of these lengths must have in the table."""
    reach = table.window if table in store.recycling and table.window else None
    return lengths * 0 if reach is None else np.maximum(lengths - reach + 1, 0)


def import_rows(
    store: Store, seq: int, keys: Integers, read: RowReader, state: NDArray[np.float32] | None, *, is_long: bool
) -> None:
    """Extends the sequence until it has all of `keys`. The rows go to free cells first, so an error changes nothing."""
    start = store.full.next_position(seq)
    firsts = {table: max(start, int(first_needed(store, table, len(keys)))) for table in store.tables.values()}
    room.reserve_cells(store, len(keys) - start)
    for table in store.recycling:
        room.reserve_window(store, table, [{seq: len(keys) - firsts[table]}])
        room.recycle(store, table, len(keys) - firsts[table])

    new_cells = {}
    for table, first in firsts.items():
        cells = new_cells[table] = table.free_cells(len(keys) - first)
        _fill(store, table, cells, first, read(table.window, first))
        table.positions[cells] = np.arange(first, len(keys))
        table.tokens[cells] = keys[first:] - (reuse.LONG if is_long else 0)
    if store.states:
        assert state is not None
        _put_state(store, new_cells[store.full], state)
    with store.changing(seq):
        store.set_long(seq, is_long)
        for table, cells in new_cells.items():
            table.assign(seq, np.concatenate([table.cells(seq), cells]))


def _columns(store: Store, table: CellTable) -> list[NDArray[Any]]:
    """What makes up a row, each in place as `(n_cells, n)`."""
    return [table.lags[:, None], *(rows for layer in store.layers_of(table) for rows in layer.rows().values())]


def _fill(store: Store, table: CellTable, cells: Integers, first: int, pieces: Iterable[Rows]) -> None:
    """Gives `cells` the rows of the positions from `first` on."""
    columns = _columns(store, table)
    is_filled = np.zeros(len(cells), np.bool_)
    for positions, data in pieces:
        wanted = slice(*np.searchsorted(positions, [first, first + len(cells)]))
        indices = positions[wanted] - first
        offset = 0
        for column in columns:
            width = column.itemsize * column.shape[1]
            column[cells[indices]] = data[wanted, offset : offset + width].view(column.dtype)
            offset += width
        is_filled[indices] = True
    if not is_filled.all():
        raise MissingRowsError


def _put_state(store: Store, cells: Integers, state: NDArray[np.float32]) -> None:
    """Makes it the state of the last of these new cells."""
    states = store.states
    assert states
    for cell in cells.tolist():
        states.forget(cell)
    states.make_room(1, lambda: room.cells_that_need_states(store, {}))
    slot = states.new_slot(int(cells[-1]))
    offset = 0
    for rows in states.rows().values():
        rows[slot] = state[offset : offset + rows.shape[1]]
        offset += rows.shape[1]
    states.keep(int(cells[-1]))

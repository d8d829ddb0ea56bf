"""The cell table and its masks, spelled out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pyggml.kv.cells import CellTable


def append(table, seq, n):
    return [table.append(seq, table.next_position(seq), 0) for _ in range(n)]


def mask(table, seq, n_tokens):
    """One string for each token: o where it sees the cell."""
    rows = np.full((n_tokens, table.n_kv(8)), np.nan, np.float32)
    table.fill_mask(rows.reshape(-1).data, seq, table.n_kv(8))
    return ["".join({0: "o", -np.inf: "."}[value] for value in row.tolist()) for row in rows]


def test_a_token_sees_its_past_and_no_padding():
    table = CellTable(64)
    append(table, 0, 2)
    append(table, 0, 3)
    assert mask(table, 0, 3) == ["ooo.....", "oooo....", "ooooo..."]


def test_sequences_see_shared_cells_and_their_own():
    table = CellTable(64)
    append(table, 0, 3)
    table.assign(1, table.cells(0)[:2])
    append(table, 1, 2)
    append(table, 0, 1)
    assert mask(table, 1, 2) == ["oo.o....", "oo.oo..."]
    assert mask(table, 0, 1) == ["ooo..o.."]


def test_a_window_slides():
    table = CellTable(64, window=3)
    append(table, 0, 2)
    append(table, 0, 4)
    assert mask(table, 0, 4) == ["ooo.....", ".ooo....", "..ooo...", "...ooo.."]


def test_a_recycled_cell_is_seen_at_its_new_position():
    table = CellTable(5, window=3)
    append(table, 0, 5)
    table.recycle(2, {0: 5})
    assert append(table, 0, 2) == [0, 1]
    assert mask(table, 0, 2) == ["o..oo", "oo..o"]


def test_a_cell_inside_any_owners_window_is_not_recycled():
    table = CellTable(8, window=3)
    append(table, 0, 8)
    table.assign(1, table.cells(0)[:3])
    table.recycle(8, {0: 8, 1: 3})
    assert table.cells(0).tolist() == [1, 2, 6, 7]


def test_n_kv_grows_in_steps_and_shrinks():
    table = CellTable(70)
    sizes = []
    for n in (5, 27, 1, 32):
        append(table, 0, n)
        sizes.append(table.n_kv(32))
    table.assign(0, table.cells(0)[:10])
    assert [*sizes, table.n_kv(32)] == [32, 32, 64, 70, 32]


@given(
    st.sampled_from([None, 1, 2, 5]),
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 9]), st.integers(0, 30))),
)
def test_masks_follow_their_definition(window, steps):
    table = CellTable(32, window)
    for seq, n, removed in steps:
        cells = table.cells(seq)
        if removed < 10:
            table.assign(seq, cells[(table.positions[cells] != removed) & (table.positions[cells] < 2 * removed)])
        if table.n_used + n <= table.size:
            new, own = append(table, seq, n), table.cells(seq).tolist()
            for cell, row in zip(new, mask(table, seq, n), strict=True):
                distance = table.positions[cell] - table.positions
                assert [c == "o" for c in row] == [
                    i in own and 0 <= distance[i] < (window or 999) for i in range(len(row))
                ]
        assert table.n_used == len({cell for cells in table.sequences.values() for cell in cells})

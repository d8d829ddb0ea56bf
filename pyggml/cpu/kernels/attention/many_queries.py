"""Attention for many queries that see the same cells: a band's tokens, times a crew of heads that share K and V.

A vector's lanes are queries, so both products and the softmax never sum across lanes. Each tile of K and V is converted
to f32 once, and then meets the queries a block at a time. If the op allows it, a whole tile that every query sees is
multiplied in 16-bit integers instead. `query_blocks.py` has a block's steps.
"""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import arguments, at, at_most, at_repeating, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.cell_tiles import (
    CHUNK,
    PIECE,
    TILE,
    convert_row,
    in_tile,
    is_finite,
    key_unit,
    round_columns,
    round_keys,
    round_values,
    value_unit,
)
from pyggml.cpu.kernels.attention.columns import for_each_query, width_of
from pyggml.cpu.kernels.attention.parts import Attention, Cursor, cache_bytes
from pyggml.cpu.kernels.attention.query_blocks import (
    SINGLE_COLUMNS,
    Biases,
    Task,
    Upcoming,
    block_at,
    close_block,
    meet,
    meet_rounded,
    open_block,
)
from pyggml.cpu.kernels.attention.visible import CELLS, ELSEWHERE, cell_at, cell_count, plain_count
from pyggml.cpu.kernels.attention.windows import Seen, seen_in_window
from pyggml.cpu.kernels.values import WIDTH
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import LANES, helper, inline, select, store
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import Type

# Queries in a block.
NARROW = LANES
WIDE = 2 * LANES


class Assignment(NamedTuple):
    """A task's share of the work."""

    part: int  # of the list of cells
    band: int
    batch: int
    first_crew: int
    end_crew: int
    cells: int  # the address of the band's list
    biases: int  # and of its biases
    n_cells: int  # in the list
    n_plain: int
    group: int  # the heads that share a KV head
    first_kv: int  # the crews' KV heads, up to and including the last
    last_kv: int
    kv_batch: int


@inline
def assignment_of(a: Attention, task: int) -> Assignment:
    part, band, rest = unravel(task, a.parts.ne[3], a.cells.ne[1])
    head_part = rest % a.n_head_parts
    batch = rest // a.n_head_parts
    first_crew, end_crew = share(a.q.ne[2] // a.crew, head_part, a.n_head_parts)
    first_head = first_crew * a.crew
    last_head = end_crew * a.crew - 1
    group = a.q.ne[2] // a.k.ne[2]
    cells = at_repeating(a.cells, band, first_head, batch)
    biases = at_repeating(a.biases, band, first_head, batch)
    in_mask = Seen(cells, biases, cell_count(cells), plain_count(cells))
    in_window = seen_in_window(a, band)
    seen = Seen._make(select(a.window > 0, *either) for either in zip(in_window, in_mask, strict=True))
    return Assignment(
        part=part,
        band=band,
        batch=batch,
        first_crew=first_crew,
        end_crew=end_crew,
        cells=seen.cells,
        biases=seen.biases,
        n_cells=seen.n_cells,
        n_plain=seen.n_plain,
        group=group,
        first_kv=first_head // group,
        last_kv=last_head // group,
        kv_batch=batch // (a.q.ne[3] // a.k.ne[3]),
    )


@inline
def in_whole_chunks(length: int) -> int:
    return (length + WIDTH - 1) // WIDTH * WIDTH


@kernel
def attend_many(k_type: Type, v_type: Type, block: int, v_in_k: bool, rounds: bool) -> Body:
    """With `v_in_k`, V is the start of each row of K."""
    width = width_of(block)
    n_cells = TILE if block == WIDE else TILE // 2  # a tile that meets few queries must not leave the L1 cache

    @inline
    def lay_out(a: Attention, own: Assignment, scratch: int) -> tuple[Task, int, int]:
        """The task, its first block, and a block's bytes. Its scratch has scores, keys, values, and then blocks."""
        d = in_whole_chunks(a.k.ne[0])
        dv = in_whole_chunks(a.v.ne[0])
        keys = scratch + TILE * width.size
        values = keys if v_in_k else in_tile(keys, 0, d)
        blocks = in_tile(keys, 0, d + dv)
        n_columns = SINGLE_COLUMNS + d + dv
        if rounds:
            n_columns += d // 2
        first_token = own.band * a.band
        n_tokens = at_most(a.band, a.q.ne[1] - first_token)
        t = Task(own.part, own.batch, first_token, n_tokens, d, dv, scratch, keys, values)
        return t, blocks, n_columns * width.size

    @inline
    def upcoming(k: Tensor, v: Tensor, own: Assignment, end: int) -> Upcoming:
        """What to prefetch, up to that place in the list of cells."""
        keys = cache_bytes(k_type, k, own.first_kv, own.last_kv, own.kv_batch, own.cells, end)
        values = cache_bytes(v_type, v, own.first_kv, own.last_kv, own.kv_batch, own.cells, 0 if v_in_k else end)
        return Upcoming(keys, values)

    @helper
    def convert_tile(k: Tensor, v: Tensor, t: Task, own: Assignment, kv_head: int, tile: int, count: int) -> None:
        """Its last cell is repeated, to fill up the last run of scores."""
        n_rows = (count + width.n_sums - 1) // width.n_sums * width.n_sums
        for row in range(n_rows):
            cell = cell_at(own.cells, tile + min(row, count - 1))
            convert_row(k_type, at(k, cell, kv_head, own.kv_batch), k.ne[0], t.keys + row * PIECE)
            if not v_in_k:
                convert_row(v_type, at(v, cell, kv_head, own.kv_batch), v.ne[0], t.values + row * PIECE)

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a = arguments(address, Attention)
        own = assignment_of(a, task)
        if own.n_cells == ELSEWHERE:
            return
        first, last = share(own.n_cells, own.part, a.parts.ne[3], CELLS)
        t, blocks, block_size = lay_out(a, own, scratch)
        n_queries = t.n_tokens * a.crew

        place = blocks
        for crew in range(own.first_crew, own.end_crew):
            for start in range(0, n_queries, block):
                b = block_at(width, place, t)
                open_block(width, a, t, b, crew, start)
                if rounds:
                    store(b.units, round_columns(b.queries, t.d, for_each_query(width, 0.0), b.rounded_queries))
                place += block_size

        for tile in range(first, last, n_cells):
            count = min(n_cells, last - tile)
            n_plain = max(0, own.n_plain - tile)
            ahead = upcoming(a.k, a.v, own, min(tile + 2 * n_cells, last))
            next_tile = Cursor(tile + count, 0, 0)
            cursors = next_tile, next_tile
            place = blocks
            for crew in range(own.first_crew, own.end_crew):
                convert_tile(a.k, a.v, t, own, crew * a.crew // own.group, tile, count)
                n_safe = count if n_plain >= count or is_finite(t.values, t.dv, count) else n_plain

                if rounds and min(count, n_plain) == TILE:
                    k_unit = key_unit(t.keys, t.d)
                    v_unit = value_unit(t.values, t.dv)
                    if k_unit and v_unit:
                        round_values(t.values, t.dv, v_unit, in_tile(t.keys, 0, t.d))
                        round_keys(t.keys, t.d, k_unit)
                        for _ in range(0, n_queries, block):
                            b = block_at(width, place, t)
                            cursors = meet_rounded(width, a, t, b, k_unit, v_unit, ahead, cursors)
                            place += block_size
                        continue
                for start in range(0, n_queries, block):
                    b = block_at(width, place, t)
                    first_bias = own.biases + 4 * (tile * a.n_biases + start % t.n_tokens)
                    biases = Biases(first_bias, 4 * a.n_biases, n_plain)
                    cursors = meet(width, a, t, b, count, n_safe, biases, ahead, cursors)
                    place += block_size

        place = blocks
        for crew in range(own.first_crew, own.end_crew):
            for start in range(0, n_queries, block):
                close_block(width, a, t, block_at(width, place, t), crew, start)
                place += block_size

    return run


def _is_start_of(v: Tensor, k: Tensor) -> bool:
    """Whether each row of V is the start of K's."""
    same_place = (v.base or v) is (k.base or k) and v.offset == k.offset
    same_layout = v.type is k.type and v.nb == k.nb
    return same_place and same_layout and v.ne[0] <= k.ne[0]


def attend(plan: Plan, a: Attention, block: int, nanoseconds: float, rounds: bool) -> None:
    """Adds the step."""
    q, k, v = a[:3]
    n_chunks = sum(-(-x.ne[0] // WIDTH) for x in (k, v))
    n_crews = -(-q.ne[2] // a.crew // a.n_head_parts)
    n_blocks = n_crews * -(-a.band * a.crew // block)
    n_copies = 2 if rounds else 1  # of the queries
    n_columns = TILE + n_blocks * (SINGLE_COLUMNS + n_copies * n_chunks * WIDTH)
    scratch = n_chunks * CHUNK + n_columns * width_of(block).size
    n_tasks = a.parts.ne[3] * a.cells.ne[1] * a.n_head_parts * q.ne[3]
    code = attend_many(k.type, v.type, block, _is_start_of(v, k), rounds)
    plan.add(code, a, n_tasks, nanoseconds, scratch=scratch)

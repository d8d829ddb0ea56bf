"""Attention for many queries that see the same cells: a band's tokens, times a crew of heads that share K and V.

A vector's lanes are queries, so both products and the softmax never sum across lanes. Each tile of K and V is converted
to f32 once, and then meets the queries a block at a time. If the op allows it, a whole tile that every query sees is
multiplied in 16-bit integers instead.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pyggml.cpu.arguments import arguments, at, at_repeating, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.cell_tiles import (
    CHUNK,
    PIECE,
    TILE,
    convert_row,
    in_tile,
    is_finite,
    key_unit,
    piece_of,
    round_columns,
    round_keys,
    round_values,
    value_unit,
)
from pyggml.cpu.kernels.attention.parts import Attention, Cursor, Rows, close_part, in_a_row, rows_of
from pyggml.cpu.kernels.attention.visible import CELLS, ELSEWHERE, cell_at, cell_count, plain_count
from pyggml.cpu.kernels.rows import LOWEST, masked
from pyggml.cpu.kernels.values import WIDTH, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import (
    CACHE_LINE,
    LANES,
    REGISTERS,
    Element,
    Vec,
    as_vec,
    clear_bytes,
    dot_pairs,
    exp,
    f32,
    fma,
    helper,
    i32,
    inline,
    join,
    load,
    maximum,
    peek,
    prefetch_far,
    select,
    splat,
    store,
    tanh,
)
from pyggml.graph.types import F32, Type

NARROW, WIDE = LANES, 2 * LANES  # queries in a block

Sums = tuple[Vec, ...]
Cursors = tuple[Cursor, Cursor]  # in K and in V


class Task(NamedTuple):
    part: int
    batch: int
    first_token: int
    n_tokens: int
    d: int  # the sizes of a head, in whole chunks
    dv: int
    scores: int  # the address of a column for each cell of a tile
    keys: int  # the address of a tile, which also serves to transpose queries and results
    values: int  # of another, or of the same


class Block(NamedTuple):
    """The addresses of a block's columns."""

    peaks: int
    weights: int  # summed
    slopes: int
    queries: int  # d columns
    results: int  # dv columns
    units: int  # of the rounded queries; a kernel that does not round uses neither
    rounded_queries: int  # d / 2 columns


class Biases(NamedTuple):
    """A block's column of the mask for each cell of a tile, after the plain ones."""

    address: int
    stride: int
    n_plain: int


class Upcoming(NamedTuple):
    """The next tile, which is prefetched during the products."""

    keys: Rows
    values: Rows


@inline
def query_of(a: Attention, t: Task, crew: int, index: int) -> tuple[int, int]:
    """The token and the head. A crew's queries are its heads' in turn, tokens innermost."""
    return t.first_token + index % t.n_tokens, crew * a.crew + index // t.n_tokens


@helper
def fetch_on(rows: Rows, cursor: Cursor) -> Cursor:
    if cursor.entry > rows.end:
        return cursor
    entry, address, end = in_a_row(rows, cursor)
    prefetch_far(address)
    prefetch_far(address + CACHE_LINE)
    return Cursor(entry, min(address + 2 * CACHE_LINE, end), end)


@inline
def transpose(source: int, source_stride: int, to: int, stride: int, factor: float) -> None:
    """A square of `LANES` rows, times a factor. Each round interleaves rows that are half the square apart."""
    rows, half = [load(source + i * source_stride, f32, LANES) * factor for i in range(LANES)], LANES // 2
    in_turn = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    for _ in range(half.bit_length()):
        pairs = [join([rows[i], rows[i + half]]) for i in range(half)]
        rows = [pair[in_turn[start : start + LANES]] for pair in pairs for start in (0, LANES)]
    for i, row in enumerate(rows):
        store(to + i * stride, row)


@kernel
def attend_many(k_type: Type, v_type: Type, block: int, v_in_k: bool, rounds: bool) -> Body:
    """With `v_in_k`, V is the start of each row of K."""
    size = 4 * block  # of a column: one number for each query
    n_sums = REGISTERS // 2 * LANES // block  # columns, in half the registers
    n_cells = TILE if block == WIDE else TILE // 2  # a tile that meets few queries must not leave the L1 cache

    @inline
    def column(address: int) -> Vec:
        return load(address, f32, block)

    @inline
    def for_each_query(value: float) -> Vec:
        return splat(as_vec(value).to(f32), block)

    @inline
    def no_sums(element: Element) -> Sums:
        return (for_each_query(0.0).view(element),) * n_sums

    @inline
    def columns(address: int, element: Element, factor: Vec | float = 1) -> Sums:
        return tuple(column(address + i * size).view(element) * factor for i in range(n_sums))

    @inline
    def as_floats(sums: Sums, units: Vec) -> Sums:
        return tuple(values.to(f32) * units for values in sums)

    @inline
    def plus(sums: Sums, others: Sums) -> Sums:
        return tuple(map(Vec.__add__, sums, others))

    @inline
    def store_columns(address: int, sums: Sums) -> None:
        for i, values in enumerate(sums):
            store(address + i * size, values)

    @inline
    def add_outer_products(sums: Sums, factors: int, numbers: int, next_factor: int, next_sum: int) -> Sums:
        """For each of `CELLS` columns of factors, adds it times a number to each sum. Those of i32 sums are pairs."""
        element = sums[0].element
        add_product = fma if element is f32 else dot_pairs
        for n in range(CELLS):
            factor, first = column(factors + n * size).view(element), numbers + n * next_factor
            sums = tuple(add_product(factor, peek(first + i * next_sum, element), old) for i, old in enumerate(sums))
        return sums

    @inline
    def add_visible(sums: Sums, weights: Vec, numbers: int, biases: Vec) -> Sums:
        """A weight of 0 would not hide a NaN."""
        hidden = biases.equals(-math.inf)
        return tuple(select(hidden, old, fma(weights, peek(numbers + 4 * i, f32), old)) for i, old in enumerate(sums))

    @inline
    def block_at(address: int, t: Task) -> Block:
        return Block._make(address + i * size for i in (0, 1, 2, 3, 3 + t.d, 3 + t.d + t.dv, 4 + t.d + t.dv))

    @helper
    def open_block(a: Attention, t: Task, b: Block, crew: int, start: int) -> None:
        """The last block of a crew is filled up with its last query."""
        store(b.peaks, for_each_query(LOWEST))
        clear_bytes(b.weights, size)
        clear_bytes(b.results, t.dv * size)
        for lane in range(block):
            token, head = query_of(a, t, crew, min(start + lane, t.n_tokens * a.crew - 1))
            store(b.slopes + 4 * lane, peek(at(a.slopes) + 4 * head, f32))
            convert_row(F32, at(a.q, token, head, t.batch), a.q.ne[0], t.keys + lane * PIECE)
        for i in range(0, t.d, LANES):
            for lane in range(0, block, LANES):
                transpose(in_tile(t.keys, lane, i), PIECE, b.queries + i * size + 4 * lane, size, a.scale)
        if rounds:
            store(b.units, round_columns(b.queries, t.d, for_each_query(0.0), b.rounded_queries))

    @helper
    def score(t: Task, element: Element, queries: int, d: int, count: int, ahead: Rows, cursor: Cursor) -> Cursor:
        for chunk in range(0, d, WIDTH):
            for row in range(0, count, n_sums):
                sums = columns(t.scores + row * size, element) if chunk else no_sums(element)
                keys = in_tile(t.keys, row, chunk)
                for i in range(0, min(WIDTH, d - chunk), CELLS):
                    sums = add_outer_products(sums, queries + (chunk + i) * size, keys + 4 * i, 4, PIECE)
                    cursor = fetch_on(ahead, cursor)
                store_columns(t.scores + row * size, sums)
        return cursor

    @helper
    def weigh(scores: int, b: Block, softcap: float, count: int, biases: Biases) -> Vec:
        """Turns the scores into weights. Gives the factor that takes earlier sums to the new peaks."""
        for row in range(count if softcap else 0):
            store(scores + row * size, tanh(column(scores + row * size) * (1.0 / softcap)) * softcap)
        for row in range(biases.n_plain, count):
            bias = column(biases.address + row * biases.stride)
            store(scores + row * size, masked(column(scores + row * size), bias, column(b.slopes)))
        peaks = column(b.peaks)
        for row in range(0, count, 2):
            peaks = maximum(peaks, maximum(column(scores + row * size), column(scores + row * size + size)))
        decay = exp(column(b.peaks) - peaks)
        weights = column(b.weights) * decay
        for row in range(count):
            weight = exp(column(scores + row * size) - peaks)
            store(scores + row * size, weight)
            weights += weight
        store(b.peaks, peaks)
        store(b.weights, weights)
        return decay

    @helper
    def meet(
        a: Attention, t: Task, b: Block, count: int, n_safe: int, own: Biases, ahead: Upcoming, cursors: Cursors
    ) -> Cursors:
        """Adds a tile to a block's results. Its cells from `n_safe` on may hold what must be hidden."""
        next_k, next_v = score(t, f32, b.queries, a.k.ne[0], count, ahead.keys, cursors[0]), cursors[1]
        decay = weigh(t.scores, b, a.softcap, count, own)
        for i in range(0, a.v.ne[0], n_sums):
            sums, numbers = columns(b.results + i * size, f32, decay), in_tile(t.values, 0, i)
            for row in range(0, n_safe, CELLS):
                sums = add_outer_products(sums, t.scores + row * size, numbers + row * PIECE, PIECE, 4)
                next_v = fetch_on(ahead.values, next_v)
            for row in range(n_safe, count):
                bias = column(own.address + row * own.stride)
                sums = add_visible(sums, column(t.scores + row * size), numbers + row * PIECE, bias)
            store_columns(b.results + i * size, sums)
        return next_k, next_v

    @helper
    def meet_rounded(
        a: Attention, t: Task, b: Block, k_unit: Vec, v_unit: Vec, ahead: Upcoming, cursors: Cursors
    ) -> Cursors:
        """The same for a rounded tile."""
        next_k, next_v = score(t, i32, b.rounded_queries, t.d // 2, TILE, ahead.keys, cursors[0]), cursors[1]
        units = column(b.units) * k_unit
        for scores in range(t.scores, t.scores + TILE * size, n_sums * size):
            store_columns(scores, as_floats(columns(scores, i32), units))
        decay = weigh(t.scores, b, a.softcap, TILE, Biases(0, 0, TILE))
        units = round_columns(t.scores, TILE, for_each_query(0.0), t.scores) * v_unit
        for i in range(0, a.v.ne[0], n_sums):
            sums, numbers = no_sums(i32), in_tile(t.keys, 0, t.d + i)
            for row in range(0, TILE // 2, CELLS):
                sums = add_outer_products(sums, t.scores + row * size, numbers + row * PIECE, PIECE, 4)
                next_v = fetch_on(ahead.values, next_v)
            store_columns(b.results + i * size, plus(as_floats(sums, units), columns(b.results + i * size, f32, decay)))
        return next_k, next_v

    @helper
    def close_block(a: Attention, t: Task, b: Block, crew: int, start: int) -> None:
        for i in range(0, t.dv, LANES):
            for lane in range(0, block, LANES):
                transpose(b.results + i * size + 4 * lane, size, in_tile(t.keys, lane, i), PIECE, 1.0)
        for lane in range(min(block, t.n_tokens * a.crew - start)):
            token, head = query_of(a, t, crew, start + lane)
            query, peak, weight = (
                t.batch * a.q.ne[1] + token,
                peek(b.peaks + 4 * lane, f32),
                peek(b.weights + 4 * lane, f32),
            )
            factor = close_part(a, head, query, t.part, peak, weight)
            for i in range(0, t.dv, WIDTH):
                write(F32, at(a.parts, head, query, t.part), i, piece_of(t.keys, lane, i) * factor, a.v.ne[0])

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a = arguments(address, Attention)
        q, k, v, n_parts = a.q, a.k, a.v, a.parts.ne[3]
        part, band, rest = unravel(task, n_parts, a.cells.ne[1])
        first_crew, last_crew = share(q.ne[2] // a.crew, rest % a.n_head_parts, a.n_head_parts)
        batch, first_head, group = rest // a.n_head_parts, first_crew * a.crew, q.ne[2] // k.ne[2]
        cells, biases = at_repeating(a.cells, band, first_head, batch), at_repeating(a.biases, band, first_head, batch)
        if cell_count(cells) == ELSEWHERE:
            return
        first, last = share(cell_count(cells), part, n_parts, CELLS)
        first_kv, last_kv, kv_batch = (
            first_head // group,
            (last_crew * a.crew - 1) // group,
            batch // (q.ne[3] // k.ne[3]),
        )

        d, dv = (k.ne[0] + WIDTH - 1) // WIDTH * WIDTH, (v.ne[0] + WIDTH - 1) // WIDTH * WIDTH
        keys, n_tokens = scratch + TILE * size, min(a.band, q.ne[1] - band * a.band)
        values, blocks = keys if v_in_k else in_tile(keys, 0, d), in_tile(keys, 0, d + dv)
        t = Task(part, batch, band * a.band, n_tokens, d, dv, scratch, keys, values)
        n_queries, block_size = t.n_tokens * a.crew, (4 + d + dv + rounds * d // 2) * size

        place = blocks
        for crew in range(first_crew, last_crew):
            for start in range(0, n_queries, block):
                open_block(a, t, block_at(place, t), crew, start)
                place += block_size

        for tile in range(first, last, n_cells):
            count, n_plain, place = min(n_cells, last - tile), max(0, plain_count(cells) - tile), blocks
            next_keys = rows_of(k_type, k, first_kv, last_kv, kv_batch, cells, min(tile + 2 * n_cells, last))
            next_values = rows_of(v_type, v, first_kv, last_kv, kv_batch, cells, 0 if v_in_k else next_keys.end)
            ahead, cursors = Upcoming(next_keys, next_values), (Cursor(tile + count, 0, 0), Cursor(tile + count, 0, 0))
            for crew in range(first_crew, last_crew):
                kv_head = crew * a.crew // group
                for row in range((count + n_sums - 1) // n_sums * n_sums):
                    cell = cell_at(cells, tile + min(row, count - 1))
                    convert_row(k_type, at(k, cell, kv_head, kv_batch), k.ne[0], t.keys + row * PIECE)
                    if not v_in_k:
                        convert_row(v_type, at(v, cell, kv_head, kv_batch), v.ne[0], values + row * PIECE)
                n_safe = count if n_plain >= count or is_finite(values, dv, count) else n_plain

                if rounds and min(count, n_plain) == TILE:
                    k_unit, v_unit = key_unit(keys, d), value_unit(values, dv)
                    if k_unit and v_unit:
                        round_values(values, dv, v_unit, in_tile(keys, 0, d))
                        round_keys(keys, d, k_unit)
                        for _ in range(0, n_queries, block):
                            cursors = meet_rounded(a, t, block_at(place, t), k_unit, v_unit, ahead, cursors)
                            place += block_size
                        continue
                for start in range(0, n_queries, block):
                    own = Biases(biases + 4 * (tile * a.n_biases + start % t.n_tokens), 4 * a.n_biases, n_plain)
                    cursors = meet(a, t, block_at(place, t), count, n_safe, own, ahead, cursors)
                    place += block_size

        place = blocks
        for crew in range(first_crew, last_crew):
            for start in range(0, n_queries, block):
                close_block(a, t, block_at(place, t), crew, start)
                place += block_size

    return run


def attend(plan: Plan, a: Attention, block: int, nanoseconds: float, rounds: bool) -> None:
    """Adds the step."""
    q, k, v = a[:3]
    v_in_k = (v.base or v, v.offset, v.type, v.nb) == (k.base or k, k.offset, k.type, k.nb) and v.ne[0] <= k.ne[0]
    n_chunks = sum(-(-x.ne[0] // WIDTH) for x in (k, v))
    n_blocks = -(-q.ne[2] // a.crew // a.n_head_parts) * -(-a.band * a.crew // block)
    scratch = n_chunks * CHUNK + 4 * block * (TILE + n_blocks * (4 + (1 + rounds) * n_chunks * WIDTH))
    n_tasks = a.parts.ne[3] * a.cells.ne[1] * a.n_head_parts * q.ne[3]
    plan.add(attend_many(k.type, v.type, block, v_in_k, rounds), a, n_tasks, nanoseconds, scratch=scratch)

"""Attention for many queries that see the same cells: a band's tokens, times a crew of heads that share K and V.

A vector's lanes are queries, so both products and the softmax never sum across lanes. Each tile of K and V is converted
to f32 once, and then meets the queries a block at a time.
"""

from __future__ import annotations

import math
from typing import Any

from pyggml.cpu.arguments import arguments, at, at_repeating, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.parts import Attention, Cursor, Rows, close_part, rows_of
from pyggml.cpu.kernels.attention.visible import CELLS, ELSEWHERE, cell_at, cell_count, plain_count
from pyggml.cpu.kernels.rows import LOWEST, masked
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import (
    CACHE_LINE,
    LANES,
    REGISTERS,
    Vec,
    as_vec,
    clear_bytes,
    exp,
    f32,
    fma,
    helper,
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
    total,
)
from pyggml.graph.types import F32, Type

NARROW, WIDE = LANES, 2 * LANES  # queries in a block
TILE = 32  # cells

# A converted tile is [WIDTH, TILE, n_chunks], so that its strides are constants, and a chunk fits the L1 cache.
PIECE, CHUNK = 4 * WIDTH, 4 * WIDTH * TILE + CACHE_LINE

Sums = tuple[Vec, ...]


@helper
def fetch_on(rows: Rows, cursor: Cursor) -> Cursor:
    entry, offset = cursor
    if entry >= rows.end:
        return cursor
    line = rows.address + cell_at(rows.cells, entry) * rows.stride + offset
    prefetch_far(line)
    prefetch_far(line + CACHE_LINE)
    offset += 2 * CACHE_LINE
    return Cursor(entry, offset) if offset < rows.size else Cursor(entry + 1, 0)


@helper
def convert_row(type: Type, row: int, length: int, to: int) -> None:
    """Into its place in a tile, filled up with zeros."""
    for i in range(0, length, WIDTH):
        store(to + i // WIDTH * CHUNK, read(type, row, i, length))


@helper
def is_finite(tile: int, length: int, count: int) -> bool:
    zeros = filled(0.0)
    for i in range(0, length, WIDTH):
        for cell in range(count):
            zeros = fma(read(F32, tile + i // WIDTH * CHUNK + cell * PIECE, 0), 0.0, zeros)
    return bool(total(zeros) == 0)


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
def attend_many(k_type: Type, v_type: Type, block: int, v_in_k: bool) -> Body:
    """With `v_in_k`, V is the start of each row of K."""
    size = 4 * block  # of a column: one number for each query
    n_sums = REGISTERS // 2 * LANES // block  # columns, in half the registers

    @inline
    def column(address: int) -> Vec:
        return load(address, f32, block)

    @inline
    def for_each_query(value: float) -> Vec:
        return splat(as_vec(value).to(f32), block)

    @inline
    def no_sums() -> Sums:
        return (for_each_query(0.0),) * n_sums

    @inline
    def columns(address: int, factor: Vec | float = 1.0) -> Sums:
        return tuple(column(address + i * size) * factor for i in range(n_sums))

    @inline
    def store_columns(address: int, sums: Sums) -> None:
        for i, values in enumerate(sums):
            store(address + i * size, values)

    @inline
    def add_outer_products(sums: Sums, factors: int, numbers: int, next_factor: int, next_sum: int) -> Sums:
        """For each of `CELLS` columns of factors, adds it times a number to each sum."""
        for n in range(CELLS):
            factor, first = column(factors + n * size), numbers + n * next_factor
            sums = tuple(fma(factor, peek(first + i * next_sum, f32), so_far) for i, so_far in enumerate(sums))
        return sums

    @inline
    def add_visible(sums: Sums, weights: Vec, numbers: int, biases: Vec) -> Sums:
        """A weight of 0 would not hide a NaN."""
        hidden = biases.equals(-math.inf)
        return tuple(select(hidden, old, fma(weights, peek(numbers + 4 * i, f32), old)) for i, old in enumerate(sums))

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
        kv_heads, kv_batch = (first_head // group, (last_crew * a.crew - 1) // group), batch // (q.ne[3] // k.ne[3])

        # A crew's queries are its heads' in turn, tokens innermost. The last block is filled up with the last query.
        first_token, n_tokens = band * a.band, min(a.band, q.ne[1] - band * a.band)
        n_queries, d, dv = (
            n_tokens * a.crew,
            (k.ne[0] + WIDTH - 1) // WIDTH * WIDTH,
            (v.ne[0] + WIDTH - 1) // WIDTH * WIDTH,
        )
        scores, keys = scratch, scratch + TILE * size
        values = keys if v_in_k else keys + d // WIDTH * CHUNK
        # A block's state is the columns of its peaks, summed weights and slopes, then d of queries and dv of results.
        states, state_size = keys + (d + dv) // WIDTH * CHUNK, (3 + d + dv) * size

        state = states
        for crew in range(first_crew, last_crew):
            for start in range(0, n_queries, block):
                store(state, for_each_query(LOWEST))
                clear_bytes(state + size, size)
                clear_bytes(state + (3 + d) * size, dv * size)
                for lane in range(block):
                    token, head, _ = unravel(min(start + lane, n_queries - 1), n_tokens, a.crew)
                    head += crew * a.crew
                    store(state + 2 * size + 4 * lane, peek(at(a.slopes) + 4 * head, f32))
                    convert_row(F32, at(q, first_token + token, head, batch), k.ne[0], keys + lane * PIECE)
                for i in range(0, d, LANES):
                    for lane in range(0, block, LANES):
                        source = keys + i // WIDTH * CHUNK + i % WIDTH * 4 + lane * PIECE
                        transpose(source, PIECE, state + (3 + i) * size + 4 * lane, size, a.scale)
                state += state_size

        for tile in range(first, last, TILE):
            count, state = min(TILE, last - tile), states
            n_plain = max(0, plain_count(cells) - tile)
            next_keys = rows_of(k_type, k, kv_heads[0], kv_heads[1], kv_batch, cells, min(tile + 2 * TILE, last))
            next_values = rows_of(v_type, v, kv_heads[0], kv_heads[1], kv_batch, cells, 0 if v_in_k else next_keys.end)
            next_k = next_v = Cursor(tile + count, 0)
            for crew in range(first_crew, last_crew):
                kv_head = crew * a.crew // group
                for row in range((count + n_sums - 1) // n_sums * n_sums):
                    cell = cell_at(cells, tile + min(row, count - 1))
                    convert_row(k_type, at(k, cell, kv_head, kv_batch), k.ne[0], keys + row * PIECE)
                    if not v_in_k:
                        convert_row(v_type, at(v, cell, kv_head, kv_batch), v.ne[0], values + row * PIECE)
                can_leak = n_plain < count and not is_finite(values, dv, count)

                for start in range(0, n_queries, block):
                    for chunk in range(0, d, WIDTH):
                        for row in range(0, count, n_sums):
                            sums = columns(scores + row * size) if chunk else no_sums()
                            numbers = keys + chunk // WIDTH * CHUNK + row * PIECE
                            for i in range(0, min(WIDTH, k.ne[0] - chunk), CELLS):
                                sums = add_outer_products(
                                    sums, state + (3 + chunk + i) * size, numbers + 4 * i, 4, PIECE
                                )
                                next_k = fetch_on(next_keys, next_k)
                            store_columns(scores + row * size, sums)

                    own_biases, stride = biases + 4 * (tile * a.n_biases + start % n_tokens), 4 * a.n_biases
                    for row in range(count if a.softcap else 0):
                        store(scores + row * size, tanh(column(scores + row * size) * (1.0 / a.softcap)) * a.softcap)
                    for row in range(n_plain, count):
                        bias, slopes = column(own_biases + row * stride), column(state + 2 * size)
                        store(scores + row * size, masked(column(scores + row * size), bias, slopes))
                    peak = column(state)
                    for row in range(0, count, 2):
                        peak = maximum(peak, maximum(column(scores + row * size), column(scores + row * size + size)))
                    decay = exp(column(state) - peak)  # what has been summed so far was relative to the old peak
                    weights = column(state + size) * decay
                    for row in range(count):
                        weight = exp(column(scores + row * size) - peak)
                        store(scores + row * size, weight)
                        weights += weight
                    store(state, peak)
                    store(state + size, weights)

                    n_safe = n_plain if can_leak else count
                    for i in range(0, v.ne[0], n_sums):
                        sums = columns(state + (3 + d + i) * size, decay)
                        numbers = values + i // WIDTH * CHUNK + i % WIDTH * 4
                        for row in range(0, n_safe, CELLS):
                            sums = add_outer_products(sums, scores + row * size, numbers + row * PIECE, PIECE, 4)
                            next_v = fetch_on(next_values, next_v)
                        for row in range(n_safe, count):
                            bias = column(own_biases + row * stride)
                            sums = add_visible(sums, column(scores + row * size), numbers + row * PIECE, bias)
                        store_columns(state + (3 + d + i) * size, sums)
                    state += state_size

        state = states
        for crew in range(first_crew, last_crew):
            for start in range(0, n_queries, block):
                for i in range(0, dv, LANES):
                    for lane in range(0, block, LANES):
                        to = keys + i // WIDTH * CHUNK + i % WIDTH * 4 + lane * PIECE
                        transpose(state + (3 + d + i) * size + 4 * lane, size, to, PIECE, 1.0)
                for lane in range(min(block, n_queries - start)):
                    token, head, _ = unravel(start + lane, n_tokens, a.crew)
                    head, query = head + crew * a.crew, batch * q.ne[1] + first_token + token
                    own: Any = state + 4 * lane
                    factor = close_part(a, head, query, part, peek(own, f32), peek(own + size, f32))
                    for i in range(0, dv, WIDTH):
                        results = read(F32, keys + i // WIDTH * CHUNK + lane * PIECE, 0) * factor
                        write(F32, at(a.parts, head, query, part), i, results, v.ne[0])
                state += state_size

    return run


def attend(plan: Plan, a: Attention, block: int, nanoseconds: float) -> None:
    """Adds the step."""
    q, k, v = a[:3]
    v_in_k = (v.base or v, v.offset, v.type, v.nb) == (k.base or k, k.offset, k.type, k.nb) and v.ne[0] <= k.ne[0]
    n_chunks = sum(-(-x.ne[0] // WIDTH) for x in (k, v))
    n_blocks = -(-q.ne[2] // a.crew // a.n_head_parts) * -(-a.band * a.crew // block)
    scratch = n_chunks * CHUNK + 4 * block * (TILE + n_blocks * (3 + n_chunks * WIDTH))
    n_tasks = a.parts.ne[3] * a.cells.ne[1] * a.n_head_parts * q.ne[3]
    plan.add(attend_many(k.type, v.type, block, v_in_k), a, n_tasks, nanoseconds, scratch=scratch)

"""Attention for decoding, which is bound by reading the cache. A vector's lanes are a head's dimensions.

A task takes one part of a token's visible cells, for all heads, so it reads whole rows of the cache, each once. The
heads that share a row are computed in crews, whose sums stay in registers. A second step merges the parts.
"""

from __future__ import annotations

from typing import NamedTuple, cast

from pyggml.cpu.arguments import Written, arguments, at, at_most, at_repeating, row_of, share, share_rows, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.many_tokens import fetch_row
from pyggml.cpu.kernels.attention.visible import CELLS, ELSEWHERE, Lists, cell_at, cell_count
from pyggml.cpu.kernels.rows import LOWEST, Bias, masked, normalizer
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import (
    LANES,
    Vec,
    clear_bytes,
    exp,
    f32,
    fma,
    fold,
    helper,
    inline,
    join,
    load,
    maximum,
    peek,
    pinned,
    select,
    splat,
    store,
    tanh,
    total,
    totals,
)
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32, Type

CREW = 4 if LANES == 16 else 2  # heads, at most
SCORES = CELLS * CREW  # the lanes of a vector of scores, heads innermost
TILE = 32  # cells

# A crew's record is a vector of peaks, one of summed weights, and then each head's weighted sum of V.
PEAKS, WEIGHTS, RESULTS = 0, 4 * SCORES, 8 * SCORES

Sums = tuple[Vec, ...]
Addresses = tuple[int, ...]
Cursor = tuple[int, int]  # what to prefetch next: a place in the list of cells, and a byte of that row


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cells: Tensor
    biases: Tensor
    slopes: Tensor
    out: Written  # records [size, n_crews * n_head_kv, n_parts, n_tokens * n_batches]
    scale: float
    softcap: float
    result_size: int  # bytes for a head in a record


@inline
def scores_at(address: int) -> Vec:
    return load(address, f32, SCORES)


@inline
def lowest_peaks() -> Vec:
    return splat(LOWEST, SCORES)


@inline
def over_cells(peaks: Vec) -> Vec:
    """Each head's largest lane, in all its lanes."""
    return splat(fold(peaks, maximum, CREW), SCORES)


@inline
def rows_of(head: int, stride: int, cells: int, index: int) -> Addresses:
    return tuple(head + cell_at(cells, index + i) * stride for i in range(CELLS))


@inline
def biases_at(address: int) -> Vec:
    return load(address, f32, CELLS)[[lane // CREW for lane in range(SCORES)]]


@inline
def fetch_on(type: Type, cache: Tensor, batch: int, cells: int, last: int, step: int, cursor: Cursor) -> Cursor:
    """Prefetches this crew's share of as many bytes as `CELLS` pieces of `WIDTH` values have, and moves the cursor.

    The cursor runs along whole rows. Following the reads, head by head, gives little more than half the bandwidth.
    """
    index, offset = cursor
    row = at(cache, cell_at(cells, at_most(index, last - 1)), 0, batch)
    for i in range(CELLS):
        fetch_row(type, row + offset + i * step, 0)
    offset, size = offset + CELLS * step, cache.ne[2] * (cache.ne[0] // type.block_size * type.type_size)
    return cast(Cursor, (select(offset < size, index, index + 1), select(offset < size, offset, offset - size)))


@kernel
def attend_few(k_type: Type, v_type: Type, n_heads: int, ragged: bool) -> Body:
    """For crews of `n_heads`. A `ragged` head's size is no multiple of `WIDTH`."""
    k_piece, v_piece = (WIDTH * type.type_size // type.block_size for type in (k_type, v_type))  # bytes

    @inline
    def crew_of(a: Attention, token: int, batch: int, first: int, end: int) -> tuple[Addresses, Vec]:
        """The queries and the slopes. A crew that is short of heads takes its last one again."""
        heads = [at_most(first + i, end - 1) for i in range(CREW)]
        slopes = join([peek(at(a.slopes) + 4 * head, f32) for head in heads])
        return tuple(at(a.q, token, head, batch) for head in heads[:n_heads]), splat(slopes, SCORES)

    @inline
    def no_products() -> Sums:
        return (splat(0.0, LANES),) * SCORES

    @inline
    def add_products(sums: Sums, queries: Addresses, rows: Addresses, index: int, size: int) -> Sums:
        end, grown = size if ragged else None, list(sums)
        qs = [read(F32, query, index, end).split(LANES) for query in queries]
        for cell, row in enumerate(rows):
            for piece, key in enumerate(read(k_type, row, index, end).split(LANES)):
                for head in range(n_heads):
                    grown[cell * CREW + head] = fma(key, qs[head][piece], grown[cell * CREW + head])
        return tuple(grown)

    @inline
    def summed(sums: Sums) -> Vec:
        return totals(sums)

    @inline
    def decayed_results(results: int, stride: int, index: int, decay: Vec) -> Sums:
        return tuple(read(F32, results + head * stride, index) * decay[head] for head in range(n_heads))

    @inline
    def add_values(sums: Sums, weights: int, rows: Addresses, index: int, size: int) -> Sums:
        for cell, row in enumerate(rows):
            values = read(v_type, row, index, size if ragged else None)
            shares = [peek(weights + 4 * (cell * CREW + head), f32) for head in range(n_heads)]
            sums = tuple(pinned(fma(values, share, so_far)) for share, so_far in zip(shares, sums, strict=True))
        return sums

    @inline
    def store_results(results: int, stride: int, index: int, sums: Sums) -> None:
        for head, values in enumerate(sums):
            write(F32, results + head * stride, index, values)

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a = arguments(address, Attention)
        q, k, v, records = a.q, a.k, a.v, a.out
        part, token, batch = unravel(task, records.ne[2], q.ne[1])
        cells, biases = at_repeating(a.cells, token, 0, batch), at_repeating(a.biases, token, 0, batch)
        if cell_count(cells) == ELSEWHERE:
            return
        first, last = share(cell_count(cells), part, records.ne[2], CELLS)
        group, n_crews, kv_batch = q.ne[2] // k.ne[2], records.ne[1] // k.ne[2], batch // (q.ne[3] // k.ne[3])
        own = at(records, 0, part, batch * q.ne[1] + token)
        clear_bytes(own, records.nb[2])
        for crew in range(records.ne[1]):
            store(own + crew * records.nb[1] + PEAKS, lowest_peaks())

        k_step, v_step = k_piece // n_crews, v_piece // n_crews
        for start in range(first, last, TILE):
            end = min(start + TILE, last)
            next_k = next_v = end, 0
            for index in range(records.ne[1]):
                crew, kv_head, _ = unravel(index, n_crews, k.ne[2])
                keys, values = at(k, 0, kv_head, kv_batch), at(v, 0, kv_head, kv_batch)
                queries, slopes = crew_of(a, token, batch, kv_head * group + crew * n_heads, (kv_head + 1) * group)
                record = own + index * records.nb[1]

                peaks = old_peaks = scores_at(record + PEAKS)
                for cell in range(start, end, CELLS):
                    rows = rows_of(keys, k.nb[1], cells, cell)
                    sums = no_products()
                    for i in range(0, k.ne[0], WIDTH):
                        sums = add_products(sums, queries, rows, i, k.ne[0])
                        next_k = fetch_on(k_type, k, kv_batch, cells, last, k_step, next_k)
                    scores = summed(sums) * a.scale
                    if a.softcap:
                        scores = tanh(scores * (1.0 / a.softcap)) * a.softcap
                    scores = masked(scores, biases_at(biases + 4 * cell), slopes)
                    store(scratch + 4 * CREW * (cell - start), scores)
                    peaks = maximum(peaks, scores)

                peaks = over_cells(peaks)
                decay = exp(old_peaks - peaks)  # what has been summed so far was relative to the old peaks
                weights = scores_at(record + WEIGHTS) * decay
                for cell in range(start, end, CELLS):
                    weight = exp(scores_at(scratch + 4 * CREW * (cell - start)) - peaks)
                    store(scratch + 4 * CREW * (cell - start), weight)
                    weights += weight
                store(record + PEAKS, peaks)
                store(record + WEIGHTS, weights)

                for i in range(0, v.ne[0], WIDTH):
                    results = decayed_results(record + RESULTS, a.result_size, i, decay)
                    for cell in range(start, end, CELLS):
                        rows = rows_of(values, v.nb[1], cells, cell)
                        results = add_values(results, scratch + 4 * CREW * (cell - start), rows, i, v.ne[0])
                        next_v = fetch_on(v_type, v, kv_batch, cells, last, v_step, next_v)
                    store_results(record + RESULTS, a.result_size, i, results)

    return run


class Merge(NamedTuple):
    records: Tensor
    cells: Tensor
    sinks: Tensor
    out: Written  # [dv, n_head, n_tokens, n_batches]
    group: int  # heads for each KV head
    n_heads: int  # in a crew
    result_size: int


@inline
def head_weights(address: int) -> Vec:
    """The sum of one head's lanes."""
    return total(join([peek(address + 4 * CREW * cell, f32) for cell in range(CELLS)]))  # type: ignore[no-any-return]


@helper
def merge_head(m: Merge, record: int, slot: int, sink: Vec, result: int, decays: int) -> None:
    n_parts, stride, peak = m.records.ne[2], m.records.nb[2], maximum(sink, LOWEST)
    for part in range(n_parts):
        peak = maximum(peak, peek(record + part * stride + PEAKS + 4 * slot, f32))
    weights = filled(0.0)
    for part in range(n_parts):
        decay = exp(peek(record + part * stride + PEAKS + 4 * slot, f32) - peak)
        store(decays + 4 * part, decay)
        weights += decay * head_weights(record + part * stride + WEIGHTS + 4 * slot)
    factor = normalizer(weights, sink, peak)
    for i in range(0, m.out.ne[0], WIDTH):
        sums = filled(0.0)
        for part in range(n_parts):
            values = read(F32, record + part * stride + RESULTS + slot * m.result_size, i)
            sums = fma(values, peek(decays + 4 * part, f32), sums)
        write(F32, result, i, sums * factor, m.out.ne[0])


@kernel
def merge_parts() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        m = arguments(address, Merge)
        n_crews = (m.group + m.n_heads - 1) // m.n_heads
        first, last = share_rows(m.out, task, n_tasks)
        for row in range(first, last):
            head, token, batch = row_of(m.out, row)
            if cell_count(at_repeating(m.cells, token, 0, batch)) == ELSEWHERE:
                continue
            slot, crew, _ = unravel(head % m.group, m.n_heads, n_crews)
            record = at(m.records, head // m.group * n_crews + crew, 0, batch * m.out.ne[2] + token)
            merge_head(m, record, slot, peek(at(m.sinks) + 4 * head, f32), at(m.out, head, token, batch), scratch)

    return run


def attend(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, lists: Lists, bias: Bias, scoring: Scoring, out: Tensor
) -> None:
    """Adds the steps."""
    cells, biases, _ = lists
    group, n_queries, n_kv = q.ne[2] // k.ne[2], q.ne[1] * q.ne[3], k.ne[1]
    n_crews = -(-group // CREW)
    n_heads, result_size = -(-group // n_crews), 4 * -(-v.ne[0] // WIDTH) * WIDTH
    nanoseconds = n_queries * n_kv * q.ne[2] * (k.ne[0] + v.ne[0]) / 40
    # Each part costs a record to merge, so there are no more of them than keep every thread busy.
    n_parts = max(1, min(plan.n_tasks(n_kv // TILE, nanoseconds / n_queries), -(-plan.n_threads // n_queries)))
    records = raw_tensor(
        F32, ((RESULTS + n_heads * result_size) // 4, n_crews * k.ne[2], n_parts, n_queries), "records"
    )

    code = attend_few(k.type, v.type, n_heads, bool(k.ne[0] % WIDTH or v.ne[0] % WIDTH))
    attention = Attention(q, k, v, cells, biases, bias.slopes, records, scoring.scale, scoring.softcap, result_size)
    plan.add(code, attention, n_queries * n_parts, nanoseconds, scratch=4 * CREW * TILE)
    merge = Merge(records, cells, bias.sinks, out, group, n_heads, result_size)
    plan.add_split(merge_parts(), merge, n_queries * q.ne[2], out.nelements * n_parts * 0.3, scratch=4 * n_parts)

"""What both attention kernels take and give.

A task takes some heads, for one part of a list of cells. Its results are those of attention to that part alone. Where
there are several parts, a last step averages them by the weight that each has found.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.visible import cell_at
from pyggml.cpu.kernels.rows import LOWEST, normalizer
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, exp, f32, fma, helper, inline, maximum, peek, select, store
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, Type


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    slopes: Tensor
    sinks: Tensor
    parts: Written  # [dv, n_head, n_tokens * n_batches, n_parts]
    weights: Written  # [2, ...] for the same: the peak score, and the sum of `exp(score - peak)`
    scale: float
    softcap: float
    window: int  # as in `Scoring`
    cells: Tensor  # these four describe the `Lists`
    biases: Tensor
    band: int
    n_biases: int
    crew: int  # heads that are computed together
    n_head_parts: int


class Cursor(NamedTuple):
    """What to prefetch next. It runs along the cache's rows, which gives nearly twice the bandwidth of head by head."""

    entry: int  # the next row's place in the list of cells
    address: int
    end: int  # of the present row


class CacheBytes(NamedTuple):
    """The bytes of the cache that the cursor covers."""

    address: int  # of the task's first head
    stride: int
    size: int
    cells: int
    end: int  # in the list


@inline
def cache_bytes(type: Type, cache: Tensor, first: int, last: int, batch: int, cells: int, end: int) -> CacheBytes:
    size = (last - first) * cache.nb[2] + cache.ne[0] // type.block_size * type.type_size
    return CacheBytes(at(cache, 0, first, batch), cache.nb[1], size, cells, end)


@helper
def in_a_row(rows: CacheBytes, cursor: Cursor) -> Cursor:
    """The cursor, taken on to the next row if it has left its own."""
    if cursor.address < cursor.end:
        return cursor
    start = rows.address + cell_at(rows.cells, min(cursor.entry, rows.end - 1)) * rows.stride
    return Cursor(cursor.entry + 1, start + cursor.address - cursor.end, start + rows.size)


@helper
def close_part(a: Attention, head: int, query: int, part: int, peak: Vec, weight: Vec) -> Vec:
    """Records a part's weight, with the sink's if it is the first. Gives the factor for its weighted sum of V."""
    sink: Any = peek(at(a.sinks) + 4 * head, f32) if part == 0 else np.float32(-math.inf)
    top = maximum(peak, sink)
    decay = exp(peak - top)
    store(at(a.weights, head, query, part), top)
    store(at(a.weights, head, query, part) + 4, fma(weight, decay, exp(sink - top)))
    return decay * normalizer(weight * decay, sink, top)


class Merge(NamedTuple):
    parts: Tensor
    weights: Tensor
    out: Written  # contiguous


@kernel
def merge_parts() -> Body:
    def run(address: int, task: int, n_tasks: int, shares: int) -> None:
        parts, weights, out = arguments(address, Merge)
        dv, n_head, n_queries, n_parts = parts.ne
        first, last = share(n_head * n_queries, task, n_tasks)
        for row in range(first, last):
            head, query, _ = unravel(row, n_head, n_queries)
            peak = np.float32(LOWEST)
            whole = np.float32(0)
            for part in range(n_parts):
                peak = max(peak, peek(at(weights, head, query, part), f32))
            for part in range(n_parts):
                record = at(weights, head, query, part)
                store(shares + 4 * part, exp(peek(record, f32) - peak) * peek(record + 4, f32))
                whole += peek(shares + 4 * part, f32)
            for i in range(0, dv, WIDTH):
                sums = filled(0.0)
                for part in range(n_parts):
                    sums = fma(read(F32, at(parts, head, query, part), i, dv), peek(shares + 4 * part, f32), sums)
                factor = select(bool(whole == 0), 0.0, 1.0 / float(whole))
                write(F32, at(out) + 4 * dv * row, i, sums * factor, dv)

    return run


def merge(plan: Plan, parts: Tensor, weights: Tensor, out: Tensor) -> None:
    """Adds the step."""
    n_rows = parts.ne[1] * parts.ne[2]
    nanoseconds = 0.2 * parts.nelements + 10 * weights.nelements
    plan.add_split(merge_parts(), Merge(parts, weights, out), n_rows, nanoseconds, scratch=4 * parts.ne[3])

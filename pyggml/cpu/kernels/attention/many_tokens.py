"""Attention for a prompt. A vector's lanes are tokens, so both products and the softmax never sum across lanes.

A task takes one head of a band of tokens. It converts each tile of K and V to f32 once for the whole band.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, at_repeating, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.visible import CELLS, ELSEWHERE, Lists, cell_at, cell_count
from pyggml.cpu.kernels.rows import LOWEST, Bias, masked, normalizer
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
    load,
    maximum,
    peek,
    prefetch,
    select,
    splat,
    store,
    tanh,
    total,
)
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, Type

TOKENS = LANES * REGISTERS // 8  # in a band; `CELLS` sums of that width take half the registers
COLUMN = 4 * TOKENS  # the bytes of one number for each token
TILE = 64  # cells

Sums = tuple[Vec, ...]


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cells: Tensor
    biases: Tensor
    slopes: Tensor
    sinks: Tensor
    out: Written
    scale: float
    softcap: float
    k_stride: int  # bytes between the converted rows of a tile
    v_stride: int  # 0 if V is the start of each row of K, which is then converted only once


@inline
def column(address: int) -> Vec:
    return load(address, f32, TOKENS)


@inline
def for_each_token(value: float) -> Vec:
    return splat(as_vec(value).to(f32), TOKENS)


@inline
def no_sums() -> Sums:
    return (for_each_token(0.0),) * CELLS


@inline
def scaled_columns(address: int, factor: Vec) -> Sums:
    return tuple(column(address + i * COLUMN) * factor for i in range(CELLS))


@inline
def store_columns(address: int, sums: Sums) -> None:
    for i, values in enumerate(sums):
        store(address + i * COLUMN, values)


@inline
def add_outer_product(sums: Sums, numbers: int, stride: int, values: Vec) -> Sums:
    return tuple(fma(values, peek(numbers + i * stride, f32), so_far) for i, so_far in enumerate(sums))


@inline
def where_visible(biases: Vec, yes: Sums, no: Sums) -> Sums:
    return tuple(select(biases.equals(-math.inf), hidden, seen) for seen, hidden in zip(yes, no, strict=True))


@inline
def fetch_row(type: Type, row: int, index: int) -> None:
    for line in range(0, WIDTH * type.type_size // type.block_size, CACHE_LINE):
        prefetch(row + index // type.block_size * type.type_size + line)


@helper
def convert_tile(type: Type, source: Tensor, head: int, cells: int, start: int, end: int, to: int, stride: int) -> bool:
    """`head` is the address of the head's first row. The rows are filled up with zeros. Tells whether all is finite."""
    zeros = filled(0.0)
    for index in range(start, end):
        row = head + cell_at(cells, index) * source.nb[1]
        later = head + cell_at(cells, min(index + TILE, cell_count(cells) - 1)) * source.nb[1]
        for i in range(0, source.ne[0], WIDTH):
            fetch_row(type, later, i)
            values = read(type, row, i, source.ne[0])
            write(F32, to + (index - start) * stride, i, values)
            zeros = fma(values, 0.0, zeros)
    return bool(total(zeros) == 0)


@kernel
def attend_many(k_type: Type, v_type: Type) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        q, k, v, lists, all_biases, slopes, sinks, out, scale, softcap, k_stride, v_stride = arguments(
            address, Attention
        )
        band, head, batch = unravel(task, lists.ne[1], q.ne[2])
        kv_head, kv_batch = head // (q.ne[2] // k.ne[2]), batch // (q.ne[3] // k.ne[3])
        cells, biases = at_repeating(lists, band, head, batch), at_repeating(all_biases, band, head, batch)
        if cell_count(cells) == ELSEWHERE:
            return
        n_tokens, slope = min(TOKENS, q.ne[1] - band * TOKENS), peek(at(slopes) + 4 * head, f32)

        queries = scratch  # [TOKENS, d]
        scores = queries + COLUMN * k.ne[0]  # [TOKENS, TILE]
        results = scores + COLUMN * TILE  # [TOKENS, dv]
        keys = results + COLUMN * (v.ne[0] + CELLS)  # [d, TILE]
        values = keys + TILE * k_stride if v_stride else keys  # [dv, TILE]
        value_stride = v_stride if v_stride else k_stride
        for token in range(TOKENS):
            query = at(q, band * TOKENS + min(token, n_tokens - 1), head, batch)
            for i in range(k.ne[0]):
                store(queries + i * COLUMN + 4 * token, peek(query + 4 * i, f32) * scale)
        clear_bytes(results, COLUMN * (v.ne[0] + CELLS))

        sink = for_each_token(peek(at(sinks) + 4 * head, f32))
        peak, weights = maximum(for_each_token(LOWEST), sink), for_each_token(0.0)
        for start in range(0, cell_count(cells), TILE):
            count, old_peak = min(TILE, cell_count(cells) - start), peak
            finite = convert_tile(k_type, k, at(k, 0, kv_head, kv_batch), cells, start, start + count, keys, k_stride)
            for cell in range(0, count, CELLS):
                sums = no_sums()
                for i in range(k.ne[0]):
                    sums = add_outer_product(
                        sums, keys + cell * k_stride + 4 * i, k_stride, column(queries + i * COLUMN)
                    )
                store_columns(scores + cell * COLUMN, sums)

            for cell in range(count):
                score = column(scores + cell * COLUMN)
                if softcap:
                    score = tanh(score * (1.0 / softcap)) * softcap
                score = masked(score, column(biases + (start + cell) * COLUMN), slope)
                store(scores + cell * COLUMN, score)
                peak = maximum(peak, score)
            decay = exp(old_peak - peak)  # what has been summed so far was relative to the old peak
            weights *= decay
            for cell in range(count):
                weight = exp(column(scores + cell * COLUMN) - peak)
                store(scores + cell * COLUMN, weight)
                weights += weight

            if v_stride:
                finite = convert_tile(
                    v_type, v, at(v, 0, kv_head, kv_batch), cells, start, start + count, values, v_stride
                )
            for i in range(0, v.ne[0], CELLS):
                sums = scaled_columns(results + i * COLUMN, decay)
                for cell in range(count):
                    grown = add_outer_product(
                        sums, values + cell * value_stride + 4 * i, 4, column(scores + cell * COLUMN)
                    )
                    # A weight of 0 would not hide a NaN.
                    sums = grown if finite else where_visible(column(biases + (start + cell) * COLUMN), grown, sums)
                store_columns(results + i * COLUMN, sums)

        store(scores, normalizer(weights, sink, peak))
        for token in range(n_tokens):
            result, factor = at(out, head, band * TOKENS + token, batch), peek(scores + 4 * token, f32)
            for i in range(v.ne[0]):
                store(result + 4 * i, peek(results + i * COLUMN + 4 * token, f32) * factor)

    return run


def attend(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, lists: Lists, bias: Bias, scoring: Scoring, out: Tensor
) -> None:
    """Adds the steps."""
    cells, biases, _ = lists
    k_stride, v_stride = (4 * -(-x.ne[0] // WIDTH) * WIDTH + CACHE_LINE for x in (k, v))
    if (v.base or v, v.offset, v.type, v.nb) == (k.base or k, k.offset, k.type, k.nb) and v.ne[0] <= k.ne[0]:
        v_stride = 0
    operands = q, k, v, cells, biases, bias.slopes, bias.sinks, out
    attention = Attention(*operands, scoring.scale, scoring.softcap, k_stride, v_stride)
    n_tasks, width = cells.ne[1] * q.ne[2] * q.ne[3], k.ne[0] + v.ne[0]
    scratch = COLUMN * (width + TILE + CELLS) + TILE * (k_stride + v_stride)
    plan.add(attend_many(k.type, v.type), attention, n_tasks, n_tasks * TOKENS * k.ne[1] * width / 80, scratch=scratch)

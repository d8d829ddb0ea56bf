"""The gradients of attention. The weights are computed again, for a block of tokens and a tile of cells at a time.

    weights = exp(score - peak) / total          g_v += weights.T @ g
    g_scores = weights * (g @ v.T - g . out)     g_k += g_scores.T @ q
                                                 g_q += g_scores @ k

A task goes through spans of a few tiles, and lets each meet its blocks of tokens. So every sum has one order, by
cells or by heads and tokens, whichever task works on it. `backward_tasks.py` deals out the work.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, at_most, at_repeating
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.backward_tasks import Work, tasks_for_mask, tasks_for_operands, work_at
from pyggml.cpu.kernels.attention.cell_tiles import PIECE
from pyggml.cpu.kernels.attention.squares import (
    AS_IT_IS,
    SQUARE,
    TRANSPOSED,
    add_product,
    load_rows,
    n_squares,
    scale_finite,
    store_rows,
    transpose_each,
)
from pyggml.cpu.kernels.attention.summaries import summary_at
from pyggml.cpu.kernels.copies import copy, dense, zeros
from pyggml.cpu.kernels.rows import bias_of
from pyggml.cpu.kernels.values import WIDTH, filled, inside, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, clear_bytes, exp, f32, fma, helper, inline, largest, peek, select, store, tanh
from pyggml.graph.gradients.packing import unpacked
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, Type

N_TILES = 4  # in a span; a block of tokens is copied once for all of them
SPAN = N_TILES * WIDTH


class Backward(NamedTuple):
    g: Tensor  # [dv, n_head, n_tokens, n_batches]
    summaries: Tensor  # see summaries.py
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    slopes: Tensor
    tasks: Tensor
    g_q: Written  # zeros at first
    g_k: Written  # [d, n_kv, n_crews, n_batches]
    g_v: Written
    g_mask: Written  # zeros at first
    crew: int  # heads whose parts of `g_k` and `g_v` are added up here
    scale: float
    softcap: float
    window: int


class Block(NamedTuple):
    """Some tokens of a head, and the addresses of their squares."""

    first: int
    count: int
    head: int
    batch: int
    q: int
    g: int
    g_q: int
    weights: int
    g_scores: int


class Tile(NamedTuple):
    """Some cells, and the addresses of their squares. In all but `k_rows`, a cell is a column."""

    first: int
    biases: int  # for the present block
    k_rows: int
    k: int
    v: int
    g_k: int
    g_v: int


def scratch_size(d: int, dv: int) -> int:
    block = 2 + 2 * n_squares(d) + n_squares(dv)
    tile = 1 + 3 * n_squares(d) + 2 * n_squares(dv)
    return (block + N_TILES * tile) * SQUARE


@inline
def _block_at(a: Backward, scratch: int, first: int, head: int, batch: int) -> Block:
    k_size = n_squares(a.k.ne[0]) * SQUARE
    q = scratch + 2 * SQUARE
    count = at_most(WIDTH, a.q.ne[1] - first)
    return Block(
        first, count, head, batch, q, g=q + 2 * k_size, g_q=q + k_size, weights=scratch, g_scores=scratch + SQUARE
    )


@inline
def _tile_at(a: Backward, scratch: int, first: int) -> Tile:
    k_size = n_squares(a.k.ne[0]) * SQUARE
    v_size = n_squares(a.v.ne[0]) * SQUARE
    tiles = scratch + 2 * SQUARE + 2 * k_size + v_size
    biases = tiles + first // WIDTH % N_TILES * (SQUARE + 3 * k_size + 2 * v_size)
    k_rows = biases + SQUARE
    k = k_rows + k_size
    v = k + k_size
    g_k = v + v_size
    return Tile(first, biases, k_rows, k, v, g_k, g_v=g_k + k_size)


@helper
def _open_tile(k_type: Type, v_type: Type, a: Backward, t: Tile, b: Block) -> None:
    """For the KV head of the block, whose squares it uses on the way."""
    d, n_kv, n_head_kv, n_batches = a.k.ne
    dv = a.v.ne[0]
    head = b.head // (a.q.ne[2] // n_head_kv)
    batch = b.batch // (a.q.ne[3] // n_batches)
    load_rows(k_type, t.k_rows, at(a.k, t.first, head, batch), a.k.nb[1], n_kv - t.first, d)
    transpose_each(t.k, t.k_rows, n_squares(d))
    scale_finite(t.k_rows, n_squares(d), a.scale)
    load_rows(v_type, b.g, at(a.v, t.first, head, batch), a.v.nb[1], n_kv - t.first, dv)
    transpose_each(t.v, b.g, n_squares(dv))
    clear_bytes(t.g_k, (n_squares(d) + n_squares(dv)) * SQUARE)


@helper
def _close_tile(a: Backward, t: Tile, b: Block) -> None:
    """Crews, and batches, that share K and V take turns in the gradient, as if it were K and V repeated."""
    d, n_kv, n_head_kv, n_batches = a.k.ne
    dv = a.v.ne[0]
    group = a.q.ne[2] // n_head_kv
    n_sharing = a.q.ne[3] // n_batches
    head = b.head % group // a.crew * n_head_kv + b.head // group
    batch = b.batch % n_sharing * n_batches + b.batch // n_sharing
    count = min(WIDTH, n_kv - t.first)
    transpose_each(b.q, t.g_k, n_squares(d))
    store_rows(at(a.g_k, t.first, head, batch), a.g_k.nb[1], b.q, count, d)
    transpose_each(b.g, t.g_v, n_squares(dv))
    store_rows(at(a.g_v, t.first, head, batch), a.g_v.nb[1], b.g, count, dv)


@inline
def _unless_hidden(values: Vec, biases: Vec) -> Vec:
    return select(biases.equals(-math.inf), 0.0, values)


@inline
def _up_to(end: int, first: int, biases: Vec) -> Vec:
    """The biases of cells from `first` on, with those from `end` on hidden."""
    return select(inside(first, end), biases, -math.inf)


@inline
def _in_window(window: int, token: int, first: int) -> Vec:
    """The biases of cells from `first` on."""
    have_left = inside(first, token + 1 - window)
    return _up_to(token + 1, first, select(have_left, -math.inf, filled(0.0)))


@helper
def _sees(mask_type: Type, a: Backward, b: Block, t: Tile) -> bool:
    """Whether any token of the block sees any cell of the tile. If so, the tile has their biases."""
    if a.window and (t.first >= b.first + b.count or t.first + WIDTH + a.window <= b.first + 1):
        return False
    n_kv = a.k.ne[1]
    seen = filled(0.0)
    mask = at_repeating(a.mask, b.first, b.head, b.batch)
    for row in range(b.count):
        if a.window:
            biases = _in_window(a.window, b.first + row, t.first)
        else:
            biases = _up_to(n_kv, t.first, read(mask_type, mask + row * a.mask.nb[1], t.first, n_kv))
        store(t.biases + row * PIECE, biases)
        seen += _unless_hidden(filled(1.0), biases)
    return bool(largest(seen) > 0)


@helper
def _weigh(a: Backward, b: Block, t: Tile, adds_to_mask: int) -> None:
    """Turns the scores into weights, and the weights' gradient into that of the scores."""
    slope = peek(at(a.slopes) + 4 * b.head, f32)
    for row in range(b.count):
        peak, inverse_total, mean = summary_at(a.summaries, b.first + row, b.head, b.batch)
        biases = read(F32, t.biases + row * PIECE, 0)
        scores = read(F32, b.weights + row * PIECE, 0)
        steepness = filled(1.0)  # of the cap
        if a.softcap:
            capped = tanh(scores * (1.0 / a.softcap))
            scores = capped * a.softcap
            steepness = 1.0 - capped * capped
        weights = exp(fma(biases, slope, scores) - peak) * inverse_total
        g_scores = weights * (read(F32, b.g_scores + row * PIECE, 0) - mean)
        store(b.weights + row * PIECE, _unless_hidden(weights, biases))
        store(b.g_scores + row * PIECE, _unless_hidden(g_scores * steepness, biases))
        if adds_to_mask:
            g_mask = at_repeating(a.g_mask, b.first + row, b.head, b.batch)
            so_far = read(F32, g_mask, t.first, a.k.ne[1])
            write(F32, g_mask, t.first, fma(_unless_hidden(g_scores, biases), slope, so_far), a.k.ne[1])
    for row in range(b.count, WIDTH):
        store(b.weights + row * PIECE, filled(0.0))
        store(b.g_scores + row * PIECE, filled(0.0))


@helper
def _meet(a: Backward, work: Work, b: Block, t: Tile) -> None:
    k_size = n_squares(a.k.ne[0]) * SQUARE
    v_size = n_squares(a.v.ne[0]) * SQUARE
    clear_bytes(b.weights, 2 * SQUARE)
    for i in range(0, k_size, SQUARE):
        add_product(AS_IT_IS, b.weights, b.q + i, t.k + i)
    for i in range(0, v_size, SQUARE):
        add_product(AS_IT_IS, b.g_scores, b.g + i, t.v + i)
    _weigh(a, b, t, work.gives_mask)
    if work.gives_kv:
        for i in range(0, v_size, SQUARE):
            add_product(TRANSPOSED, t.g_v + i, b.g + i, b.weights)
        for i in range(0, k_size, SQUARE):
            add_product(TRANSPOSED, t.g_k + i, b.q + i, b.g_scores)
    if work.gives_q:
        for i in range(0, k_size, SQUARE):
            add_product(AS_IT_IS, b.g_q + i, b.g_scores, t.k_rows + i)


@helper
def _open_block(a: Backward, work: Work, b: Block) -> None:
    d = a.q.ne[0]
    load_rows(F32, b.q, at(a.q, b.first, b.head, b.batch), a.q.nb[1], b.count, d)
    scale_finite(b.q, n_squares(d), a.scale)  # a NaN that is not hidden is in the summary too
    load_rows(F32, b.g, at(a.g, b.head, b.first, b.batch), a.g.nb[2], b.count, a.v.ne[0])
    if work.gives_q:
        load_rows(F32, b.g_q, at(a.g_q, b.first, b.head, b.batch), a.g_q.nb[1], b.count, d)


@kernel
def attend_back(k_type: Type, v_type: Type, mask_type: Type) -> Body:
    @helper
    def meet_span(a: Backward, work: Work, b: Block, scratch: int, start: int, end: int) -> None:
        is_open = False
        for cell in range(start, end, WIDTH):
            t = _tile_at(a, scratch, cell)
            if _sees(mask_type, a, b, t):
                if not is_open:
                    _open_block(a, work, b)
                    is_open = True
                _meet(a, work, b, t)
        if is_open and work.gives_q:
            store_rows(at(a.g_q, b.first, b.head, b.batch), a.g_q.nb[1], b.g_q, b.count, a.q.ne[0])

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a = arguments(address, Backward)
        work = work_at(at(a.tasks, task))
        for crew in range(work.first_crew, work.end_crew):
            first_head = crew * a.crew % a.q.ne[2]
            batch = crew * a.crew // a.q.ne[2]
            first_block = _block_at(a, scratch, work.first_token, first_head, batch)
            for start in range(work.first_cell, work.end_cell, SPAN):
                end = min(start + SPAN, work.end_cell)
                first_token = work.first_token
                end_token = work.end_token
                if a.window:
                    first_token = max(first_token, start)
                    end_token = min(end_token, end + a.window)
                    if first_token >= end_token and not work.gives_kv:
                        continue
                for cell in range(start, end, WIDTH):
                    _open_tile(k_type, v_type, a, _tile_at(a, scratch, cell), first_block)
                for head in range(first_head, first_head + a.crew):
                    for token in range(first_token, end_token, WIDTH):
                        meet_span(a, work, _block_at(a, scratch, token, head, batch), scratch, start, end)
                for cell in range(start, end if work.gives_kv else start, WIDTH):
                    _close_tile(a, _tile_at(a, scratch, cell), first_block)

    return run


def lower(plan: Plan, node: Tensor) -> None:
    """`flash_attn_ext_back`, which gives the gradients of q, k and v, or `flash_attn_ext_mask_back`."""
    g, summaries, q, k, v, *extras = node.src
    scoring, shapes = node.params
    n_kv = k.ne[1]
    mask, slopes, _ = bias_of(plan, scoring, tuple(extras), n_kv, q)
    if node.op == "flash_attn_ext_back":
        g_q, g_k, g_v = unpacked(node, shapes)
        g_mask = g_q  # never written
        crew = q.ne[2] // g_k.ne[2]
        tasks = plan.shared(tasks_for_operands, q.ne[2] // crew * q.ne[3], q.ne[1], n_kv)
    else:
        g_q = g_k = g_v = g_mask = node
        crew = q.ne[2] // k.ne[2]
        tasks = plan.shared(tasks_for_mask, k.ne[2] * q.ne[3], q.ne[1], n_kv)
    copy(plan, zeros(g_q.ne), g_q)
    operands = dense(plan, g), dense(plan, summaries), dense(plan, q), dense(plan, k, k.type), dense(plan, v, v.type)
    results = g_q, g_k, g_v, g_mask
    step = Backward(*operands, mask, slopes, tasks, *results, crew, scoring.scale, scoring.softcap, scoring.window)
    n_scores = q.nelements // q.ne[0] * (scoring.window or n_kv)
    nanoseconds = n_scores * (k.ne[0] + v.ne[0]) / 24
    code = attend_back(k.type, v.type, mask.type)
    plan.add(code, step, tasks.ne[1], nanoseconds, scratch=scratch_size(k.ne[0], v.ne[0]))

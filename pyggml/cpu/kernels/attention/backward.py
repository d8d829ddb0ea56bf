"""The gradients of attention. The weights are computed again, for a block of tokens and a tile of cells at a time.

    weights = exp(score - peak) / total          g_v += weights.T @ g
    g_scores = weights * (g @ v.T - g . out)     g_k += g_scores.T @ q
                                                 g_q += g_scores @ k

A task goes through spans of a few tiles, and lets each meet its blocks of tokens. So every sum has one order, by
cells or by heads and tokens, whichever task works on it. `backward_tasks.py` deals out the work.
"""

from __future__ import annotations

import math

from pyggml.cpu.arguments import arguments, at, at_repeating
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.attention.backward_scratch import (
    SPAN,
    Backward,
    Block,
    Tile,
    block_at,
    close_tile,
    open_block,
    open_tile,
    scratch_size,
    tile_at,
)
from pyggml.cpu.kernels.attention.backward_tasks import Work, tasks_for_mask, tasks_for_operands, work_at
from pyggml.cpu.kernels.attention.cell_tiles import PIECE
from pyggml.cpu.kernels.attention.squares import (
    AS_IT_IS,
    SQUARE,
    TRANSPOSED,
    add_product,
    n_squares,
    store_rows,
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
    if a.window and (t.first >= b.first + b.n_tokens or t.first + WIDTH + a.window <= b.first + 1):
        return False
    n_kv = a.k.ne[1]
    seen = filled(0.0)
    mask = at_repeating(a.mask, b.first, b.head, b.batch)
    for row in range(b.n_tokens):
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
    for row in range(b.n_tokens):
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
    for row in range(b.n_tokens, WIDTH):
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


@kernel
def attend_back(k_type: Type, v_type: Type, mask_type: Type) -> Body:
    @helper
    def meet_span(a: Backward, work: Work, b: Block, scratch: int, start: int, end: int) -> None:
        is_open = False
        for cell in range(start, end, WIDTH):
            t = tile_at(a, scratch, cell)
            if _sees(mask_type, a, b, t):
                if not is_open:
                    open_block(a, work, b)
                    is_open = True
                _meet(a, work, b, t)
        if is_open and work.gives_q:
            store_rows(at(a.g_q, b.first, b.head, b.batch), a.g_q.nb[1], b.g_q, b.n_tokens, a.q.ne[0])

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a = arguments(address, Backward)
        work = work_at(at(a.tasks, task))
        for crew in range(work.first_crew, work.end_crew):
            first_head = crew * a.crew % a.q.ne[2]
            batch = crew * a.crew // a.q.ne[2]
            first_block = block_at(a, scratch, work.first_token, first_head, batch)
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
                    open_tile(k_type, v_type, a, tile_at(a, scratch, cell), first_block)
                for head in range(first_head, first_head + a.crew):
                    for token in range(first_token, end_token, WIDTH):
                        meet_span(a, work, block_at(a, scratch, token, head, batch), scratch, start, end)
                for cell in range(start, end if work.gives_kv else start, WIDTH):
                    close_tile(a, tile_at(a, scratch, cell), first_block)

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

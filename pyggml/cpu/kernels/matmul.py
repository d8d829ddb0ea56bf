"""mul_mat and mul_mat_id. Both are a list of batches, each a matrix of weights and the rows that it multiplies.

A task multiplies some panels of one matrix by some bands of its rows. Only the innermost loops, which it calls, depend
on the weights' type.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.activations import STRIP, STRIP_BYTES, UNIT_BYTES, rounded
from pyggml.cpu.kernels.bands import quantized_loops
from pyggml.cpu.kernels.copies import contiguous, dense
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.in_place import in_place_loop
from pyggml.cpu.kernels.panels import PANEL, SUM_BYTES, moves, moves_of_row, packed, packed_now, panel_packer
from pyggml.cpu.kernels.routes import (
    BATCH_END,
    BATCH_I2,
    BATCH_I3,
    BATCH_START,
    ROUTE_OUT,
    ROUTE_X,
    WORD,
    as_rows,
    by_expert,
    fused_addend,
    in_order,
)
from pyggml.cpu.kernels.tiles import NARROW, TILE, activations_type, f32_loops, float_loops
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import Vec, call_address, f32, helper, inline, load, peek, splat, store
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F16, F32, Type, row_size

BAND = 48  # the most tokens that meet a panel at once; their sums and their next activations stay in the L1 cache
SPAN = 256  # the columns that are packed at a time for a single band, so that they never leave the L1 cache
CACHED_ACTIVATIONS = 384 << 10  # bytes that a task may keep in the L2 cache, if that is at least a band

# Where things lie in a task's scratch: the addresses of the band's tokens, two sums each, and any panel that it packs.
SCRATCH_SUMS = WORD * BAND
SCRATCH_PANEL = SCRATCH_SUMS + 2 * SUM_BYTES * BAND

# Beside its batches and routes, a product has a table of spans. These are the offsets of the I64 in a row of it.
# A span of columns: how many, the bytes before it in a row of `x` and in one of weights, and the packer's moves for it.
SPAN_LENGTH, SPAN_IN_X, SPAN_IN_WEIGHTS, SPAN_FIRST_MOVE, SPAN_N_MOVES = range(0, 5 * WORD, WORD)


class Product(NamedTuple):
    weights: Tensor  # their panels, or if there is a `packer` `[k, m, ...]`
    moves: Tensor  # for the packer
    spans: Tensor  # a row for each span
    x: Tensor  # rows of floats, or of rounded activations
    addend: Tensor  # rows like those of `out`, or one row with a stride of 0; used only if `adds`
    out: Written  # [m, n_rows]
    batches: Tensor  # a row for each batch
    routes: Tensor  # a row for each row of `out`
    loops: int  # the address of `loops(panel, length, tokens, n_tokens, sums)`, which adds to the sums
    packer: int  # an address, or 0
    in_place: int  # the address of a loop that needs no packer for a single token and a whole panel, or 0
    is_rounded: int
    adds: int
    n_panel_parts: int
    n_route_parts: int


@inline
def clear_sums(sums: int, token: int) -> None:
    store(sums + token * SUM_BYTES, splat(0.0, PANEL))


@inline
def load_sums(sums: int, token: int) -> Vec:
    return load(sums + token * SUM_BYTES, f32, PANEL)


@inline
def load_columns(row: int, column: int, end: int) -> Vec:
    return load(row + 4 * column, f32, PANEL, end - column)


@helper
def run_spans(p: Product, weights: int, n_rows: int, band: int, n_tokens: int, is_ready: bool, scratch: int) -> None:
    """`weights` is a panel, or the first row for the packer. `is_ready`: an earlier band has left them packed."""
    panel = scratch + SCRATCH_PANEL if p.packer else weights
    for n in range(p.spans.ne[1]):
        span = at(p.spans, n)
        if p.packer and not is_ready:
            moves = at(p.moves, peek(span + SPAN_FIRST_MOVE))
            whole_panel = panel - PANEL * peek(span + SPAN_IN_WEIGHTS)  # where it would start, for this span to fit
            call_address(p.packer, weights, p.weights.nb[1], n_rows, moves, peek(span + SPAN_N_MOVES), whole_panel)
        for token in range(n_tokens):
            route = at(p.routes, band + token)
            x = at(p.x, peek(route + ROUTE_X))
            store(scratch + WORD * token, x + peek(span + SPAN_IN_X))
        call_address(p.loops, panel, peek(span + SPAN_LENGTH), scratch, n_tokens, scratch + SCRATCH_SUMS)


@kernel
def matmul() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        p = arguments(address, Product)
        panel_part, route_part, index = unravel(task, p.n_panel_parts, p.n_route_parts)
        batch = at(p.batches, index)
        m = p.out.ne[0]
        sums = scratch + SCRATCH_SUMS
        i2 = peek(batch + BATCH_I2)
        i3 = peek(batch + BATCH_I3)
        base = peek(batch + BATCH_START)
        start, end = share(peek(batch + BATCH_END) - base, route_part, p.n_route_parts, TILE)
        first, last = share((m + PANEL - 1) // PANEL, panel_part, p.n_panel_parts)
        for i1 in range(first, last):
            column = i1 * PANEL
            weights = at(p.weights, column if p.packer else i1, i2, i3)
            for band in range(base + start, base + end, BAND):
                n_tokens = min(BAND, base + end - band)
                for token in range(n_tokens):
                    clear_sums(sums, token)
                if p.in_place and n_tokens == 1 and m - column >= PANEL:
                    x = at(p.x, peek(at(p.routes, band) + ROUTE_X))
                    call_address(p.in_place, weights, p.weights.nb[1], p.weights.ne[0], x, sums)
                else:
                    is_ready = band > base + start and p.spans.ne[1] == 1
                    run_spans(p, weights, m - column, band, n_tokens, is_ready, scratch)
                for token in range(n_tokens):
                    result = load_sums(sums, token)
                    route = at(p.routes, band + token)
                    if p.is_rounded:
                        end_of_x = at(p.x, peek(route + ROUTE_X) + 1)
                        result *= peek(end_of_x - UNIT_BYTES, f32)
                    if p.adds:
                        result += load_columns(at(p.addend, peek(route + ROUTE_OUT)), column, m)
                    out = at(p.out, peek(route + ROUTE_OUT))
                    store(out + 4 * column, result, m - column)

    return run


@functools.lru_cache(256)
def _spans(type: Type, x_type: Type, length: int, size: int) -> Tensor:
    """The table for rows that are cut into spans of `size` values."""
    starts = np.arange(0, length, max(1, size))
    in_x = starts // STRIP * STRIP_BYTES if type.is_quantized else starts * x_type.type_size
    in_weights = starts // type.block_size * type.type_size
    offsets = moves_of_row(type, length)[:, 0]
    first_moves = np.searchsorted(offsets, in_weights)
    lengths = np.diff(starts, append=length)
    n_moves = np.diff(first_moves, append=len(offsets))
    return table(np.stack([lengths, in_x, in_weights, first_moves, n_moves], axis=1))


class Source(NamedTuple):
    """How a product gets its panels: the fields of `Product` with these names, and the scratch that a task needs."""

    weights: Tensor
    moves: Tensor
    spans: Tensor
    packer: int
    scratch: int


def _source(plan: Plan, weights: Tensor, panels: Tensor | None, n_routes: int) -> Source:
    type = weights.type
    x_type = activations_type(weights)
    k = weights.ne[0]
    if panels:
        return Source(panels, panels, _spans(type, x_type, k, k), packer=0, scratch=SCRATCH_PANEL)
    if n_routes > BAND:
        span = k  # the whole panel is packed once, for all the bands
    elif type.is_quantized:
        span = min(k, SPAN)
    else:
        span = min(k, SPAN // 4)
    return Source(
        weights=dense(plan, weights, type),
        moves=plan.shared(moves, type, k),
        spans=_spans(type, x_type, k, span),
        packer=panel_packer(type is F16),
        scratch=SCRATCH_PANEL + PANEL * row_size(type, span),
    )


def _inner_loops(weights: Tensor, is_packed: bool, most_routes: int) -> tuple[int, int]:
    """A product's `loops` and `in_place`. `most_routes` tokens may meet in one matrix."""
    type = weights.type
    several = most_routes > 1
    if type is F32 and most_routes > BAND:
        return f32_loops(weights.ne[1]), 0
    if not type.is_quantized:
        return float_loops(type, activations_type(weights)), 0
    if is_packed or several or not FORMATS[type].unrolled:
        return quantized_loops(type, several), 0
    in_place = in_place_loop(type)
    return quantized_loops(type, bool(in_place)), in_place


def _parts(n_tasks: int, n_panels: int, n_routes: int, x_row_bytes: int) -> tuple[int, int]:
    """Into how many parts a batch's panels and its routes are cut, for about `n_tasks`."""
    n_cached_bands = max(1, CACHED_ACTIVATIONS // max(1, BAND * x_row_bytes))
    to_stay_cached = -(-n_routes // (n_cached_bands * BAND))
    to_keep_busy = -(-n_tasks // n_panels)
    n_tiles = -(-n_routes // TILE)
    n_route_parts = min(n_tiles, max(to_stay_cached, to_keep_busy))
    n_panel_parts = min(n_panels, -(-n_tasks // n_route_parts))
    return n_panel_parts, n_route_parts


def _add_product(plan: Plan, node: Tensor, addend: Tensor | None, batches: Tensor, routes: Tensor) -> None:
    weights, x = node.src[:2]
    type = weights.type
    k, m = weights.ne[:2]
    x = rounded(plan, x, type) if type.is_quantized else as_rows(contiguous(plan, x, activations_type(weights)))
    out = as_rows(node)
    n_batches = batches.ne[1]
    n_routes = -(-out.ne[1] // n_batches)  # in a batch, on average
    most_routes = node.ne[2] if node.op == "mul_mat_id" else n_routes
    panels = packed(plan, weights)
    stream = panels if node.op == "mul_mat" else None  # nobody knows beforehand which experts will be read
    is_adapter = type is F32 and weights.ne[2:] == (1, 1) and 0 < min(k, m) <= NARROW
    if not panels and is_adapter and n_routes > BAND:  # its tasks divide the tokens, and each would pack all of it
        panels = plan.shared(packed_now, weights)
    loops, in_place = _inner_loops(weights, is_packed=panels is not None, most_routes=most_routes)

    reading_ns = row_size(type, k) / 30  # for a row of weights
    computing_ns = k * n_routes / (200 if type.is_quantized else 80)
    nanoseconds = n_batches * m * max(reading_ns, computing_ns)
    tasks_a_batch = -(-plan.n_tasks(1 << 30, nanoseconds) // n_batches)
    n_panel_parts, n_route_parts = _parts(tasks_a_batch, -(-m // PANEL), n_routes, x.nb[1])

    source = _source(plan, weights, panels, n_routes)
    product = Product(
        weights=source.weights,
        moves=source.moves,
        spans=source.spans,
        x=x,
        addend=addend or x,
        out=out,
        batches=batches,
        routes=routes,
        loops=loops,
        packer=source.packer,
        in_place=in_place,
        is_rounded=type.is_quantized,
        adds=addend is not None,
        n_panel_parts=n_panel_parts,
        n_route_parts=n_route_parts,
    )
    n_tasks = n_batches * n_route_parts * n_panel_parts
    plan.add(matmul(), product, n_tasks, nanoseconds, scratch=source.scratch, weights=stream)


def _mul_mat(plan: Plan, node: Tensor) -> None:
    _add_product(plan, node, fused_addend(plan, node), *in_order(plan, node))


def _mul_mat_id(plan: Plan, node: Tensor) -> None:
    experts, x, ids = node.src
    _add_product(plan, node, None, *by_expert(plan, ids, experts.ne[2], x.ne[1]))


OPS = {"mul_mat": _mul_mat, "mul_mat_id": _mul_mat_id}

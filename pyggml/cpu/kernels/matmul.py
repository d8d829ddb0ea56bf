"""mul_mat and mul_mat_id. Both are a list of batches, each a matrix of weights and the rows that it multiplies.

For mul_mat the planner writes that list; for mul_mat_id a step groups the tokens by expert. A task multiplies some
panels of one matrix by some bands of its rows. Only the innermost loops, which it calls, depend on the weights' type.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.activations import STRIP, STRIP_BYTES, rounded
from pyggml.cpu.kernels.copies import alias, contiguous, dense
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.in_place import in_place_loop
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.panels import PANEL, SUM_BYTES, moves, moves_of_row, packed, panel_packer
from pyggml.cpu.kernels.strips import quantized_loops
from pyggml.cpu.kernels.tiles import TILE, float_loops
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import Vec, call_address, clear_bytes, f32, helper, inline, load, peek, splat, store
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import I64, Type, row_size

BAND = 48  # the most tokens that meet a panel at once; their sums and their next activations stay in the L1 cache
SPAN = 256  # the columns that are packed at a time for a single band, so that they never leave the L1 cache
CACHED_ACTIVATIONS = 384 << 10  # bytes that a task may keep in the L2 cache, if that is at least a band

# A task's scratch has the addresses of the band's tokens, their sums, and then any panel that it packs.
_SUMS = 8 * BAND
_PANEL = _SUMS + SUM_BYTES * BAND


class Product(NamedTuple):
    weights: Tensor  # their panels, or if there is a `packer` `[k, m, ...]`
    moves: Tensor  # for the packer
    spans: Tensor  # I64 [5, n]; see `_spans`
    x: Tensor  # rows of F32, or of rounded activations
    addend: Tensor  # rows like those of `out`, or one row with a stride of 0; used only if `adds`
    out: Written  # [m, n_rows]
    batches: Tensor  # I64 [4, n_batches]: i2 and i3 of the matrix, and where its routes start and end
    routes: Tensor  # I64 [2, n_rows]: a row of `x`, and the row of `out` for its result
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
    panel = scratch + _PANEL if p.packer else weights
    for n in range(p.spans.ne[1]):
        span = at(p.spans, n)
        if p.packer and not is_ready:
            moves, to = at(p.moves, peek(span + 24)), panel - PANEL * peek(span + 16)
            call_address(p.packer, weights, p.weights.nb[1], n_rows, moves, peek(span + 32), to)
        for token in range(n_tokens):
            store(scratch + 8 * token, at(p.x, peek(at(p.routes, band + token))) + peek(span + 8))
        call_address(p.loops, panel, peek(span), scratch, n_tokens, scratch + _SUMS)


@kernel
def matmul() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        p = arguments(address, Product)
        panel_part, route_part, index = unravel(task, p.n_panel_parts, p.n_route_parts)
        batch, m, sums = at(p.batches, index), p.out.ne[0], scratch + _SUMS
        i2, i3, base = peek(batch), peek(batch + 8), peek(batch + 16)
        start, end = share(peek(batch + 24) - base, route_part, p.n_route_parts, TILE)
        first, last = share((m + PANEL - 1) // PANEL, panel_part, p.n_panel_parts)
        for i1 in range(first, last):
            column = i1 * PANEL
            weights = at(p.weights, column if p.packer else i1, i2, i3)
            for band in range(base + start, base + end, BAND):
                n_tokens = min(BAND, base + end - band)
                for token in range(n_tokens):
                    clear_sums(sums, token)
                if p.in_place and n_tokens == 1 and m - column >= PANEL:
                    x = at(p.x, peek(at(p.routes, band)))
                    call_address(p.in_place, weights, p.weights.nb[1], p.weights.ne[0], x, sums)
                else:
                    is_ready = band > base + start and p.spans.ne[1] == 1
                    run_spans(p, weights, m - column, band, n_tokens, is_ready, scratch)
                for token in range(n_tokens):
                    result, route = load_sums(sums, token), at(p.routes, band + token)
                    if p.is_rounded:
                        result *= peek(at(p.x, peek(route) + 1) - 4, f32)
                    if p.adds:
                        result += load_columns(at(p.addend, peek(route + 8)), column, m)
                    store(at(p.out, peek(route + 8)) + 4 * column, result, m - column)

    return run


def _spans(plan: Plan, type: Type, length: int, size: int) -> Tensor:
    """Rows cut into spans of `size` values.

    For each: its length, where it starts in a row of activations and in one of weights, its first move, and how many.
    """
    starts = np.arange(0, length, max(1, size))
    in_x = starts // STRIP * STRIP_BYTES if type.is_quantized else 4 * starts
    in_weights = starts // type.block_size * type.type_size
    offsets = moves_of_row(type, length)[:, 0]
    first_moves = np.searchsorted(offsets, in_weights)
    lengths, n_moves = np.diff(starts, append=length), np.diff(first_moves, append=len(offsets))
    return table(np.stack([lengths, in_x, in_weights, first_moves, n_moves], axis=1))


def _rows(tensor: Tensor) -> Tensor:
    """A contiguous tensor as one matrix."""
    return alias(tensor, (tensor.ne[0], tensor.ne[1] * tensor.ne[2] * tensor.ne[3], 1, 1))


def _add_product(plan: Plan, node: Tensor, addend: Tensor | None, batches: Tensor, routes: Tensor) -> None:
    weights, x, out = node.src[0], node.src[1], _rows(node)
    type, (k, m, _, _), n_batches = weights.type, weights.ne, batches.ne[1]
    x = rounded(plan, x, type) if type.is_quantized else _rows(contiguous(plan, x))
    n_panels, n_routes, row_bytes = -(-m // PANEL), -(-out.ne[1] // n_batches), row_size(type, k)
    several = (node.ne[2] if node.op == "mul_mat_id" else n_routes) > 1  # tokens may meet in one matrix
    panels = packed(plan, weights)
    in_place = in_place_loop(type) if not (panels or several) and type.is_quantized and FORMATS[type].unrolled else 0
    loops = quantized_loops(type, several or bool(in_place)) if type.is_quantized else float_loops(type, several)

    nanoseconds = n_batches * m * max(row_bytes / 30, k * n_routes / (200 if type.is_quantized else 80))
    wanted = -(-plan.n_tasks(1 << 30, nanoseconds) // n_batches)
    n_cached = max(1, CACHED_ACTIVATIONS // max(1, BAND * x.nb[1])) * BAND
    n_route_parts = min(-(-n_routes // TILE), max(-(-n_routes // n_cached), -(-wanted // n_panels)))
    n_panel_parts = min(n_panels, -(-wanted // n_route_parts))

    if panels:
        source, packer, scratch = (panels, panels, plan.shared(_spans, type, k, k)), 0, _PANEL
    else:
        span = k if n_routes > BAND else min(k, SPAN if type.is_quantized else SPAN // 4)
        source = dense(plan, weights, type), plan.shared(moves, type, k), plan.shared(_spans, type, k, span)
        packer, scratch = panel_packer(type.type_size == 2), _PANEL + PANEL * row_size(type, span)
    settings = loops, packer, in_place, type.is_quantized, addend is not None, n_panel_parts, n_route_parts
    product = Product(*source, x, addend or x, out, batches, routes, *settings)
    stream = panels if node.op == "mul_mat" else None  # nobody knows beforehand which experts will be read
    plan.add(matmul(), product, n_batches * n_route_parts * n_panel_parts, nanoseconds, scratch=scratch, weights=stream)


def _in_order(plan: Plan, n_rows: int, matrices: tuple[int, int], n_outer: int) -> tuple[Tensor, Tensor]:
    """The batches and routes of mul_mat. The heads that share a matrix have neighbouring rows, so they form one."""
    index = np.arange(matrices[0] * n_outer)
    size, i2, i3 = n_rows // index.size, index % matrices[0], index // matrices[0] // (n_outer // matrices[1])
    batches = np.stack([i2, i3, index * size, index * size + size], axis=1)
    return table(batches), table(np.arange(n_rows).repeat(2).reshape(n_rows, 2))


def _mul_mat(plan: Plan, node: Tensor) -> None:
    addend = None
    if len(node.src) == 3:  # fused
        addend = _rows(contiguous(plan, node.src[2]))
        addend = addend if addend.ne[1] > 1 else alias(addend, addend.ne, (4, 0, 0, 0))
    lists = plan.shared(_in_order, node.nelements // node.ne[0], node.src[0].ne[2:], node.ne[3])
    _add_product(plan, node, addend, *lists)


class Routing(NamedTuple):
    ids: Tensor  # checked; [n_used, n_tokens]
    batches: Written  # the experts that were chosen, and then empty batches
    routes: Written
    n_experts: int
    rows_a_token: int  # of the activations


@kernel
def group_by_expert() -> Body:
    """A counting sort."""

    def run(address: int, task: int, n_tasks: int, counts: int) -> None:
        ids, batches, routes, n_experts, rows_a_token = arguments(address, Routing)
        n_used, n_routes = ids.ne[0], routes.ne[1]
        clear_bytes(counts, 8 * n_experts)
        clear_bytes(at(batches), 32 * batches.ne[1])
        for row in range(n_routes):
            count = counts + 8 * peek(at(ids) + 8 * row)
            store(count, peek(count) + 1)
        batch, start = at(batches), 0
        for expert in range(n_experts):
            end = start + peek(counts + 8 * expert)
            store(counts + 8 * expert, start)  # from here on, the expert's next free route
            if end > start:
                store(batch, expert)
                store(batch + 16, start)
                store(batch + 24, end)
                batch, start = batch + 32, end
        for row in range(n_routes):
            cursor = counts + 8 * peek(at(ids) + 8 * row)
            store(at(routes, peek(cursor)), row // n_used * rows_a_token + row % rows_a_token)
            store(at(routes, peek(cursor)) + 8, row)
            store(cursor, peek(cursor) + 1)

    return run


def _by_expert(plan: Plan, ids: Tensor, n_experts: int, rows_a_token: int) -> tuple[Tensor, Tensor]:
    n_routes = ids.nelements
    batches = raw_tensor(I64, (4, max(1, min(n_experts, n_routes)), 1, 1), "batches")
    routes = raw_tensor(I64, (2, n_routes, 1, 1), "routes")
    routing = Routing(checked_indices(plan, ids, n_experts), batches, routes, n_experts, rows_a_token)
    plan.add(group_by_expert(), routing, 1, 10 * n_routes + n_experts, scratch=8 * n_experts)
    return batches, routes


def _mul_mat_id(plan: Plan, node: Tensor) -> None:
    experts, x, ids = node.src
    _add_product(plan, node, None, *plan.shared(_by_expert, ids, experts.ne[2], x.ne[1]))


OPS = {"mul_mat": _mul_mat, "mul_mat_id": _mul_mat_id}

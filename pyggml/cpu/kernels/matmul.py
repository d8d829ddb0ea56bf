"""mul_mat and mul_mat_id. Both are a list of batches, each a matrix of weights and the rows that it multiplies.

For mul_mat the planner writes that list; for mul_mat_id a step groups the tokens by expert. A task multiplies some
panels of one matrix by a band of its rows. Only the innermost loops, which it calls, depend on the weights' type.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.activations import rounded
from pyggml.cpu.kernels.copies import alias, contiguous, dense
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.panels import PANEL, SUM_BYTES, moves, packed, panel_packer
from pyggml.cpu.kernels.strips import quantized_loops
from pyggml.cpu.kernels.tiles import TILE, float_loops
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import Vec, call_address, clear_bytes, f32, inline, load, peek, store
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import I64, row_size

BAND = 128  # the most tokens that meet a panel at once; their sums stay in the L1 cache
MIN_BAND = 32  # with fewer, unpacking the weights again for each band would cost more than the caches save
CACHED_ACTIVATIONS = 512 << 10  # bytes

# A task's scratch has the addresses of the band's tokens, their sums, and then any panel that it packs.
_SUMS = 8 * BAND
_PANEL = _SUMS + SUM_BYTES * BAND


class Product(NamedTuple):
    weights: Tensor  # their panels, or if there is a `packer` `[k, m, ...]`
    moves: Tensor  # for the packer
    x: Tensor  # rows of F32, or of rounded activations
    addend: Tensor  # rows like those of `out`, or one row with a stride of 0; used only if `adds`
    out: Written  # [m, n_rows]
    batches: Tensor  # I64 [4, n_batches]: i2 and i3 of the matrix, and where its routes start and end
    routes: Tensor  # I64 [2, n_rows]: a row of `x`, and the row of `out` for its result
    loops: int  # the address of `loops(panel, k, tokens, n_tokens, sums)`
    packer: int  # an address, or 0
    length: int  # k
    is_rounded: int
    adds: int
    n_panel_parts: int
    n_route_parts: int


@kernel
def matmul() -> Body:
    def run(address: int, task: int, n_tasks: int, tokens: int) -> None:
        weights, moves, x, addend, out, batches, routes, loops, packer, length, is_rounded, adds, n_across, n_down = (
            arguments(address, Product)
        )
        panel_part, route_part, index = unravel(task, n_across, n_down)
        batch, m = at(batches, index), out.ne[0]
        i2, i3, base = peek(batch), peek(batch + 8), peek(batch + 16)
        start, end = share(peek(batch + 24) - base, route_part, n_down, TILE)
        first, last = share((m + PANEL - 1) // PANEL, panel_part, n_across)
        for band in range(base + start, base + end, BAND):
            n_tokens = min(BAND, base + end - band)
            for token in range(n_tokens):
                store(tokens + 8 * token, at(x, peek(at(routes, band + token))))
            for i1 in range(first, last):
                panel, column = at(weights, i1, i2, i3), i1 * PANEL
                if packer:
                    panel, source = tokens + _PANEL, at(weights, column, i2, i3)
                    call_address(packer, source, weights.nb[1], m - column, at(moves), moves.ne[1], panel)
                call_address(loops, panel, length, tokens, n_tokens, tokens + _SUMS)
                for token in range(n_tokens):
                    sums, row = load_sums(tokens + _SUMS, token), peek(at(routes, band + token) + 8)
                    if is_rounded:
                        sums *= peek(peek(tokens + 8 * token) + x.nb[1] - 4, f32)
                    if adds:
                        sums += load_columns(at(addend, row), column, m)
                    store(at(out, row) + 4 * column, sums, m - column)

    return run


@inline
def load_sums(sums: int, token: int) -> Vec:
    return load(sums + token * SUM_BYTES, f32, PANEL)


@inline
def load_columns(row: int, column: int, end: int) -> Vec:
    return load(row + 4 * column, f32, PANEL, end - column)


def _rows(tensor: Tensor) -> Tensor:
    """A contiguous tensor as one matrix."""
    return alias(tensor, (tensor.ne[0], tensor.ne[1] * tensor.ne[2] * tensor.ne[3], 1, 1))


def _add_product(plan: Plan, node: Tensor, addend: Tensor | None, batches: Tensor, routes: Tensor) -> None:
    weights, x, out = node.src[0], node.src[1], _rows(node)
    type, (k, m, _, _), n_batches = weights.type, weights.ne, batches.ne[1]
    x = rounded(plan, x, type) if type.is_quantized else _rows(contiguous(plan, x))
    n_panels, n_routes, row_bytes = -(-m // PANEL), -(-out.ne[1] // n_batches), row_size(type, k)
    several = (node.ne[2] if node.op == "mul_mat_id" else n_routes) > 1  # tokens may meet in one matrix
    loops = quantized_loops(type, several) if type.is_quantized else float_loops(type, several)

    nanoseconds = n_batches * m * max(row_bytes / 30, k * n_routes / (200 if type.is_quantized else 80))
    wanted = -(-plan.n_tasks(1 << 30, nanoseconds) // n_batches)
    band = min(BAND, max(MIN_BAND, CACHED_ACTIVATIONS // max(1, x.nb[1])))
    n_route_parts = min(-(-n_routes // TILE), max(-(-n_routes // band), -(-wanted // n_panels)))
    n_panel_parts = min(n_panels, -(-wanted // n_route_parts))

    if panels := packed(plan, weights):
        source, packer, scratch = (panels, panels), 0, _PANEL
    else:
        source = dense(plan, weights, type), plan.shared(moves, type, k)
        packer, scratch = panel_packer(type.type_size == 2), _PANEL + PANEL * row_bytes
    settings = loops, packer, k, type.is_quantized, addend is not None, n_panel_parts, n_route_parts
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

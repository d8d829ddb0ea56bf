"""mul_mat and mul_mat_id. Both are a list of batches, each a matrix of weights and the rows that it multiplies.

For mul_mat the planner writes that list; for mul_mat_id a step groups the tokens by expert. A task multiplies some
panels of one matrix by as many of its rows as fit the L2 cache.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import arguments, at, at_most, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.activations import rounded
from pyggml.cpu.kernels.copies import alias, contiguous, dense
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.panels import PANEL, pack_panel, packed
from pyggml.cpu.kernels.tiles import Sums, Tokens, multiply
from pyggml.cpu.kernels.unpacked import multiply_unpacked, unpack_panel, unpacked_bytes
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import REGISTERS, clear_bytes, f32, helper, inline, load, peek, store
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import I64, Type, row_size

# The tokens of a tile, as tuples because a kernel is compiled for a tuple's length.
TILE = REGISTERS // 4
WHOLE_TILE, HALF_TILE, ONE_TOKEN = tuple(range(TILE)), tuple(range(TILE // 2)), (0,)

CACHED_ACTIVATIONS = 256 << 10  # bytes
MIN_TILES_TO_UNPACK = 4  # in a task


class Product(NamedTuple):
    weights: Tensor  # [k, m, ...], or if `is_packed` their panels
    x: Tensor  # rows of F32, or of rounded activations
    addend: Tensor  # rows like those of `out`, or one row with a stride of 0; used only if `adds`
    out: Tensor  # [m, n_rows]
    batches: Tensor  # I64 [4, n_batches]: i2 and i3 of the matrix, and where its routes start and end
    routes: Tensor  # I64 [2, n_rows]: a row of `x`, and the row of `out` for its result
    length: int  # k
    is_packed: int
    unpacked: int  # the bytes at the scratch's start that hold an unpacked panel
    adds: int
    n_panel_parts: int
    n_route_parts: int


@inline
def tokens_of(p: Product, slots: tuple[int, ...], route: int, end: int) -> Tokens:
    """A tile that reaches past the end takes the last route again."""
    return tuple(at(p.x, peek(at(p.routes, at_most(route + slot, end - 1)))) for slot in slots)


@inline
def places_of(p: Product, tensor: Tensor, sums: Sums, route: int, end: int, column: int) -> Tokens:
    rows = (peek(at(p.routes, at_most(route + slot, end - 1)) + 8) for slot in range(len(sums)))
    return tuple(at(tensor, row) + 4 * column for row in rows)


@inline
def plus(sums: Sums, places: Tokens, count: int) -> Sums:
    return tuple(so_far + load(place, f32, PANEL, count) for so_far, place in zip(sums, places, strict=True))


@inline
def store_all(sums: Sums, places: Tokens, count: int) -> None:
    for result, place in zip(sums, places, strict=True):
        store(place, result, count)


@helper
def finish_tile(p: Product, sums: Sums, column: int, route: int, end: int) -> None:
    if p.adds:
        sums = plus(sums, places_of(p, p.addend, sums, route, end, column), p.out.ne[0] - column)
    store_all(sums, places_of(p, p.out, sums, route, end, column), p.out.ne[0] - column)


@helper
def run_tile(type: Type, p: Product, slots: tuple[int, ...], panel: int, column: int, route: int, end: int) -> None:
    finish_tile(p, multiply(type, panel, p.length, tokens_of(p, slots, route, end)), column, route, end)


@kernel
def matmul(type: Type, unpacks: bool) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        p = arguments(address, Product)
        panel_part, route_part, index = unravel(task, p.n_panel_parts, p.n_route_parts)
        batch = at(p.batches, index)
        i2, i3, base = peek(batch), peek(batch + 8), peek(batch + 16)
        start, end = share(peek(batch + 24) - base, route_part, p.n_route_parts, TILE)
        if start == end:
            return
        start, end = base + start, base + end
        first, last = share((p.out.ne[0] + PANEL - 1) // PANEL, panel_part, p.n_panel_parts)
        for i1 in range(first, last):
            panel = at(p.weights, i1, i2, i3) if p.is_packed else scratch + p.unpacked
            if not p.is_packed:
                pack_panel(type, p.weights, i1, i2, i3, panel)
            if unpacks:
                unpack_panel(type, panel, p.length, scratch)
            for route in range(start, end, TILE):
                if unpacks:
                    sums = multiply_unpacked(type, scratch, p.length, tokens_of(p, WHOLE_TILE, route, end))
                    finish_tile(p, sums, i1 * PANEL, route, end)
                elif end - route > TILE // 2:
                    run_tile(type, p, WHOLE_TILE, panel, i1 * PANEL, route, end)
                elif end - route > 1:
                    run_tile(type, p, HALF_TILE, panel, i1 * PANEL, route, end)
                else:
                    run_tile(type, p, ONE_TOKEN, panel, i1 * PANEL, route, end)

    return run


def _rows(tensor: Tensor) -> Tensor:
    """A contiguous tensor as one matrix."""
    return alias(tensor, (tensor.ne[0], tensor.ne[1] * tensor.ne[2] * tensor.ne[3], 1, 1))


def _add_product(plan: Plan, node: Tensor, addend: Tensor | None, batches: Tensor, routes: Tensor) -> None:
    weights, x, out = node.src[0], node.src[1], _rows(node)
    type, (k, m, _, _), n_batches = weights.type, weights.ne, batches.ne[1]
    x = rounded(plan, x, type) if type.is_quantized else _rows(contiguous(plan, x))
    panels = packed(plan, weights)

    n_panels, n_routes, row_bytes = -(-m // PANEL), -(-out.ne[1] // n_batches), row_size(type, k)
    nanoseconds = n_batches * m * max(row_bytes / 30, k * n_routes / (200 if type.is_quantized else 80))
    n_tiles, wanted = -(-n_routes // TILE), -(-plan.n_tasks(1 << 30, nanoseconds) // n_batches)
    n_route_parts = min(n_tiles, max(-(-n_routes * x.nb[1] // CACHED_ACTIVATIONS), -(-wanted // n_panels)))
    n_panel_parts = min(n_panels, -(-wanted // n_route_parts))

    operands = panels or dense(plan, weights, type), x, addend or x, out, batches, routes
    unpacks = row_bytes < k and n_tiles >= MIN_TILES_TO_UNPACK * n_route_parts  # whole bytes need no unpacking
    unpacked = unpacked_bytes(type, k) if unpacks else 0
    product = Product(*operands, k, panels is not None, unpacked, addend is not None, n_panel_parts, n_route_parts)
    stream = panels if node.op == "mul_mat" else None  # nobody knows beforehand which experts will be read
    n_tasks = n_batches * n_route_parts * n_panel_parts
    scratch = unpacked + (0 if panels else PANEL * row_bytes)
    plan.add(matmul(type, unpacks), product, n_tasks, nanoseconds, scratch=scratch, weights=stream)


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
    out_batches: Tensor  # the experts that were chosen, and then empty batches
    out_routes: Tensor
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

"""out_prod_id: for each expert, the summed outer products of the rows that went in and their gradients."""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, at_most, share
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import contiguous, copy, zeros
from pyggml.cpu.kernels.routes import BATCH_END, BATCH_I2, BATCH_START, ROUTE_OUT, ROUTE_X, as_rows, by_expert
from pyggml.cpu.kernels.values import WIDTH, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import LANES, REGISTERS, Vec, f32, fma, inline, peek, splat
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

ROWS = max(1, REGISTERS * LANES // (2 * WIDTH))  # of an expert, whose sums fill half of the registers

Sums = tuple[Vec, ...]


class OuterProducts(NamedTuple):
    x: Tensor  # [k, n_rows]
    g: Tensor  # [m, n_routes]
    batches: Tensor
    routes: Tensor
    out: Written  # [k, m, n_expert]
    n_parts: int  # of an expert's rows


@inline
def no_sums() -> Sums:
    return tuple(splat(0.0, WIDTH) for _ in range(ROWS))


@inline
def plus_route(sums: Sums, x: Vec, g: int, row: int, end: int) -> Sums:
    """Past the end, the last row is taken again."""
    return tuple(fma(x, peek(g + 4 * at_most(row + n, end - 1), f32), so_far) for n, so_far in enumerate(sums))


@inline
def write_sums(out: Tensor, expert: int, row: int, end: int, column: int, sums: Sums) -> None:
    for n, values in enumerate(sums):
        write(F32, at(out, at_most(row + n, end - 1), expert), column, values, out.ne[0])


@kernel
def outer_products() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, g, batches, routes, out, n_parts = arguments(address, OuterProducts)
        batch = at(batches, task // n_parts)
        start = peek(batch + BATCH_START)
        end = peek(batch + BATCH_END)
        if start == end:
            return
        k = out.ne[0]
        first, last = share(out.ne[1], task % n_parts, n_parts, ROWS)
        for row in range(first, last, ROWS):
            for column in range(0, k, WIDTH):
                sums = no_sums()
                for index in range(start, end):
                    route = at(routes, index)
                    values = read(F32, at(x, peek(route + ROUTE_X)), column, k)
                    sums = plus_route(sums, values, at(g, peek(route + ROUTE_OUT)), row, last)
                write_sums(out, peek(batch + BATCH_I2), row, last, column, sums)

    return run


def _out_prod_id(plan: Plan, node: Tensor) -> None:
    x, g, ids = node.src
    copy(plan, zeros(node.ne), node)  # for the experts that nobody chose
    if not ids.nelements:
        return
    k, m, n_experts, _ = node.ne
    batches, routes = by_expert(plan, ids, n_experts, x.ne[1])
    n_batches = batches.ne[1]
    nanoseconds = k * m * ids.nelements / 40
    n_parts = -(-plan.n_tasks(n_batches * m, nanoseconds) // n_batches)
    step = OuterProducts(as_rows(contiguous(plan, x)), as_rows(contiguous(plan, g)), batches, routes, node, n_parts)
    plan.add(outer_products(), step, n_batches * n_parts, nanoseconds)


OPS = {"out_prod_id": _out_prod_id}

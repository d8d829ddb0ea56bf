"""Which matrix multiplies which rows. A product reads that from two tables of I64, its batches and its routes.

For mul_mat the planner writes them; for mul_mat_id a step groups the tokens by expert.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import alias, contiguous
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import clear_bytes, peek, store
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import I64

WORD = 8  # the bytes of an address or an I64

# The offsets of the fields in a row of each table.
# A batch: the matrix's place among the weights, and the run of routes that it multiplies.
BATCH_I2, BATCH_I3, BATCH_START, BATCH_END, BATCH_BYTES = range(0, 5 * WORD, WORD)
# A route: a row of `x`, and the row of `out` for its result.
ROUTE_X, ROUTE_OUT, ROUTE_BYTES = range(0, 3 * WORD, WORD)


def as_rows(tensor: Tensor) -> Tensor:
    """A contiguous tensor as one matrix."""
    return alias(tensor, (tensor.ne[0], tensor.ne[1] * tensor.ne[2] * tensor.ne[3], 1, 1))


def fused_addend(plan: Plan, node: Tensor) -> Tensor | None:
    """What fusion has given a product to add: rows like those of its result, or one row with a stride of 0."""
    if len(node.src) < 3:
        return None
    addend = as_rows(contiguous(plan, node.src[2]))
    return alias(addend, addend.ne, (4, 0, 0, 0)) if addend.ne[1] == 1 else addend


def _in_order(plan: Plan, n_rows: int, matrices: tuple[int, int], n_outer: int) -> tuple[Tensor, Tensor]:
    """The batches and routes of mul_mat. The heads that share a matrix have neighbouring rows, so they form one."""
    index = np.arange(matrices[0] * n_outer)
    size = n_rows // index.size
    i2 = index % matrices[0]
    i3 = index // matrices[0] // (n_outer // matrices[1])
    starts = index * size
    batches = np.stack([i2, i3, starts, starts + size], axis=1)
    routes = np.arange(n_rows).repeat(2).reshape(n_rows, 2)
    return table(batches), table(routes)


def in_order(plan: Plan, node: Tensor) -> tuple[Tensor, Tensor]:
    """The batches and routes of a node whose first source has the matrices."""
    return plan.shared(_in_order, node.nelements // node.ne[0], node.src[0].ne[2:], node.ne[3])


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
        n_used = ids.ne[0]
        n_routes = routes.ne[1]
        clear_bytes(counts, WORD * n_experts)
        clear_bytes(at(batches), BATCH_BYTES * batches.ne[1])
        for row in range(n_routes):
            count = counts + WORD * peek(at(ids) + WORD * row)
            store(count, peek(count) + 1)
        batch = at(batches)
        start = 0
        for expert in range(n_experts):
            count = counts + WORD * expert
            end = start + peek(count)
            store(count, start)  # from here on, the expert's next free route
            if end > start:
                store(batch + BATCH_I2, expert)
                store(batch + BATCH_START, start)
                store(batch + BATCH_END, end)
                batch += BATCH_BYTES
                start = end
        for row in range(n_routes):
            cursor = counts + WORD * peek(at(ids) + WORD * row)
            token = row // n_used
            store(at(routes, peek(cursor)) + ROUTE_X, token * rows_a_token + row % rows_a_token)
            store(at(routes, peek(cursor)) + ROUTE_OUT, row)
            store(cursor, peek(cursor) + 1)

    return run


def _by_expert(plan: Plan, ids: Tensor, n_experts: int, rows_a_token: int) -> tuple[Tensor, Tensor]:
    n_routes = ids.nelements
    batches = raw_tensor(I64, (BATCH_BYTES // WORD, max(1, min(n_experts, n_routes)), 1, 1), "batches")
    routes = raw_tensor(I64, (ROUTE_BYTES // WORD, n_routes, 1, 1), "routes")
    routing = Routing(checked_indices(plan, ids, n_experts), batches, routes, n_experts, rows_a_token)
    plan.add(group_by_expert(), routing, 1, 10 * n_routes + n_experts, scratch=WORD * n_experts)
    return batches, routes


def by_expert(plan: Plan, ids: Tensor, n_experts: int, rows_a_token: int) -> tuple[Tensor, Tensor]:
    """The batches and routes that the ids choose."""
    return plan.shared(_by_expert, ids, n_experts, rows_a_token)

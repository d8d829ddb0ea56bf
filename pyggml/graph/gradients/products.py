"""Rules for matrix products."""

from __future__ import annotations

from pyggml.graph import ops
from pyggml.graph.ops.copies import contiguous_as
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


def _transposed(a: Tensor) -> Tensor:
    return ops.transpose(a if a.type is F32 else ops.cast(a, F32))


def _by_matrix(rows: Tensor, a: Tensor) -> Tensor:
    """`[c, n, p * i, q * j]` as `[c, n * i * j, p, q]`: all the rows that each matrix of `a` meets."""
    c, n, heads, outer = rows.ne
    p, q = a.ne[2:]
    i = heads // p
    j = outer // q
    if j > 1:
        rows = contiguous_as(rows, c * n * i, p, j, q).permute(0, 2, 1)
    return rows if i * j == 1 else contiguous_as(rows, c, n * i * j, p, q)


def _mul_mat(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    a, b = node.src
    of_a = ops.mul_mat(_transposed(_by_matrix(b, a)), _transposed(_by_matrix(g, a)))
    return of_a, ops.mul_mat(_transposed(a), g)


def _mul_mat_id(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    experts, b, ids = node.src
    k, m, n_experts, _ = experts.ne
    n_used, n_tokens = ids.ne[:2]
    n_routes = n_used * n_tokens
    of_routes = ops.mul_mat_id(_transposed(experts), g, ids).reshape(k * b.ne[1], n_used // b.ne[1], n_tokens)
    of_b = ops.sum_rows(ops.transpose(of_routes)).reshape(*b.ne)
    numbers = ops.repeat_4d(ops.cast(ids, F32).reshape(1, n_routes), 1, n_routes, n_experts)
    is_chosen = ops.relu(1.0 - ops.sqr(ops.sub(numbers, ops.arange(0, n_experts).reshape(1, 1, n_experts))))
    chosen = ops.mul(ops.repeat_4d(contiguous_as(g, m, n_routes), m, n_routes, n_experts), is_chosen)
    rows = ops.repeat_4d(ops.cast(b, F32), k, n_used, n_tokens).reshape(k, n_routes)
    return ops.mul_mat(_transposed(rows), _transposed(chosen)), of_b, None


def _weighted_sums(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    return g, None, None


RULES = {"mul_mat": _mul_mat, "mul_mat_id": _mul_mat_id, "weighted_sums": _weighted_sums}
ROUNDED_RULES = dict(RULES)

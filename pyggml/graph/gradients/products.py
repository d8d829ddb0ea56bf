"""Rules for matrix products, and for the products that those rules make."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pyggml.graph import ops
from pyggml.graph.ops.copies import contiguous_as
from pyggml.graph.ops.elementwise import weigh
from pyggml.graph.ops.matmul import mul_mat_back, mul_mat_id_back, out_prod_id
from pyggml.graph.ops.operators import is_zero
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

Gradients = tuple[Tensor | None, ...]


def _by_matrix(rows: Tensor, a: Tensor) -> Tensor:
    """`[c, n, p * i, q * j]` as `[c, n * i * j, p, q]`: all the rows that each matrix of `a` meets."""
    if rows.ne[2:] == a.ne[2:]:
        return rows
    c, n, heads, outer = rows.ne
    p, q = a.ne[2:]
    i = heads // max(p, 1)
    j = outer // max(q, 1)
    if j > 1:
        rows = contiguous_as(rows, c * n * i, p, j, q).permute(0, 2, 1)
    return contiguous_as(rows, c, n * i * j, p, q)


def _transposed(rows: Tensor) -> Tensor:
    return ops.transpose(ops.cast(rows, F32) if rows.type.is_quantized else rows)


def _of_matrices(a: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    """For each matrix of `a` `[k, m]`, the sum of the outer products of rows `[k]` and rows `[m]`.

    One of the two must be copied to be transposed, so that is the narrower: beside an adapter, it is tiny.
    """
    inputs = _by_matrix(inputs, a)
    outputs = _by_matrix(outputs, a)
    if outputs.ne[0] <= inputs.ne[0]:
        return mul_mat_back(inputs, _transposed(outputs))
    return mul_mat_back(outputs, _transposed(inputs)).transpose().cont()


def _mul_mat(node: Tensor, g: Tensor, *, rounded: bool = False) -> tuple[Tensor, Tensor]:
    a, b = node.src
    return _of_matrices(a, b, g), mul_mat_back(a, g, rounded=rounded)


def _mul_mat_back(node: Tensor, g: Tensor) -> Gradients:
    a, rows = node.src
    return _of_matrices(a, g, rows), ops.mul_mat(a, g)


def _of_shared_rows(b: Tensor, of_routes: Tensor) -> Tensor:
    """From `[k, n_used, n_tokens]`, the gradient of `b`, each of whose rows may serve several of a token's experts."""
    k, n_rows, n_tokens, _ = b.ne
    n_used = of_routes.ne[1]
    if n_used == n_rows:
        return of_routes
    if n_used == 0:
        return ops.pad(of_routes, 0, n_rows)
    _, nb1, nb2, _ = of_routes.nb
    parts = [of_routes.view_3d(k, n_rows, n_tokens, nb1, nb2, first * nb1) for first in range(0, n_used, n_rows)]
    return functools.reduce(ops.add, parts)


def _mul_mat_id(node: Tensor, g: Tensor, *, rounded: bool = False) -> Gradients:
    experts, b, ids = node.src
    of_routes = mul_mat_id_back(experts, g, ids, rounded=rounded)
    return out_prod_id(b, g, ids, experts.ne[2]), _of_shared_rows(b, of_routes), None


def _mul_mat_id_back(node: Tensor, g: Tensor) -> Gradients:
    experts, rows, ids = node.src
    return out_prod_id(g, rows, ids, experts.ne[2]), ops.mul_mat_id(experts, g, ids), None


def _out_prod_id(node: Tensor, g: Tensor) -> Gradients:
    b, rows, ids = node.src
    return _of_shared_rows(b, mul_mat_id_back(g, rows, ids)), ops.mul_mat_id(g, b, ids), None


def _weighted_sums(node: Tensor, g: Tensor) -> Gradients:
    """As for the plain product that it mends, but a weight of 0 that hides NaN or infinity gets no gradient."""
    product, _, weights = node.src
    of_columns, of_weights = _mul_mat(product, g)
    is_finite = is_zero(of_weights - of_weights)
    hides = is_zero(weights) * is_zero(is_finite)
    return None, of_columns, weigh(of_weights, is_zero(hides))


RULES = {
    "mul_mat": _mul_mat,
    "mul_mat_back": _mul_mat_back,
    "mul_mat_id": _mul_mat_id,
    "mul_mat_id_back": _mul_mat_id_back,
    "out_prod_id": _out_prod_id,
    "weighted_sums": _weighted_sums,
}

# For training: gradients pass through quantized weights in 8-bit integers, as activations do on their way forward.
ROUNDED_RULES: dict[str, Callable[[Tensor, Tensor], Gradients]] = {
    "mul_mat": functools.partial(_mul_mat, rounded=True),
    "mul_mat_id": functools.partial(_mul_mat_id, rounded=True),
}

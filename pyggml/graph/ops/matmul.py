"""Matrix products. In ggml both operands have the shared dimension innermost: rows are multiplied with rows."""

from __future__ import annotations

from pyggml.graph.tensor import Tensor, check_types, mismatch, raw_tensor, repeats
from pyggml.graph.types import F32, I32, REALS


def mul_mat(a: Tensor, b: Tensor) -> Tensor:
    """`a` `[k, m, p, q]` and `b` `[k, n, p * i, q * j]` give F32 `[m, n, p * i, q * j]`: NumPy's `b @ a.T`.

    Each matrix of `a` serves `i` neighbouring matrices of `b`, as a KV head serves its query heads. If `a` has a
    block format, `b` is rounded to 8 bits in blocks of 32, and the product is taken in integers. In a row of `b`
    that holds infinities, only they count: a result is NaN if their weights cancel, and else infinite.
    """
    check_types("mul_mat", REALS, a, b)
    if a.ne[0] != b.ne[0]:
        raise mismatch("mul_mat", "both must have rows of one length (ne[0])", a, b)
    if not repeats(a.ne[2:], b.ne[2:]):
        raise mismatch("mul_mat", "ne[2] and ne[3] of the first operand must divide the second's", a, b)
    return raw_tensor(F32, (a.ne[1], *b.ne[1:]), "mul_mat", (a, b))


def mul_mat_id(experts: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """Each token's rows times the experts that it chose.

    `experts` `[k, m, n_expert]`, `b` `[k, 1 or n_used, n_tokens]` and I32 `ids` `[n_used, n_tokens]` give
    F32 `[m, n_used, n_tokens]`.
    """
    check_types("mul_mat_id", REALS, experts, b)
    check_types("mul_mat_id", (I32,), ids)
    n_used, n_tokens = ids.ne[:2]
    experts_fit = experts.ne[0] == b.ne[0] and experts.ne[3] == 1
    rows_fit = b.ne[2:] == (n_tokens, 1) and repeats(b.ne[1:2], (n_used,))
    if not (experts_fit and rows_fit and ids.ne[2:] == (1, 1)):
        problem = "experts [k, m, n_expert] need rows [k, 1 or n_used, n_tokens] and ids [n_used, n_tokens]"
        raise mismatch("mul_mat_id", problem, experts, b, ids)
    return raw_tensor(F32, (experts.ne[1], n_used, n_tokens, 1), "mul_mat_id", (experts, b, ids))


# The ops below are those of a backward pass. Their operands are those of a product that has been checked.


def mul_mat_back(a: Tensor, g: Tensor, *, rounded: bool = False) -> Tensor:
    """`a` `[k, m, p, q]` and `g` `[m, n, p * i, q * j]` give F32 `[k, n, p * i, q * j]`: NumPy's `g @ a`.

    It is exact in F32, unless `rounded` lets it take `g` and the columns of a block format in 8 bits.
    """
    return raw_tensor(F32, (a.ne[0], *g.ne[1:]), "mul_mat_back", (a, g), (rounded and a.type.is_quantized,))


def mul_mat_id_back(experts: Tensor, g: Tensor, ids: Tensor, *, rounded: bool = False) -> Tensor:
    """`mul_mat_back` with the chosen experts: `g` `[m, n_used, n_tokens]` gives `[k, n_used, n_tokens]`."""
    params = (rounded and experts.type.is_quantized,)
    return raw_tensor(F32, (experts.ne[0], *g.ne[1:]), "mul_mat_id_back", (experts, g, ids), params)


def out_prod_id(b: Tensor, g: Tensor, ids: Tensor, n_experts: int) -> Tensor:
    """`[k, m, n_experts]`: for each expert, the sum of the outer products of the rows of `b` and `g` that chose it."""
    return raw_tensor(F32, (b.ne[0], g.ne[0], n_experts, 1), "out_prod_id", (b, g, ids))

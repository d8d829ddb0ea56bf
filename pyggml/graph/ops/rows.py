"""Ops that look at a whole row (dimension 0) at once: norms, sums and orderings."""

from __future__ import annotations

import operator

from pyggml.graph.ops.copies import concat, contiguous_as
from pyggml.graph.tensor import Tensor, check_types, mismatch, number, raw_tensor
from pyggml.graph.types import F32, FLOATS, I32

SORT_ORDER_ASC = 0
SORT_ORDER_DESC = 1

_MAX_INDEX = 2**31 - 1


def _normalized(op: str, a: Tensor, eps: float) -> Tensor:
    check_types(op, FLOATS, a)
    if not number(eps) >= 0:
        raise mismatch(op, f"eps must not be negative, but is {eps}", a)
    return raw_tensor(a.type, a.ne, op, (a,), (float(eps),))


def norm(a: Tensor, eps: float = 1e-5) -> Tensor:
    """Each row as `(x - mean) / sqrt(variance + eps)`; same shape."""
    return _normalized("norm", a, eps)


def rms_norm(a: Tensor, eps: float = 1e-6) -> Tensor:
    """Each row as `x / sqrt(mean(x * x) + eps)`; same shape."""
    return _normalized("rms_norm", a, eps)


def l2_norm(a: Tensor, eps: float = 1e-12) -> Tensor:
    """Each row as `x / max(sqrt(sum(x * x)), eps)`; same shape."""
    return _normalized("l2_norm", a, eps)


def group_norm(a: Tensor, n_groups: int, eps: float = 1e-5) -> Tensor:
    """`norm` over each group of channels of `a` `[width, height, channels, batch]`; same shape.

    A group has `ceil(channels / n_groups)` channels, and the last one has those that are left.
    """
    check_types("group_norm", FLOATS, a)
    if operator.index(n_groups) < 1:
        raise mismatch("group_norm", f"n_groups must be positive, not {n_groups}", a)
    width, height, channels, batch = a.ne
    x = contiguous_as(a, width * height * channels, batch)
    group = width * height * -(-channels // n_groups)
    n_whole, rest = divmod(x.ne[0], group or 1)
    result = _normalized("norm", x.view_3d(group, n_whole, batch, group * x.nb[0], x.nb[1]), eps)
    if rest:
        last = _normalized("norm", x[..., -rest:], eps)
        result = concat(result.reshape(group * n_whole, batch), last)
    return result.reshape(*a.ne)


def sum(a: Tensor) -> Tensor:
    """The sum of all elements: `[1]`."""
    check_types("sum", FLOATS, a)
    return raw_tensor(a.type, (1, 1, 1, 1), "sum", (a,))


def sum_rows(a: Tensor) -> Tensor:
    """The sum of each row: `[n, ...]` to `[1, ...]`."""
    check_types("sum_rows", FLOATS, a)
    return raw_tensor(a.type, (1, *a.ne[1:]), "sum_rows", (a,))


def mix_rows(a: Tensor, shares: Tensor) -> Tensor:
    """The sum of the rows `[n, n_used, n_tokens]` of each token, times their `shares` `[n_used, n_tokens]`."""
    check_types("mix_rows", FLOATS, a, shares)
    if shares.ne != (*a.ne[1:3], 1, 1) or a.ne[3] != 1:
        raise mismatch("mix_rows", "rows [n, n_used, n_tokens] need shares [n_used, n_tokens]", a, shares)
    return raw_tensor(F32, (a.ne[0], a.ne[2], 1, 1), "mix_rows", (a, shares))


def mean(a: Tensor) -> Tensor:
    """The mean of each row: `[n, ...]` to F32 `[1, ...]`."""
    check_types("mean", FLOATS, a)
    return raw_tensor(F32, (1, *a.ne[1:]), "mean", (a,))


def _ranked(op: str, a: Tensor, k: int, descending: bool) -> Tensor:
    if not 0 <= k <= a.ne[0] <= _MAX_INDEX:
        raise mismatch(op, f"cannot pick {k} from each row (rows may have up to {_MAX_INDEX:,} elements)", a)
    return raw_tensor(I32, (k, *a.ne[1:]), op, (a,), (descending,))


def argsort(a: Tensor, order: int = SORT_ORDER_ASC) -> Tensor:
    """The indices that sort each row, equal values in their order: I32, same shape."""
    check_types("argsort", FLOATS, a)
    if order not in (SORT_ORDER_ASC, SORT_ORDER_DESC):
        raise mismatch("argsort", f"the order must be SORT_ORDER_ASC or SORT_ORDER_DESC, not {order!r}", a)
    return _ranked("argsort", a, a.ne[0], order == SORT_ORDER_DESC)


def top_k(a: Tensor, k: int) -> Tensor:
    """The indices of each row's `k` largest values, largest first: `[n, ...]` to I32 `[k, ...]`."""
    check_types("top_k", FLOATS, a)
    return _ranked("top_k", a, operator.index(k), True)


def argmax(a: Tensor) -> Tensor:
    """The index of each row's largest value, the first of equals: `[n, m]` to I32 `[m]`."""
    check_types("argmax", FLOATS, a)
    return _ranked("argmax", a, 1, True).reshape(*a.ne[1:])

"""Ops that move values, or change their type."""

from __future__ import annotations

import math
import operator

import numpy as np

from pyggml.errors import ShapeError
from pyggml.graph.tensor import Four, Tensor, check_types, check_writable, mismatch, number, raw_tensor, repeats, sizes
from pyggml.graph.types import ENCODABLE, F32, FLOATS, INTEGERS, TYPES, WRITABLE, Type, as_type

WRITE_OPS = frozenset({"cpy", "set_rows", "opt_step_adamw"})  # their result is a view of the tensor that they write to

_NUMBERS = FLOATS + INTEGERS


def _check_conversion(op: str, a: Tensor, type: Type) -> None:
    allowed = WRITABLE if op == "cast" else ENCODABLE
    if type is not a.type and type not in allowed and type not in INTEGERS:
        problem = "is made only by cast" if type in WRITABLE else "can only be read"
        raise mismatch(op, f"{type} {problem}; {op} converts to {', '.join(map(str, allowed))}", a)


def cast(a: Tensor, type: Type | str) -> Tensor:
    """A contiguous copy in another type, same shape. Floats become integers by rounding towards zero.

    A float that is out of range gives the nearest integer; an I64 loses its high bits, as in C.
    """
    check_types("cast", TYPES, a)
    type = as_type(type)
    _check_conversion("cast", a, type)
    if a.ne[0] % type.block_size:
        raise mismatch("cast", f"rows must be a multiple of {type}'s block of {type.block_size}", a)
    return raw_tensor(type, a.ne, "cast", (a,))


def cont(a: Tensor) -> Tensor:
    """A contiguous copy, same shape."""
    check_types("cont", TYPES, a)
    return raw_tensor(a.type, a.ne, "cont", (a,))


def cont_1d(a: Tensor, ne0: int) -> Tensor:
    """A contiguous copy as `[ne0]`."""
    return cont(a).reshape(ne0)


def cont_2d(a: Tensor, ne0: int, ne1: int) -> Tensor:
    """A contiguous copy as `[ne0, ne1]`."""
    return cont(a).reshape(ne0, ne1)


def cont_3d(a: Tensor, ne0: int, ne1: int, ne2: int) -> Tensor:
    """A contiguous copy as `[ne0, ne1, ne2]`."""
    return cont(a).reshape(ne0, ne1, ne2)


def cont_4d(a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
    """A contiguous copy as `[ne0, ne1, ne2, ne3]`."""
    return cont(a).reshape(ne0, ne1, ne2, ne3)


def contiguous_as(a: Tensor, *ne: int) -> Tensor:
    """`a` as `[*ne]`, copied only if it has gaps."""
    return (a if a.is_contiguous else cont(a)).reshape(*ne)


def cpy(a: Tensor, b: Tensor) -> Tensor:
    """Writes `a`'s elements, in order, into `b`, which has as many in any shape and type. Gives `b` after the write.

    Where the two overlap, all of `a` is read first.
    """
    check_types("cpy", TYPES, a, b)
    if a.nelements != b.nelements:
        raise mismatch("cpy", "both must have the same number of elements", a, b)
    _check_conversion("cpy", a, b.type)
    check_writable("cpy", b)
    return raw_tensor(b.type, b.ne, "cpy", (a, b), (), b.nb, b.base or b, b.offset)


def get_rows(a: Tensor, b: Tensor) -> Tensor:
    """The rows of `a` `[n, m, p, q]` that the integers `b` `[r, p, q]` name: `[n, r, p, q]`, integers or F32."""
    check_types("get_rows", TYPES, a)
    check_types("get_rows", INTEGERS, b)
    if (*a.ne[2:], 1) != b.ne[1:]:
        raise mismatch("get_rows", "rows [n, m, p, q] need indices [r, p, q]", a, b)
    return raw_tensor(a.type if a.type in INTEGERS else F32, (a.ne[0], *b.ne[:3]), "get_rows", (a, b))


def set_rows(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Writes the rows `b` `[n, r, p, q]` into `a` `[n, m, p, q]` at the integers `c` `[r]`. Gives `a` after the write.

    `c` may also be `[r, p, q]`, or repeat to that. Of rows with the same index, the last stays.
    """
    check_types("set_rows", TYPES, a, b)
    check_types("set_rows", INTEGERS, c)
    rows_fit = a.ne[0] == b.ne[0] and a.ne[2:] == b.ne[2:]
    indices_fit = b.ne[1] == c.ne[0] and repeats(c.ne[1:], (*b.ne[2:], 1))
    if not (rows_fit and indices_fit):
        raise mismatch("set_rows", "a destination [n, m, p, q] needs rows [n, r, p, q] and indices [r]", a, b, c)
    _check_conversion("set_rows", b, a.type)
    check_writable("set_rows", a)
    return raw_tensor(a.type, a.ne, "set_rows", (b, c, a), (), a.nb, a.base or a, a.offset)  # ggml's order of sources


def concat(a: Tensor, b: Tensor, dim: int = 0) -> Tensor:
    """`a`, then `b`, along `dim`: `[n, m]` and `[k, m]` give `[n + k, m]` for dimension 0."""
    check_types("concat", TYPES, a, b)
    dim = operator.index(dim)
    if not 0 <= dim < 4:
        raise mismatch("concat", f"dim must be 0 to 3, not {dim}", a, b)
    inner = a.ne[:dim]
    outer = a.ne[dim + 1 :]
    if a.type is not b.type or b.ne[:dim] != inner or b.ne[dim + 1 :] != outer:
        raise mismatch("concat", f"the types, and all sizes but dimension {dim}, must be equal", a, b)
    ne = sizes("concat", a.type, (*inner, a.ne[dim] + b.ne[dim], *outer))
    return raw_tensor(a.type, ne, "concat", (a, b), (dim,))


def repeat(a: Tensor, b: Tensor) -> Tensor:
    """`a` tiled to the shape of `b`, each of whose sizes is a multiple of `a`'s."""
    check_types("repeat", TYPES, b)
    return repeat_4d(a, *b.ne)


def repeat_4d(a: Tensor, ne0: int, ne1: int = 1, ne2: int = 1, ne3: int = 1) -> Tensor:
    """`a` tiled to `[ne0, ne1, ne2, ne3]`, each a multiple of `a`'s size."""
    check_types("repeat", _NUMBERS, a)
    ne = sizes("repeat", a.type, (ne0, ne1, ne2, ne3))
    if not repeats(a.ne, ne):
        raise mismatch("repeat", f"each size must divide its counterpart in {list(ne)}", a)
    return raw_tensor(a.type, ne, "repeat", (a,))


def pad(a: Tensor, p0: int, p1: int = 0, p2: int = 0, p3: int = 0) -> Tensor:
    """`a` with zeros after it in each dimension: `[ne0 + p0, ne1 + p1, ne2 + p2, ne3 + p3]`."""
    return _padded("pad", a, (0, 0, 0, 0), (p0, p1, p2, p3))


def pad_ext(
    a: Tensor, lp0: int, rp0: int, lp1: int = 0, rp1: int = 0, lp2: int = 0, rp2: int = 0, lp3: int = 0, rp3: int = 0
) -> Tensor:
    """`a` with zeros before and after it in each dimension: `[lp0 + ne0 + rp0, ...]`."""
    return _padded("pad_ext", a, (lp0, lp1, lp2, lp3), (rp0, rp1, rp2, rp3))


def _padded(op: str, a: Tensor, before: Four, after: Four) -> Tensor:
    check_types(op, FLOATS, a)
    for padding in (before, after):
        if min(padding) < 0:
            raise mismatch(op, f"the padding {list(padding)} must not be negative", a)
    ne = sizes(op, a.type, map(sum, zip(before, a.ne, after, strict=True)))
    return raw_tensor(a.type, ne, "pad", (a,), tuple(map(operator.index, before)))


def arange(start: float, stop: float, step: float = 1.0) -> Tensor:
    """`start`, `start + step` and so on, short of `stop`: F32 `[ceil((stop - start) / step)]`."""
    with np.errstate(all="ignore"):  # counted in F32, or the last step could fall on the other side than in ggml
        count = (np.float32(number(stop)) - np.float32(number(start))) / np.float32(number(step))
    if not 0 <= count < math.inf:
        raise ShapeError(f"arange: steps of {step} never lead from {start} to {stop}")
    return raw_tensor(F32, sizes("arange", F32, (math.ceil(count),)), "arange", (), (float(start), float(step)))

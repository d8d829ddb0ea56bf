"""What a tensor's operators build where ggml has no op with NumPy's meaning."""

from __future__ import annotations

import numbers

from numpy.typing import ArrayLike

from pyggml.errors import ShapeError
from pyggml.graph import leaves
from pyggml.graph.ops.copies import cast, contiguous_as, repeat_4d
from pyggml.graph.ops.elementwise import sqr, sqrt
from pyggml.graph.ops.matmul import mul_mat, mul_mat_back
from pyggml.graph.tensor import Tensor, check_types, mismatch, raw_tensor, repeats, sizes
from pyggml.graph.types import F32, FLOATS, REALS


def operands(left: Tensor | ArrayLike, right: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
    """Both sides of an operator as tensors. Ops broadcast only their second operand; operators broadcast either."""
    a, b = (side if isinstance(side, Tensor) else leaves.tensor(leaves.floats(side)) for side in (left, right))
    if a.ne != b.ne and not repeats(b.ne, a.ne):
        larger = [max(pair) if all(pair) else 0 for pair in zip(a.ne, b.ne, strict=True)]
        ne = sizes("broadcast", F32, larger)
        if repeats(a.ne, ne) and repeats(b.ne, ne):
            a = repeat_4d(a, *ne)
    return a, b


def power(base: Tensor | ArrayLike, exponent: Tensor | ArrayLike) -> Tensor:
    """`base ** exponent`, in the base's type. A negative base gives NaN unless the exponent is whole."""
    a, b = operands(base, exponent)
    check_types("**", FLOATS, a, b)
    if not repeats(b.ne, a.ne):
        raise mismatch("**", "the shapes do not broadcast", a, b)
    if isinstance(exponent, numbers.Real) and exponent in (2, 0.5):
        return sqr(a) if exponent == 2 else sqrt(a)
    return raw_tensor(a.type, a.ne, "pow", (a, b))


def is_zero(a: Tensor) -> Tensor:
    """F32 ones where `a` is zero, and zeros elsewhere."""
    return raw_tensor(F32, a.ne, "is_zero", (a,))


def matmul(left: Tensor | ArrayLike, right: Tensor | ArrayLike) -> Tensor:
    """NumPy's `left @ right`, in F32. A vector is a row on the left and a column on the right, and that axis goes."""
    a, a_is_vector = _factor(left)
    b, b_is_vector = _factor(right)
    if isinstance(right, Tensor) and a.ne[0] == 1 and b.ne[0] != 1:
        b_is_vector = False  # a matrix of one row, whose `shape` is a vector's
    if a.ne[0] != b.ne[0 if b_is_vector else 1]:
        raise ShapeError(
            f"@: the left's rows must be as long as the right's columns; got shapes {a.shape} and {b.shape}"
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a.ne[2:], b.ne[2:], strict=True)):
        raise ShapeError(f"@: the batch dimensions of the shapes {a.shape} and {b.shape} do not broadcast")

    # Weights go first, where a product reads them in their own format.
    a_is_weights = a.type.is_quantized or (a.storage is not None and a.storage.constant)
    if b.type.is_quantized and not b_is_vector:
        product = mul_mat_back(b, _for_each_matrix(a.cast(F32), b))
    elif a_is_weights:
        product = mul_mat(a, _for_each_matrix(b if b_is_vector else b.transpose(), a)).transpose()
    else:
        product = mul_mat(b if b_is_vector else b.transpose(), _for_each_matrix(a, b))

    n_columns, n_rows, *batch = product.ne
    columns = [] if b_is_vector else [n_columns]
    rows = [] if a_is_vector else [n_rows]
    return contiguous_as(product, *columns, *rows, *batch)


def _factor(side: Tensor | ArrayLike) -> tuple[Tensor, bool]:
    """One side of `@` as a tensor, and whether it is a vector."""
    if isinstance(side, Tensor):
        check_types("@", REALS, side)
        return side, len(side.shape) == 1
    array = leaves.floats(side)
    if not array.ndim:
        raise ShapeError("@: a number is neither a vector nor a matrix; multiply with *")
    return leaves.tensor(array), array.ndim == 1


def _for_each_matrix(x: Tensor, other: Tensor) -> Tensor:
    """`x`, repeated along the batch dimensions that only the other has."""
    batch = [m if n == 1 else n for n, m in zip(x.ne[2:], other.ne[2:], strict=True)]
    if batch == list(x.ne[2:]):
        return x
    return repeat_4d(cast(x, F32) if x.type.is_quantized else x, x.ne[0], x.ne[1], *batch)

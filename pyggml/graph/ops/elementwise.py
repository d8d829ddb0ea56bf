"""Ops that treat each element alone. They take F32, F16 or BF16, compute in F32 and give the first operand's type."""

from __future__ import annotations

from pyggml.graph.ops.copies import cpy
from pyggml.graph.tensor import Tensor, check_types, mismatch, number, raw_tensor, repeats
from pyggml.graph.types import FLOATS, I32

# Each activation's op for `activation(a) * b`.
GATED = {"silu": "swiglu", "gelu": "geglu", "relu": "reglu", "gelu_erf": "geglu_erf", "gelu_quick": "geglu_quick"}


def _unary(op: str, a: Tensor, *params: float) -> Tensor:
    check_types(op, FLOATS, a)
    return raw_tensor(a.type, a.ne, op, (a,), tuple(map(number, params)))


def _binary(op: str, a: Tensor, b: Tensor) -> Tensor:
    check_types(op, FLOATS, a, b)
    if not repeats(b.ne, a.ne):
        raise mismatch(op, "each size of the second operand must divide the first's", a, b)
    return raw_tensor(a.type, a.ne, op, (a, b))


def _gated(op: str, a: Tensor, b: Tensor, *params: float) -> Tensor:
    check_types(op, FLOATS, a, b)
    if a.ne != b.ne:
        raise mismatch(op, "the gate and the values must have one shape", a, b)
    return raw_tensor(a.type, a.ne, op, (a, b), tuple(map(number, params)))


def _halves(op: str, a: Tensor) -> tuple[Tensor, Tensor]:
    check_types(op, FLOATS, a)
    if a.ne[0] % 2:
        raise mismatch(op, "rows must have an even length, to be cut in two", a)
    ne = (a.ne[0] // 2, *a.ne[1:])
    base = a.base or a
    middle = ne[0] * a.nb[0]
    first = raw_tensor(a.type, ne, "view", (a,), (0,), a.nb, base, a.offset)
    second = raw_tensor(a.type, ne, "view", (a,), (middle,), a.nb, base, a.offset + middle)
    return first, second


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, with `b` repeated to the shape of `a`."""
    return _binary("add", a, b)


def add_id(a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """Each row of `a` `[n, n_used, n_tokens]` plus the row of `b` `[n, n_expert]` that I32 `ids` names; same shape.

    `ids` is `[n_used, n_tokens]`, as in `mul_mat_id`, whose experts get their biases this way.
    """
    check_types("add_id", FLOATS, a, b)
    check_types("add_id", (I32,), ids)
    if b.ne != (a.ne[0], b.ne[1], 1, 1) or a.ne[3] != 1 or ids.ne != (*a.ne[1:], 1):
        problem = "rows [n, n_used, n_tokens] need biases [n, n_expert] and ids [n_used, n_tokens]"
        raise mismatch("add_id", problem, a, b, ids)
    return raw_tensor(a.type, a.ne, "add_id", (a, b, ids))


def sub(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, with `b` repeated to the shape of `a`."""
    return _binary("sub", a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """`a * b`, with `b` repeated to the shape of `a`."""
    return _binary("mul", a, b)


def weigh(a: Tensor, weights: Tensor) -> Tensor:
    """`mul`, except that a weight of 0 hides even NaN and infinity."""
    return _binary("weigh", a, weights)


def div(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, with `b` repeated to the shape of `a`."""
    return _binary("div", a, b)


def scale(a: Tensor, s: float) -> Tensor:
    """`x * s` for each element; same shape."""
    return _unary("scale", a, s, -0.0)  # adding -0.0 changes nothing, not even the sign of a zero


def scale_bias(a: Tensor, s: float, b: float) -> Tensor:
    """`x * s + b` for each element; same shape."""
    return _unary("scale", a, s, b)


def clamp(a: Tensor, min: float, max: float) -> Tensor:
    """Each element, held between `min` and `max`; same shape."""
    return _unary("clamp", a, min, max)


def neg(a: Tensor) -> Tensor:
    """`-x` for each element; same shape."""
    return _unary("neg", a)


def abs(a: Tensor) -> Tensor:
    """`|x|` for each element; same shape."""
    return _unary("abs", a)


def sqr(a: Tensor) -> Tensor:
    """`x * x` for each element; same shape."""
    return _unary("sqr", a)


def sqrt(a: Tensor) -> Tensor:
    """The square root for each element; same shape."""
    return _unary("sqrt", a)


def exp(a: Tensor) -> Tensor:
    """`e ** x` for each element; same shape."""
    return _unary("exp", a)


def log(a: Tensor) -> Tensor:
    """The natural logarithm for each element; same shape."""
    return _unary("log", a)


def sin(a: Tensor) -> Tensor:
    """The sine for each element; same shape."""
    return _unary("sin", a)


def cos(a: Tensor) -> Tensor:
    """The cosine for each element; same shape."""
    return _unary("cos", a)


def tanh(a: Tensor) -> Tensor:
    """The hyperbolic tangent for each element; same shape."""
    return _unary("tanh", a)


def sigmoid(a: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))` for each element; same shape."""
    return _unary("sigmoid", a)


def softplus(a: Tensor) -> Tensor:
    """`log(1 + exp(x))` for each element; same shape."""
    return _unary("softplus", a)


def relu(a: Tensor) -> Tensor:
    """`max(x, 0)` for each element; same shape."""
    return _unary("relu", a)


def leaky_relu(a: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x`, or below zero `x * negative_slope`, for each element; same shape. `inplace` writes it into `a`."""
    result = _unary("leaky_relu", a, negative_slope)
    return cpy(result, a) if inplace else result


def elu(a: Tensor) -> Tensor:
    """`x`, or below zero `exp(x) - 1`, for each element; same shape."""
    return _unary("elu", a)


def hardsigmoid(a: Tensor) -> Tensor:
    """`(x + 3) / 6`, held between 0 and 1, for each element; same shape."""
    return _unary("hardsigmoid", a)


def hardswish(a: Tensor) -> Tensor:
    """`x * hardsigmoid(x)` for each element; same shape."""
    return _unary("hardswish", a)


def silu(a: Tensor) -> Tensor:
    """`x * sigmoid(x)` for each element; same shape."""
    return _unary("silu", a)


def gelu(a: Tensor) -> Tensor:
    """GELU in its tanh approximation for each element; same shape."""
    return _unary("gelu", a)


def gelu_erf(a: Tensor) -> Tensor:
    """The exact GELU, `x * (1 + erf(x / sqrt(2))) / 2`, for each element; same shape."""
    return _unary("gelu_erf", a)


def gelu_quick(a: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)` for each element; same shape."""
    return _unary("gelu_quick", a)


def reglu(a: Tensor) -> Tensor:
    """`relu` of each row's first half, times its second half: `[2n, ...]` to `[n, ...]`."""
    return _gated("reglu", *_halves("reglu", a))


def reglu_swapped(a: Tensor) -> Tensor:
    """`relu` of each row's second half, times its first half: `[2n, ...]` to `[n, ...]`."""
    return _gated("reglu", *_halves("reglu", a)[::-1])


def reglu_split(a: Tensor, b: Tensor) -> Tensor:
    """`relu(a) * b`; all three have the same shape."""
    return _gated("reglu", a, b)


def geglu(a: Tensor) -> Tensor:
    """`gelu` of each row's first half, times its second half: `[2n, ...]` to `[n, ...]`."""
    return _gated("geglu", *_halves("geglu", a))


def geglu_swapped(a: Tensor) -> Tensor:
    """`gelu` of each row's second half, times its first half: `[2n, ...]` to `[n, ...]`."""
    return _gated("geglu", *_halves("geglu", a)[::-1])


def geglu_split(a: Tensor, b: Tensor) -> Tensor:
    """`gelu(a) * b`; all three have the same shape."""
    return _gated("geglu", a, b)


def swiglu(a: Tensor) -> Tensor:
    """`silu` of each row's first half, times its second half: `[2n, ...]` to `[n, ...]`."""
    return _gated("swiglu", *_halves("swiglu", a))


def swiglu_swapped(a: Tensor) -> Tensor:
    """`silu` of each row's second half, times its first half: `[2n, ...]` to `[n, ...]`."""
    return _gated("swiglu", *_halves("swiglu", a)[::-1])


def swiglu_split(a: Tensor, b: Tensor) -> Tensor:
    """`silu(a) * b`; all three have the same shape."""
    return _gated("swiglu", a, b)


def geglu_erf(a: Tensor) -> Tensor:
    """`gelu_erf` of each row's first half, times its second half: `[2n, ...]` to `[n, ...]`."""
    return _gated("geglu_erf", *_halves("geglu_erf", a))


def geglu_erf_swapped(a: Tensor) -> Tensor:
    """`gelu_erf` of each row's second half, times its first half: `[2n, ...]` to `[n, ...]`."""
    return _gated("geglu_erf", *_halves("geglu_erf", a)[::-1])


def geglu_erf_split(a: Tensor, b: Tensor) -> Tensor:
    """`gelu_erf(a) * b`; all three have the same shape."""
    return _gated("geglu_erf", a, b)


def geglu_quick(a: Tensor) -> Tensor:
    """`gelu_quick` of each row's first half, times its second half: `[2n, ...]` to `[n, ...]`."""
    return _gated("geglu_quick", *_halves("geglu_quick", a))


def geglu_quick_swapped(a: Tensor) -> Tensor:
    """`gelu_quick` of each row's second half, times its first half: `[2n, ...]` to `[n, ...]`."""
    return _gated("geglu_quick", *_halves("geglu_quick", a)[::-1])


def geglu_quick_split(a: Tensor, b: Tensor) -> Tensor:
    """`gelu_quick(a) * b`; all three have the same shape."""
    return _gated("geglu_quick", a, b)


def swiglu_oai(a: Tensor, b: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """`x * sigmoid(alpha * x) * (y + 1)`, with x = `min(a, limit)` and y = `b` held within `limit`; same shape."""
    return _gated("swiglu_oai", a, b, alpha, limit)

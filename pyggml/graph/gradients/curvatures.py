"""Backward rules for the backward kernels of activations and norms, which give second and later derivatives.

An activation's kernel computes `g * f'(x)`. So for a gradient `h` of that, `g` gets `h * f'(x)` and `x` gets
`h * g * f''(x)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from pyggml.graph import ops
from pyggml.graph.gradients.elementwise import as_f32, times_slope
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32

_FAR = 100.0  # beyond it no activation bends in a float32, and powers of x might overflow


def _sigmoid(u: Tensor, x: Tensor) -> Tensor:
    return times_slope("sigmoid", -u * ops.tanh(x * 0.5), x)


def _silu(u: Tensor, x: Tensor) -> Tensor:
    return times_slope("sigmoid", u * 2.0, x) + _sigmoid(u * x, x)


def _gelu(u: Tensor, x: Tensor) -> Tensor:
    """It is `x * sigmoid(v)`, for a cubic v."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    square = ops.sqr(x)
    v = x * (square * cubic + linear)
    slope_of_v = square * (3 * cubic) + linear
    by_slope = times_slope("sigmoid", u * (slope_of_v * 2.0 + square * (6 * cubic)), v)
    return by_slope + _sigmoid(u * x * ops.sqr(slope_of_v), v)


def _gelu_erf(u: Tensor, x: Tensor) -> Tensor:
    density = ops.exp(ops.sqr(x) * -0.5) * (1 / math.sqrt(2 * math.pi))
    return u * density * (2.0 - ops.sqr(x))


# Each gives `u * f''(x)`.
_CURVATURES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "elu": lambda u, x: times_slope("clamp", times_slope("elu", u, x), x, -math.inf, 0.0),
    "hardswish": lambda u, x: times_slope("hardsigmoid", u * 2.0, x),
    "tanh": lambda u, x: times_slope("tanh", u * -2.0 * ops.tanh(x), x),
    "softplus": lambda u, x: times_slope("sigmoid", u, x),
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "gelu_erf": _gelu_erf,
    "gelu_quick": lambda u, x: _silu(u * 1.702, x * 1.702),
}
_STRAIGHT = ("abs", "clamp", "hardsigmoid", "leaky_relu", "relu")  # between their kinks


def _activation_back(node: Tensor, h: Tensor) -> tuple[Tensor, Tensor | None]:
    g, x = node.src
    op = node.op.removesuffix("_back")
    of_g = times_slope(op, h, x, *node.params)
    if op in _STRAIGHT:
        return of_g, None
    return of_g, _CURVATURES[op](h * g, ops.clamp(as_f32(x), -_FAR, _FAR))


def _norm_back(node: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The node is `g` times a symmetric matrix, which depends on `x` through the normalized row and its size."""
    g, x = node.src
    (eps,) = node.params
    of_g = raw_tensor(F32, h.ne, node.op, (h, x), node.params)
    x = as_f32(x)
    deviations = x - ops.mean(x) if node.op == "norm_back" else x
    size = ops.sqrt(ops.mean(ops.sqr(deviations)) + eps)
    normalized = deviations / size
    by_size = normalized * ops.mean(h * node)
    by_row = node * ops.mean(h * normalized) + of_g * ops.mean(g * normalized)
    return of_g, -(by_size + by_row) / size


RULES = {
    **{f"{op}_back": _activation_back for op in (*_CURVATURES, *_STRAIGHT)},
    **dict.fromkeys(("norm_back", "rms_norm_back"), _norm_back),
}

"""The formulas that take a gradient `g` back through an elementwise op, whose operand was `x`.

Where an op is flat the result is 0, even if `g` is infinite. None gives NaN for a large or an infinite `x`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from pyggml.cpu import simd
from pyggml.cpu.simd import Vec, fma, maximum, minimum, select, sigmoid

_FAR = 100.0  # beyond it, every activation is a straight line in a float32


def _held(x: Vec) -> Vec:
    """Keeps the products with `x` finite, so that a vanished factor makes them 0."""
    return minimum(maximum(x, -_FAR), _FAR)


def _sigmoid_and_slope(x: Vec) -> tuple[Vec, Vec]:
    """The slope is not taken as `s * (1 - s)`, which would lose its digits where s is near 1."""
    small = simd.exp(-abs(x))
    upper = 1.0 / (1.0 + small)
    lower = small * upper
    return select(x > 0.0, upper, lower), upper * lower


def _silu(x: Vec) -> Vec:
    x = _held(x)
    share, slope = _sigmoid_and_slope(x)
    return fma(x, slope, share)


def _gelu(x: Vec) -> Vec:
    """It is `x * sigmoid(u)`, for a cubic u."""
    x = _held(x)
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    share, slope = _sigmoid_and_slope(x * fma(x * x, cubic, linear))
    return fma(x * fma(x * x, 3 * cubic, linear), slope, share)


def _gelu_erf(x: Vec) -> Vec:
    x = _held(x)
    share = 0.5 + 0.5 * simd.erf(x * math.sqrt(0.5))
    density = simd.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return fma(x, density, share)


# Each takes g and x, and then the parameters of the op.
BACK_FORMULAS: dict[str, Callable[..., Vec]] = {
    "abs_back": lambda g, x: select(x > 0.0, g, select(x < 0.0, -g, 0.0)),
    "clamp_back": lambda g, x, low, high: select((x >= low) & (x <= high), g, 0.0),
    "relu_back": lambda g, x: select(x <= 0.0, 0.0, g),
    "leaky_relu_back": lambda g, x, slope: select(x > 0.0, g, g * slope),
    "elu_back": lambda g, x: select(x > 0.0, g, g * simd.exp(x)),
    "hardsigmoid_back": lambda g, x: select(abs(x) < 3.0, g / 6.0, 0.0),
    "hardswish_back": lambda g, x: select(x <= -3.0, 0.0, select(x >= 3.0, g, g * (x / 3.0 + 0.5))),
    "tanh_back": lambda g, x: g * (4.0 * _sigmoid_and_slope(x + x)[1]),
    "sigmoid_back": lambda g, x: g * _sigmoid_and_slope(x)[1],
    "softplus_back": lambda g, x: g * sigmoid(x),
    "silu_back": lambda g, x: g * _silu(x),
    "gelu_back": lambda g, x: g * _gelu(x),
    "gelu_erf_back": lambda g, x: g * _gelu_erf(x),
    "gelu_quick_back": lambda g, x: g * _silu(1.702 * x),
}

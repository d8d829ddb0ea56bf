"""The gradient of `**`."""

from __future__ import annotations

from pyggml.graph import ops
from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.ops.operators import is_zero
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


def _pow(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """`0 ** 0` has slopes of zero, and so has `0 ** y` along y. The plain formulas would give NaN there."""
    x, y = (source if source.type is F32 else source.cast(F32) for source in node.src)
    at_zero = is_zero(x)
    by_base = x ** (at_zero * is_zero(y) + (y - 1)) * y
    by_exponent = ops.log(x + at_zero) * node
    return g * by_base, summed_to(g * by_exponent, y.ne)


RULES = {"pow": _pow, "is_zero": lambda node, g: (None,)}

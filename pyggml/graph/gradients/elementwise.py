"""Backward rules for the ops that treat each element alone. At a kink, each takes the side that PyTorch takes."""

from __future__ import annotations

import math

from pyggml.graph import ops
from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.ops.copies import contiguous_as
from pyggml.graph.ops.elementwise import GATED, weigh
from pyggml.graph.ops.windows import get_rows_back
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32


def as_f32(tensor: Tensor) -> Tensor:
    """An op gives its first operand's type, and a gradient must not be rounded to that."""
    return tensor if tensor.type is F32 else ops.cast(tensor, F32)


def result_in_f32(node: Tensor) -> Tensor:
    """The result of an op that computes in F32, as it was before any rounding to a narrower type."""
    return node if node.type is F32 else raw_tensor(F32, node.ne, node.op, node.src, node.params)


def times_slope(op: str, g: Tensor, x: Tensor, *params: float) -> Tensor:
    """`g` times the derivative of an op at `x`, in one pass. The derivatives are in cpu/kernels/slopes.py."""
    return raw_tensor(F32, g.ne, f"{op}_back", (g, x), params)


def _by_slope(node: Tensor, g: Tensor) -> tuple[Tensor]:
    return (times_slope(node.op, g, node.src[0], *node.params),)


def _own_activation(factor: Tensor) -> Tensor:
    """An activation is computed anew, so that each of its uses fuses with its product and none is stored."""
    if factor.op not in GATED:
        return factor
    return raw_tensor(factor.type, factor.ne, factor.op, factor.src)


def _mul(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    a, b = node.src
    return ops.mul(g, _own_activation(b)), summed_to(ops.mul(g, _own_activation(a)), b.ne)


def _div(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    divisor = node.src[1]
    of_dividend = ops.div(g, divisor)
    of_divisor = ops.mul(of_dividend, result_in_f32(node))  # the divisor's square might overflow
    return of_dividend, ops.neg(summed_to(of_divisor, divisor.ne))


def _add_id(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor, None]:
    _, biases, ids = node.src
    n_rows = ids.nelements
    rows = contiguous_as(g, g.ne[0], n_rows)
    return g, get_rows_back(rows, contiguous_as(ids, n_rows), biases.ne), None


_ACTIVATIONS = {gated: activation for activation, gated in GATED.items()}


def _gated(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    gate, values = node.src
    of_gate = times_slope(_ACTIVATIONS[node.op], ops.mul(g, values), gate)
    return of_gate, raw_tensor(F32, g.ne, node.op, (gate, g))


def _swiglu_oai(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    gate, values = map(as_f32, node.src)
    alpha, limit = node.params
    x = ops.clamp(gate, -math.inf, limit)
    y = ops.clamp(values, -limit, limit)
    steep = ops.scale(x, alpha)
    of_x = times_slope("silu", g * (y + 1.0), steep)  # x * sigmoid(alpha * x) is silu(alpha * x) / alpha
    of_y = g * x * ops.sigmoid(steep)
    return times_slope("clamp", of_x, gate, -math.inf, limit), times_slope("clamp", of_y, values, -limit, limit)


_WITH_SLOPES = ("abs", "clamp", "elu", "hardsigmoid", "hardswish", "leaky_relu", "sigmoid", "softplus", "tanh", *GATED)

RULES = {
    "add": lambda node, g: (g, summed_to(g, node.src[1].ne)),
    "sub": lambda node, g: (g, ops.neg(summed_to(g, node.src[1].ne))),
    "mul": _mul,
    "div": _div,
    "add_id": _add_id,
    "weigh": lambda node, g: (weigh(g, node.src[1]), summed_to(ops.mul(g, node.src[0]), node.src[1].ne)),
    "scale": lambda node, g: (ops.scale(g, node.params[0]),),
    "neg": lambda node, g: (ops.neg(g),),
    "sqr": lambda node, g: (g * node.src[0] * 2.0,),
    "sqrt": lambda node, g: (g * 0.5 / result_in_f32(node),),
    "exp": lambda node, g: (g * result_in_f32(node),),
    "log": lambda node, g: (g / node.src[0],),
    "sin": lambda node, g: (g * ops.cos(as_f32(node.src[0])),),
    "cos": lambda node, g: (-g * ops.sin(as_f32(node.src[0])),),
    **dict.fromkeys(_WITH_SLOPES, _by_slope),
    **dict.fromkeys(_ACTIVATIONS, _gated),
    "swiglu_oai": _swiglu_oai,
}

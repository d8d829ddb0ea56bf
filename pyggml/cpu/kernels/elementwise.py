"""Ops that treat each element alone. An op is a formula over vectors; the loop around it exists once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from pyggml.cpu import simd
from pyggml.cpu.arguments import Written, arguments, at, at_repeating, row_of, share, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense, repeated
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.slopes import BACK_FORMULAS
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, f32, fma, inline, maximum, minimum, peek, select, sigmoid
from pyggml.cpu.simd.floats import polynomial
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


def silu(x: Vec) -> Vec:
    return x / (1.0 + simd.exp(-x))


def gelu(x: Vec) -> Vec:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (1.0 + simd.exp(x * fma(x * x, 0.044715 * slope, slope)))


def elu(x: Vec) -> Vec:
    """`exp(x) - 1` would lose its digits near zero; it is also `2t / (1 - t)`, for t = `tanh(x / 2)`."""
    t = simd.tanh(x * 0.5)
    return select(x > 0.0, x, (t + t) / (1.0 - t))


def softplus(x: Vec) -> Vec:
    """`log(1 + t)`, for t = `exp(-|x|)`, is `2 * atanh(t / (2 + t))`, whose series is short."""
    t = simd.exp(-abs(x))
    s = t / (2.0 + t)
    return fma(s, polynomial(s * s, *(2 / power for power in range(15, 0, -2))), maximum(x, 0.0))


def swiglu_oai(x: Vec, y: Vec, alpha: Vec, limit: Vec) -> Vec:
    x = minimum(x, limit)
    return x * sigmoid(x * alpha) * (minimum(maximum(y, -limit), limit) + 1.0)


# Each takes its operands, and then the node's parameters.
FORMULAS: dict[str, Callable[..., Vec]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "weigh": lambda x, weight: select(weight.equals(0.0), 0.0, x * weight),
    "div": lambda x, y: x / y,
    "pow": simd.power,
    "is_zero": lambda x: select(x.equals(0.0), 1.0, 0.0),
    "scale": lambda x, factor, bias: x * factor + bias,
    "clamp": lambda x, low, high: maximum(minimum(x, high), low),
    "neg": lambda x: -x,
    "abs": abs,
    "sqr": lambda x: x * x,
    "sqrt": simd.sqrt,
    "exp": simd.exp,
    "log": simd.log,
    "sin": simd.sin,
    "cos": simd.cos,
    "tanh": simd.tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "relu": lambda x: maximum(x, 0.0),
    "leaky_relu": lambda x, slope: select(x > 0.0, x, x * slope),
    "elu": elu,
    "hardsigmoid": lambda x: minimum(maximum((x + 3.0) / 6.0, 0.0), 1.0),
    "hardswish": lambda x: x * FORMULAS["hardsigmoid"](x),
    "silu": silu,
    "gelu": gelu,
    "gelu_erf": lambda x: 0.5 * x * (1.0 + simd.erf(x * math.sqrt(0.5))),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "reglu": lambda x, y: FORMULAS["relu"](x) * y,
    "swiglu": lambda x, y: silu(x) * y,
    "geglu": lambda x, y: gelu(x) * y,
    "geglu_erf": lambda x, y: FORMULAS["gelu_erf"](x) * y,
    "geglu_quick": lambda x, y: FORMULAS["gelu_quick"](x) * y,
    "swiglu_oai": swiglu_oai,
    **BACK_FORMULAS,
}


class Elementwise(NamedTuple):
    a: Tensor
    b: Tensor  # repeats over the rows of `a`, and has their length or one value; `a` again for an op of one operand
    out: Written
    first: float = 0.0
    second: float = 0.0


@kernel
def elementwise(op: str, n_operands: int, n_parameters: int) -> Body:
    @inline
    def formula(x: Vec, y: Vec, first: Vec, second: Vec) -> Vec:
        return FORMULAS[op](*(x, y)[:n_operands], *(first, second)[:n_parameters])

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a, b, out, first, second = arguments(address, Elementwise)
        length = a.ne[0]
        position, last = share(length * a.ne[1] * a.ne[2] * a.ne[3], task, n_tasks, WIDTH)
        row = position // length
        start = position - row * length
        while position < last:
            end = min(length, start + last - position)
            i1, i2, i3 = row_of(a, row)
            xs = at(a, i1, i2, i3)
            ys = at_repeating(b, i1, i2, i3)
            results = at(out, i1, i2, i3)
            for i in range(start, end, WIDTH):
                y = filled(peek(ys, f32)) if b.ne[0] == 1 else read(F32, ys, i, end)
                result = formula(read(F32, xs, i, end), y, filled(first), filled(second))
                write(F32, results, i, result, end)
            position += end - start
            row += 1
            start = 0

    return run


def _lower(plan: Plan, node: Tensor) -> None:
    a = dense(plan, node.src[0])
    b = dense(plan, node.src[-1])
    if b.ne[0] not in (1, a.ne[0]):
        b = repeated(plan, b, (a.ne[0], *b.ne[1:]))
    code = elementwise(node.op, len(node.src), len(node.params))
    count = node.nelements
    plan.add_split(code, Elementwise(a, b, node, *node.params), -(-count // WIDTH), count * 0.25)


class AddId(NamedTuple):
    a: Tensor
    biases: Tensor
    ids: Tensor  # I64
    out: Written


@kernel
def add_id() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        a, biases, ids, out = arguments(address, AddId)
        first, last = share_rows(a, task, n_tasks)
        for row in range(first, last):
            i1, i2, _ = row_of(a, row)
            values = at(a, i1, i2)
            bias = at(biases, peek(at(ids) + 8 * row))
            length = a.ne[0]
            for i in range(0, length, WIDTH):
                write(F32, at(out, i1, i2), i, read(F32, values, i, length) + read(F32, bias, i, length), length)

    return run


def _add_id(plan: Plan, node: Tensor) -> None:
    a, biases, ids = node.src
    step = AddId(dense(plan, a), dense(plan, biases), checked_indices(plan, ids, biases.ne[1]), node)
    plan.add_split(add_id(), step, ids.nelements, node.nelements * 0.25)


OPS = {**dict.fromkeys(FORMULAS, _lower), "add_id": _add_id}

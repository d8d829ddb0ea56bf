"""A step of AdamW, in place."""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import contiguous, converted, copy
from pyggml.cpu.kernels.values import WIDTH, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, f32, inline, peek, sqrt
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


class AdamW(NamedTuple):
    g: Tensor
    settings: Tensor  # [7]
    weights: Written
    means: Written  # of the gradient
    squares: Written  # the means of its square


@inline
def _stepped(settings: int, g: Vec, weights: Vec, means: Vec, squares: Vec) -> tuple[Vec, Vec, Vec]:
    rate, beta1, beta2, eps, decay, unbias_means, unbias_squares = (peek(settings + 4 * i, f32) for i in range(7))
    means = means * beta1 + g * (1.0 - beta1)
    squares = squares * beta2 + g * g * (1.0 - beta2)
    change = rate * (means * unbias_means) / (sqrt(squares * unbias_squares) + eps)
    return weights * (1.0 - rate * decay) - change, means, squares


@kernel
def adamw() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        g, settings, weights, means, squares = arguments(address, AdamW)
        length = g.ne[0]
        first, last = share_rows(g, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(g, row)
            row_of_weights = at(weights, i1, i2, i3)
            row_of_means = at(means, i1, i2, i3)
            row_of_squares = at(squares, i1, i2, i3)
            for i in range(0, length, WIDTH):
                weight, mean, square = _stepped(
                    at(settings),
                    read(F32, at(g, i1, i2, i3), i, length),
                    read(F32, row_of_weights, i, length),
                    read(F32, row_of_means, i, length),
                    read(F32, row_of_squares, i, length),
                )
                write(F32, row_of_weights, i, weight, length)
                write(F32, row_of_means, i, mean, length)
                write(F32, row_of_squares, i, square, length)

    return run


def _opt_step_adamw(plan: Plan, node: Tensor) -> None:
    weights, g, means, squares, settings = node.src
    written = (weights, means, squares)
    regions = set(map(plan.region, written))

    def unchanging(operand: Tensor) -> Tensor:
        return converted(plan, operand, F32) if plan.region(operand) in regions else contiguous(plan, operand)

    in_rows = [tensor if tensor.nb[0] == F32.type_size else converted(plan, tensor, F32) for tensor in written]
    step = AdamW(unchanging(g), unchanging(settings), *in_rows)
    plan.add_split(adamw(), step, node.nelements // node.ne[0], node.nelements * 0.6)
    for stand_in, tensor in zip(in_rows, written, strict=True):
        if stand_in is not tensor:
            copy(plan, stand_in, tensor)


OPS = {"opt_step_adamw": _opt_step_adamw}

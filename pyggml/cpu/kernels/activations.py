"""Activations rounded to 8 bits, for a product with quantized weights.

A row is a run of groups as long as the weights' own. Each has its signed bytes, an f32 scale (one for 32 values), and
a term for the weights' zero or offset: the i32 `-zero * sum(bytes)`, or without a zero the f32 `scale * sum(bytes)`.
"""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.values import WIDTH, read
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import CACHE_LINE, Vec, f32, i8, i32, inline, largest, nearest, select, store, total
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32, I32, Type

TRAILER = 8  # the bytes of a group's scale and term


class Rounding(NamedTuple):
    x: Tensor
    out: Tensor  # a row for each of x's, counted through all its dimensions
    zero: int


@kernel
def round_activations(group_size: int) -> Body:
    @inline
    def store_groups(row: int, index: int, values: Vec, zero: int) -> None:
        size = largest(abs(values).view(i32)).view(f32)  # as integers NaN is the largest, so it reaches the result
        scale = size * (1 / 127)
        quants = nearest(values * select(size > 1e-30, 127.0 / size, 0.0))
        for n, group in enumerate(quants.split(group_size)):
            address, summed = row + (index // group_size + n) * (group_size + TRAILER), total(group)
            store(address, group.to(i8))
            store(address + group_size, scale)
            store(address + group_size + 4, select(zero > 0, (summed * -zero).to(i32), (scale * summed).view(i32)))

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, out, zero = arguments(address, Rounding)
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(x, row)
            for i in range(0, x.ne[0], WIDTH):
                store_groups(at(out, row), i, read(F32, at(x, i1, i2, i3), i), zero)

    return run


def _rounded(plan: Plan, x: Tensor, group_size: int, zero: int) -> Tensor:
    n_rows = x.ne[1] * x.ne[2] * x.ne[3]
    lines = -(-x.ne[0] // group_size * (group_size + TRAILER) // CACHE_LINE) | 1  # odd, to spread over the cache's sets
    out = raw_tensor(I32, (lines * CACHE_LINE // 4, n_rows, 1, 1), "activations")
    plan.add_split(round_activations(group_size), Rounding(dense(plan, x), out, zero), n_rows, x.nelements * 0.25)
    return out


def rounded(plan: Plan, x: Tensor, weights: Type) -> Tensor:
    """The rows of `x`, ready for weights of that type. Products that can share them do."""
    return plan.shared(_rounded, x, FORMATS[weights].group_size, FORMATS[weights].zero)

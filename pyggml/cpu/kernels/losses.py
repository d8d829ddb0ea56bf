"""The logarithm of a softmax, whole or at one target in each row, and the gradient of the latter.

Each reads a row from memory once. Its later passes find the row in a cache.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.rows import LOWEST
from pyggml.cpu.kernels.values import WIDTH, filled, inside, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import (
    Vec,
    clear_bytes,
    exp,
    f32,
    helper,
    inline,
    largest,
    log,
    maximum,
    peek,
    select,
    store,
    total,
)
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


@helper
def _peak(logits: int, length: int) -> Vec:
    peaks = filled(LOWEST)
    for i in range(0, length, WIDTH):
        peaks = maximum(peaks, select(inside(i, length), read(F32, logits, i, length), LOWEST))
    return largest(peaks)  # type: ignore[no-any-return]


@inline
def _weights(logits: int, index: int, length: int, peak: Vec) -> Vec:
    return select(inside(index, length), exp(read(F32, logits, index, length) - peak), 0.0)


@inline
def _log_of_total(sums: Vec) -> Vec:
    return log(total(sums))


class Losses(NamedTuple):
    logits: Tensor
    targets: Tensor  # I64 [n]; unused unless the kernel is `at_targets`
    out: Written


@kernel
def log_soft_max(at_targets: bool) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        logits, targets, out = arguments(address, Losses)
        length = logits.ne[0]
        first, last = share_rows(logits, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(logits, row)
            values = at(logits, i1, i2, i3)
            peak = _peak(values, length)
            sums = filled(0.0)
            for i in range(0, length, WIDTH):
                sums += _weights(values, i, length, peak)
            log_sum = _log_of_total(sums)  # kept apart from the peak, beside which it might be rounded away
            if at_targets:
                target = peek(at(targets) + 8 * row)
                store(at(out) + 4 * row, np.float32(peak - peek(values + 4 * target, f32) + log_sum))
            else:
                for i in range(0, length, WIDTH):
                    write(F32, at(out, i1, i2, i3), i, read(F32, values, i, length) - peak - log_sum, length)

    return run


class LossesBack(NamedTuple):
    logits: Tensor
    targets: Tensor  # I64 [n]
    g: Tensor  # [n]
    out: Written


@kernel
def token_losses_back() -> Body:
    """`(softmax - onehot) * g`."""

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        logits, targets, g, out = arguments(address, LossesBack)
        length = logits.ne[0]
        first, last = share_rows(logits, task, n_tasks)
        for row in range(first, last):
            results = at(out, row)
            gradient = peek(at(g) + 4 * row, f32)
            if gradient == 0:  # a token that does not count
                clear_bytes(results, 4 * length)
                continue
            peak = _peak(at(logits, row), length)
            sums = filled(0.0)
            for i in range(0, length, WIDTH):
                weights = _weights(at(logits, row), i, length, peak)
                write(F32, results, i, weights, length)
                sums += weights
            factor = gradient / total(sums)
            for i in range(0, length, WIDTH):
                write(F32, results, i, read(F32, results, i, length) * factor, length)
            at_target = results + 4 * peek(at(targets) + 8 * row)
            store(at_target, np.float32(peek(at_target, f32) - gradient))

    return run


def _add(plan: Plan, code: int, step: Losses | LossesBack) -> None:
    logits = step.logits
    n_rows = logits.ne[1] * logits.ne[2] * logits.ne[3]
    plan.add_split(code, step, n_rows, n_rows * 20 + logits.nelements * 0.5)


def _log_soft_max(plan: Plan, node: Tensor) -> None:
    logits = dense(plan, node.src[0])
    _add(plan, log_soft_max(False), Losses(logits, logits, node))


def _token_losses(plan: Plan, node: Tensor) -> None:
    logits, targets = node.src
    checked = checked_indices(plan, targets, logits.ne[0])
    _add(plan, log_soft_max(True), Losses(dense(plan, logits), checked, node))


def _token_losses_back(plan: Plan, node: Tensor) -> None:
    logits, targets, g = node.src
    checked = checked_indices(plan, targets, logits.ne[0])
    _add(plan, token_losses_back(), LossesBack(dense(plan, logits), checked, dense(plan, g), node))


OPS = {"log_soft_max": _log_soft_max, "token_losses": _token_losses, "token_losses_back": _token_losses_back}

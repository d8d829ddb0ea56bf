"""Ops that look at a whole row at once: norms, sums, softmax and the causal mask."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, at_repeating, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import alias, contiguous, dense, zeros
from pyggml.cpu.kernels.values import WIDTH, filled, inside, read, write
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import Vec, exp, f32, f64, fma, helper, inline, largest, maximum, peek, select, sqrt, store, total
from pyggml.graph.ops.attention import Scoring, alibi_slopes
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

# A running maximum starts here. From -inf, a row that is wholly masked would give inf - inf.
LOWEST = float(np.finfo(np.float32).min)


def _add(plan: Plan, code: int, fields: tuple[object, ...], x: Tensor, nanoseconds_each: float) -> None:
    n_rows = x.ne[1] * x.ne[2] * x.ne[3]
    plan.add_split(code, fields, n_rows, n_rows * (10 + x.ne[0] * nanoseconds_each))


@inline
def _add_exactly(sums: Vec, values: Vec) -> Vec:
    return sums + values.to(f64)


@inline
def _no_sums() -> Vec:
    return filled(0.0).to(f64)


@helper
def row_sum(row: int, length: int) -> float:
    """In f64, because a row may be a whole tensor."""
    sums = _no_sums()
    for i in range(0, length, WIDTH):
        sums = _add_exactly(sums, read(F32, row, i, length))
    return float(total(sums))


class Sum(NamedTuple):
    x: Tensor
    out: Written
    divisor: int


@kernel
def sum_rows() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, out, divisor = arguments(address, Sum)
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(x, row)
            store(at(out, i1, i2, i3), np.float32(row_sum(at(x, i1, i2, i3), x.ne[0]) / divisor))

    return run


def _sum(plan: Plan, node: Tensor) -> None:
    x = node.src[0]
    x = alias(contiguous(plan, x), (x.nelements, 1, 1, 1)) if node.op == "sum" else dense(plan, x)
    _add(plan, sum_rows(), Sum(x, node, x.ne[0] if node.op == "mean" else 1), x, 0.15)


class Mix(NamedTuple):
    x: Tensor
    shares: Tensor
    out: Written


@kernel
def mix_rows() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, shares, out = arguments(address, Mix)
        first, last = share_rows(out, task, n_tasks)
        for token in range(first, last):
            for i in range(0, x.ne[0], WIDTH):
                sums = filled(0.0)
                for row in range(x.ne[1]):
                    values = read(F32, at(x, row, token), i, x.ne[0])
                    sums = fma(values, peek(at(shares, token) + 4 * row, f32), sums)
                write(F32, at(out, token), i, sums, x.ne[0])

    return run


def _mix_rows(plan: Plan, node: Tensor) -> None:
    x, shares = (dense(plan, source) for source in node.src)
    _add(plan, mix_rows(), Mix(x, shares, node), node, 0.1 * x.ne[1])


class Norm(NamedTuple):
    x: Tensor
    weight: Tensor  # one row; unused unless the kernel is `weighted`
    out: Written
    eps: float


@kernel
def norm(op: str, weighted: bool) -> Body:
    centred = op == "norm"
    by_length = op == "l2_norm"

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, weight, out, eps = arguments(address, Norm)
        length = x.ne[0]
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(x, row)
            values = at(x, i1, i2, i3)
            results = at(out, i1, i2, i3)
            mean = row_sum(values, length) / length if centred else 0.0
            squares = filled(0.0)
            for i in range(0, length, WIDTH):
                deviation = read(F32, values, i, length)
                if centred:
                    deviation = select(inside(i, length), deviation - mean, 0.0)
                squares = fma(deviation, deviation, squares)
            size = maximum(sqrt(total(squares)), eps) if by_length else sqrt(total(squares) / length + eps)
            for i in range(0, length, WIDTH):
                result = (read(F32, values, i, length) - mean) * (1.0 / size)
                if weighted:
                    result *= read(F32, at(weight), i, length)
                write(F32, results, i, result, length)

    return run


def _norm(plan: Plan, node: Tensor) -> None:
    x = dense(plan, node.src[0])
    weight = dense(plan, node.src[-1])  # only a fused node has one
    _add(plan, norm(node.op, len(node.src) == 2), Norm(x, weight, node, *node.params), x, 0.2)


class NormBack(NamedTuple):
    g: Tensor
    x: Tensor
    out: Written
    eps: float


@kernel
def norm_back(op: str) -> Body:
    """What is left of the gradient without its part along the row, and for `norm` without its mean, over the size."""
    centred = op == "norm_back"
    by_length = op == "l2_norm_back"

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        g, x, out, eps = arguments(address, NormBack)
        length = x.ne[0]
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(x, row)
            values = at(x, i1, i2, i3)
            gradients = at(g, i1, i2, i3)
            mean = row_sum(values, length) / length if centred else 0.0
            mean_gradient = row_sum(gradients, length) / length if centred else 0.0
            squares = filled(0.0)
            products = filled(0.0)
            for i in range(0, length, WIDTH):
                deviation = read(F32, values, i, length)
                if centred:
                    deviation = select(inside(i, length), deviation - mean, 0.0)
                squares = fma(deviation, deviation, squares)
                products = fma(deviation, read(F32, gradients, i, length), products)
            if by_length:
                size = maximum(sqrt(total(squares)), eps)
                along = select(sqrt(total(squares)) < eps, 0.0, total(products) / size)  # eps is a constant divisor
            else:
                size = sqrt(total(squares) / length + eps)
                along = total(products) / size / length
            for i in range(0, length, WIDTH):
                normalized = (read(F32, values, i, length) - mean) * (1.0 / size)
                rest = read(F32, gradients, i, length) - mean_gradient - normalized * along
                write(F32, at(out, i1, i2, i3), i, rest * (1.0 / size), length)

    return run


def _norm_back(plan: Plan, node: Tensor) -> None:
    g, x = (dense(plan, source) for source in node.src)
    _add(plan, norm_back(node.op), NormBack(g, x, node, *node.params), x, 0.3)


class Bias(NamedTuple):
    """What is added to the scores, and what competes with them."""

    mask: Tensor  # [n_kv, n_tokens, ...], F16 or F32
    slopes: Tensor  # [n_head], by which the mask is multiplied
    sinks: Tensor  # [n_head]; -inf for none


def _slopes(plan: Plan, n_head: int, max_bias: float) -> Tensor:
    return table(alibi_slopes(n_head, max_bias))


def _no_sinks(plan: Plan, n_head: int) -> Tensor:
    return table(np.full(n_head, -np.inf, np.float32))


def bias_of(plan: Plan, scoring: Scoring, extras: tuple[Tensor, ...], n_kv: int, queries: Tensor) -> Bias:
    """From the sources that a softmax or flash attention node has after its operands."""
    _, n_tokens, n_head, _ = queries.ne
    mask = dense(plan, extras[0], extras[0].type) if scoring.masked else zeros((n_kv, n_tokens, 1, 1))
    n_masks = 1 if scoring.masked else 0
    sinks = dense(plan, extras[-1]) if len(extras) > n_masks else plan.shared(_no_sinks, n_head)
    return Bias(mask, plan.shared(_slopes, n_head, scoring.max_bias), sinks)


class SoftMax(NamedTuple):
    x: Tensor
    mask: Tensor
    slopes: Tensor
    sinks: Tensor
    out: Written
    scale: float


@kernel
def soft_max() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, mask, slopes, sinks, out, scale = arguments(address, SoftMax)
        length = x.ne[0]
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            token, head, batch = row_of(x, row)
            scores = at(x, token, head, batch)
            results = at(out, token, head, batch)
            biases = at_repeating(mask, token, head, batch)
            slope = peek(at(slopes) + 4 * head, f32)
            sink = peek(at(sinks) + 4 * head, f32)
            peaks = maximum(filled(LOWEST), sink)
            for i in range(0, length, WIDTH):
                biased = masked(read(F32, scores, i, length) * scale, read(F32, biases, i, length), slope)
                write(F32, results, i, biased, length)
                peaks = maximum(peaks, select(inside(i, length), biased, LOWEST))
            peak = largest(peaks)
            sums = filled(0.0)
            for i in range(0, length, WIDTH):
                weights = select(inside(i, length), exp(read(F32, results, i, length) - peak), 0.0)
                write(F32, results, i, weights, length)
                sums += weights
            factor = normalizer(total(sums), sink, peak)
            for i in range(0, length, WIDTH):
                write(F32, results, i, read(F32, results, i, length) * factor, length)

    return run


@inline
def masked(scores: Vec, biases: Vec, slope: Vec) -> Vec:
    """The scores plus the mask. Where that is -inf so is the result, even for a score of NaN or +inf."""
    return select(biases.equals(-math.inf), biases, fma(biases, slope, scores))


@inline
def normalizer(weights: Vec, sink: Vec, peak: Vec) -> Vec:
    """One over a sum of `exp(score - peak)`, with the sink's part added. Where nothing is visible it is 0."""
    whole = weights + exp(sink - peak)
    return select(whole.equals(0.0), 0.0, 1.0 / whole)


def _soft_max(plan: Plan, node: Tensor) -> None:
    x = dense(plan, node.src[0])
    scoring = Scoring(*node.params)
    mask, slopes, sinks = bias_of(plan, scoring, node.src[1:], x.ne[0], x)
    _add(plan, soft_max(), SoftMax(x, dense(plan, mask), slopes, sinks, node, scoring.scale), x, 0.4)


class Causal(NamedTuple):
    x: Tensor
    out: Written
    n_past: int


@kernel
def diag_mask_inf() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, out, n_past = arguments(address, Causal)
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(x, row)
            for i in range(0, x.ne[0], WIDTH):
                is_visible = inside(i, n_past + i1 + 1)
                kept = select(is_visible, read(F32, at(x, i1, i2, i3), i, x.ne[0]), -math.inf)
                write(F32, at(out, i1, i2, i3), i, kept, x.ne[0])

    return run


def _diag_mask_inf(plan: Plan, node: Tensor) -> None:
    _add(plan, diag_mask_inf(), Causal(dense(plan, node.src[0]), node, int(node.params[0])), node, 0.1)


OPS = {
    **dict.fromkeys(("sum", "sum_rows", "mean"), _sum),
    **dict.fromkeys(("norm", "rms_norm", "l2_norm"), _norm),
    **dict.fromkeys(("norm_back", "rms_norm_back", "l2_norm_back"), _norm_back),
    "mix_rows": _mix_rows,
    "soft_max": _soft_max,
    "diag_mask_inf": _diag_mask_inf,
}

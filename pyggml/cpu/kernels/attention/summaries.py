"""What the backward pass needs to know of each query's softmax as a whole: `[4, n_tokens, n_head, n_batches]`.

That is its peak score, one over its total of `exp(score - peak)`, the mean of its weights' gradients, and its part of
the gradient of its head's sink.
"""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, share_rows, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.values import WIDTH, filled, read
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, exp, f32, fma, inline, peek, select, store, total
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


class Summarize(NamedTuple):
    g: Tensor
    result: Tensor
    weights: Tensor  # as in `Attention`, of one part
    sinks: Tensor
    summaries: Written


@inline
def summary_at(summaries: Tensor, token: int, head: int, batch: int) -> tuple[Vec, Vec, Vec]:
    """The first three."""
    address = at(summaries, token, head, batch)
    return peek(address, f32), peek(address + 4, f32), peek(address + 8, f32)


@inline
def _store_summary(address: int, weights: int, mean: Vec, sink: Vec) -> None:
    peak = peek(weights, f32)
    whole = peek(weights + 4, f32)
    inverse = select(whole.equals(0.0), 0.0, 1.0 / whole)
    g_sink = -(exp(sink - peak) * inverse * mean)
    for i, value in enumerate((peak, inverse, mean, g_sink)):
        store(address + 4 * i, value)


@kernel
def summarize() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        g, result, weights, sinks, summaries = arguments(address, Summarize)
        dv, n_head, n_tokens, _ = g.ne
        first, last = share_rows(g, task, n_tasks)
        for row in range(first, last):
            head, token, batch = unravel(row, n_head, n_tokens)
            sums = filled(0.0)
            for i in range(0, dv, WIDTH):
                g_result = read(F32, at(g, head, token, batch), i, dv)
                sums = fma(g_result, read(F32, at(result, head, token, batch), i, dv), sums)
            own_weights = at(weights, head, batch * n_tokens + token)
            sink = peek(at(sinks) + 4 * head, f32)
            _store_summary(at(summaries, token, head, batch), own_weights, total(sums), sink)

    return run


def add_step(plan: Plan, step: Summarize) -> None:
    n_rows = step.summaries.nelements // 4
    plan.add_split(summarize(), step, n_rows, 0.2 * step.g.nelements + 10 * n_rows)

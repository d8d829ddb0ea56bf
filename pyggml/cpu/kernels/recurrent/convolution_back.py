"""The gradients of `causal_conv`. Each `WIDTH` channels are a head, with one strip."""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, at
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.recurrent.backward import (
    Places,
    Strip,
    add_backward_step,
    backward_body,
    row_at,
)
from pyggml.cpu.kernels.recurrent.slots import PIECE, fetch_piece
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, fma, helper, inline, store
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

AHEAD = 8  # tokens by which rows are prefetched


class ConvolutionBack(NamedTuple):
    x: Tensor
    taps: Tensor  # [channels, n_taps]
    g_x: Written
    g_taps: Written  # likewise
    g_before: Written
    g_out: Tensor
    g_after: Tensor
    reads: Tensor
    writes: Tensor
    n_heads: int
    n_strips: int


@inline
def _strip_of(a: ConvolutionBack, head: int, index: int) -> Strip:
    channels = a.x.ne[0]
    column = head * PIECE
    return Strip(head, column, channels - head * WIDTH, a.taps.ne[1] - 1, column, 4 * channels)


@inline
def _channels(s: Strip, x: Tensor, row: int) -> Vec:
    return read(F32, at(x, row) + s.column, 0, s.n_columns)


@helper
def _advance(a: ConvolutionBack, s: Strip, token: int, p: Places) -> None:
    fetch_piece(at(a.x, token + AHEAD) + s.column)
    for age in range(1, s.n_rows):
        store(p.after + (age - 1) * PIECE, row_at(p.before, age))
    store(p.after + max(s.n_rows - 1, 0) * PIECE, _channels(s, a.x, token))


@helper
def _retreat(a: ConvolutionBack, s: Strip, token: int, p: Places) -> None:
    fetch_piece(at(a.g_out, token - AHEAD) + s.column)
    fetch_piece(at(a.g_x, token - AHEAD) + s.column)
    fetch_piece(at(a.x, token - 3 * AHEAD) + s.column)
    g_out = _channels(s, a.g_out, token)
    kept = filled(0.0)  # the gradient that an input has from later tokens, which never see the oldest
    for tap in range(s.n_rows + 1):
        g_input = fma(g_out, _channels(s, a.taps, tap), kept)
        if tap < s.n_rows:
            inputs = row_at(p.before, tap)
            kept = row_at(p.adjoint, tap)
            store(p.adjoint + tap * PIECE, g_input)
        else:
            inputs = _channels(s, a.x, token)
            write(F32, at(a.g_x, token) + s.column, 0, g_input, s.n_columns)
        write(F32, at(a.g_taps, tap) + s.column, 0, fma(g_out, inputs, _channels(s, a.g_taps, tap)), s.n_columns)


@kernel
def causal_conv_back() -> Body:
    return backward_body(ConvolutionBack, _strip_of, _advance, _retreat)


def add_step(plan: Plan, x: Tensor, taps: Tensor, *others: Tensor) -> None:
    n_heads = -(-x.ne[0] // WIDTH)
    step = ConvolutionBack._make([dense(plan, x), dense(plan, taps.transpose()), *others, n_heads, 1])
    add_backward_step(plan, causal_conv_back(), step, taps.ne[0] - 1)

"""The gradients of `delta_rule`, whose step is

error = v - decay * (k @ before)
after = decay * before + outer(k, beta * error)
out = q @ after
"""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, at
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.recurrent.backward import (
    Places,
    Strip,
    add_backward_step,
    add_row_sums,
    add_to_number,
    backward_body,
    number_at,
    row_at,
    store_terms,
)
from pyggml.cpu.kernels.recurrent.slots import PIECE, fetch_piece
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import exp, fma, helper, inline, store, total
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


class DeltaBack(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    g_q: Written  # [d, n_v, n_tokens]: what each head of v adds to the gradient
    g_k: Written  # likewise
    g_v: Written
    g_g: Written
    g_beta: Written
    g_before: Written
    g_out: Tensor
    g_after: Tensor
    reads: Tensor
    writes: Tensor
    n_heads: int
    n_strips: int


@inline
def _strip_of(a: DeltaBack, head: int, index: int) -> Strip:
    d = a.k.ne[0]
    dv = a.v.ne[0]
    column = index * PIECE
    return Strip(head, column, dv - index * WIDTH, d, 4 * head * d * dv + column, 4 * dv)


@helper
def _advance(a: DeltaBack, s: Strip, token: int, p: Places) -> None:
    """It leaves the error in the extra row."""
    k_head = s.head % a.k.ne[1]
    k = at(a.k, k_head, token)
    fetch_piece(at(a.v, s.head, token + 2) + s.column)
    for i in range(0, s.n_rows, WIDTH):
        fetch_piece(at(a.k, k_head, token + 2) + 4 * i)
    decay = exp(number_at(at(a.g, token), s.head))

    recalled = filled(0.0)
    for i in range(s.n_rows):
        recalled = fma(row_at(p.before, i), number_at(k, i), recalled)
    error = read(F32, at(a.v, s.head, token) + s.column, 0, s.n_columns) - recalled * decay
    change = error * number_at(at(a.beta, token), s.head)
    for i in range(s.n_rows):
        store(p.after + i * PIECE, fma(row_at(p.before, i), decay, change * number_at(k, i)))
    store(p.after + s.n_rows * PIECE, error)


@helper
def _retreat(a: DeltaBack, s: Strip, token: int, p: Places) -> None:
    k_head = s.head % a.k.ne[1]
    q = at(a.q, k_head, token)
    k = at(a.k, k_head, token)
    fetch_piece(at(a.g_out, s.head, token - 2) + s.column)
    fetch_piece(at(a.g_v, s.head, token - 2) + s.column)
    for i in range(0, s.n_rows, WIDTH):
        fetch_piece(at(a.q, k_head, token - 2) + 4 * i)
        fetch_piece(at(a.g_q, s.head, token - 2) + 4 * i)
        fetch_piece(at(a.g_k, s.head, token - 2) + 4 * i)
    decay = exp(number_at(at(a.g, token), s.head))
    beta = number_at(at(a.beta, token), s.head)
    error = row_at(p.after, s.n_rows)
    g_out = read(F32, at(a.g_out, s.head, token) + s.column, 0, s.n_columns)

    g_change = filled(0.0)
    for i in range(s.n_rows):
        g_state = fma(g_out, number_at(q, i), row_at(p.adjoint, i))
        store(p.adjoint + i * PIECE, g_state)
        g_change = fma(g_state, number_at(k, i), g_change)
        store_terms(p.spare, i, row_at(p.after, i) * g_out)
    add_row_sums(at(a.g_q, s.head, token), p.spare, s.n_rows)
    add_to_number(at(a.g_beta, token), s.head, total(g_change * error))
    g_error = g_change * beta
    write(F32, at(a.g_v, s.head, token) + s.column, 0, g_error, s.n_columns)

    change = error * beta
    g_recalled = g_error * -decay
    g_g = filled(0.0)
    for i in range(s.n_rows):
        before = row_at(p.before, i)
        g_state = row_at(p.adjoint, i)
        store_terms(p.spare, i, fma(g_state, change, before * g_recalled))
        g_before = fma(g_state, decay, g_recalled * number_at(k, i))
        store(p.adjoint + i * PIECE, g_before)
        g_g = fma(g_before, before, g_g)
    add_row_sums(at(a.g_k, s.head, token), p.spare, s.n_rows)
    add_to_number(at(a.g_g, token), s.head, total(g_g))


@kernel
def delta_rule_back() -> Body:
    return backward_body(DeltaBack, _strip_of, _advance, _retreat)


def add_step(plan: Plan, *tensors: Tensor) -> None:
    operands = [dense(plan, operand) for operand in tensors[:5]]
    dv, n_v, _, _ = operands[2].ne
    step = DeltaBack._make([*operands, *tensors[5:], n_v, -(-dv // WIDTH)])
    add_backward_step(plan, delta_rule_back(), step, step.k.ne[0])

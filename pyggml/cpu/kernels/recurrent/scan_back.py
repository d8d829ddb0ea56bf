"""The gradients of `selective_scan`, whose step is

after = exp(dt * A) * before + outer(B, dt * x)
out = C @ after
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
    room_for,
    row_at,
    row_sums,
    store_terms,
)
from pyggml.cpu.kernels.recurrent.slots import PIECE, fetch_piece
from pyggml.cpu.kernels.values import WIDTH, filled, inside, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, exp, fma, helper, inline, select, store, total
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


class ScanBack(NamedTuple):
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    g_x: Written
    g_dt: Written
    g_A: Written
    g_B: Written  # [d, n_head, n_tokens]: what each head adds to the gradient, with the groups taking turns
    g_C: Written  # likewise
    g_before: Written
    g_out: Tensor
    g_after: Tensor
    reads: Tensor
    writes: Tensor
    n_heads: int
    n_strips: int


@inline
def _strip_of(a: ScanBack, head: int, index: int) -> Strip:
    d = a.B.ne[0]
    dx = a.x.ne[0]
    column = index * PIECE
    return Strip(head, column, dx - index * WIDTH, d, 4 * head * d * dx + column, 4 * dx)


@inline
def _group_and_turn(a: ScanBack, head: int) -> tuple[int, int]:
    """A head's row of B and C, and of their gradients."""
    n_groups = a.B.ne[1]
    group_size = a.x.ne[1] // n_groups
    group = head // group_size
    return group, head % group_size * n_groups + group


@helper
def _store_decays(A: Tensor, head: int, time_step: Vec, decays: int) -> None:
    for i in range(0, A.ne[0], WIDTH):
        write(F32, decays, i, exp(read(F32, at(A, head), i, A.ne[0]) * time_step))


@kernel
def selective_scan_back(has_one_decay: bool) -> Body:
    """With `has_one_decay`, all of a head's rows decay alike."""

    @helper
    def advance(a: ScanBack, s: Strip, token: int, p: Places) -> None:
        group, _ = _group_and_turn(a, s.head)
        b = at(a.B, group, token)
        fetch_piece(at(a.x, s.head, token + 2) + s.column)
        for i in range(0, s.n_rows, WIDTH):
            fetch_piece(at(a.B, group, token + 2) + 4 * i)
        time_step = number_at(at(a.dt, token), s.head)
        _store_decays(a.A, s.head, time_step, p.spare)
        change = read(F32, at(a.x, s.head, token) + s.column, 0, s.n_columns) * time_step
        for i in range(s.n_rows):
            decay = number_at(p.spare, 0 if has_one_decay else i)
            store(p.after + i * PIECE, fma(row_at(p.before, i), decay, change * number_at(b, i)))

    @helper
    def retreat(a: ScanBack, s: Strip, token: int, p: Places) -> None:
        group, turn = _group_and_turn(a, s.head)
        b = at(a.B, group, token)
        c = at(a.C, group, token)
        fetch_piece(at(a.g_out, s.head, token - 2) + s.column)
        fetch_piece(at(a.g_x, s.head, token - 2) + s.column)
        for i in range(0, s.n_rows, WIDTH):
            fetch_piece(at(a.C, group, token - 2) + 4 * i)
            fetch_piece(at(a.g_B, turn, token - 2) + 4 * i)
            fetch_piece(at(a.g_C, turn, token - 2) + 4 * i)
        b_terms = p.spare + room_for(s.n_rows)
        c_terms = b_terms + room_for(s.n_rows)
        exponent_terms = c_terms + room_for(s.n_rows)
        time_step = number_at(at(a.dt, token), s.head)
        _store_decays(a.A, s.head, time_step, p.spare)
        x = read(F32, at(a.x, s.head, token) + s.column, 0, s.n_columns)
        g_out = read(F32, at(a.g_out, s.head, token) + s.column, 0, s.n_columns)

        change = x * time_step
        g_change = filled(0.0)
        g_exponent = filled(0.0)  # of `dt * A`, if there is only one
        for i in range(s.n_rows):
            g_state = fma(g_out, number_at(c, i), row_at(p.adjoint, i))
            g_change = fma(g_state, number_at(b, i), g_change)
            store_terms(b_terms, i, g_state * change)
            store_terms(c_terms, i, row_at(p.after, i) * g_out)
            g_before = g_state * number_at(p.spare, 0 if has_one_decay else i)
            store(p.adjoint + i * PIECE, g_before)
            if has_one_decay:
                g_exponent = fma(g_before, row_at(p.before, i), g_exponent)
            else:
                store_terms(exponent_terms, i, g_before * row_at(p.before, i))
        add_row_sums(at(a.g_B, turn, token), b_terms, s.n_rows)
        add_row_sums(at(a.g_C, turn, token), c_terms, s.n_rows)
        write(F32, at(a.g_x, s.head, token) + s.column, 0, g_change * time_step, s.n_columns)

        rates = at(a.A, s.head)
        g_rates = at(a.g_A, s.head)
        g_time_step = g_change * x
        if has_one_decay:
            g_time_step = fma(g_exponent, number_at(rates, 0), g_time_step)
            add_to_number(g_rates, 0, total(g_exponent) * time_step)
        else:
            for i in range(0, s.n_rows, WIDTH):
                g_exponents = select(inside(i, s.n_rows), row_sums(exponent_terms, i), 0.0)
                g_time_step = fma(g_exponents, read(F32, rates, i, s.n_rows), g_time_step)
                write(F32, g_rates, i, fma(g_exponents, time_step, read(F32, g_rates, i, s.n_rows)), s.n_rows)
        add_to_number(at(a.g_dt, token), s.head, total(g_time_step))

    return backward_body(ScanBack, _strip_of, advance, retreat)


def add_step(plan: Plan, *tensors: Tensor) -> None:
    operands = [dense(plan, operand) for operand in tensors[:5]]
    dx, n_head, _, _ = operands[0].ne
    step = ScanBack._make([*operands, *tensors[5:], n_head, -(-dx // WIDTH)])
    add_backward_step(plan, selective_scan_back(step.A.ne[0] == 1), step, step.B.ne[0])

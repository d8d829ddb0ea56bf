"""`delta_rule`. A strip is `WIDTH` of a head's values, in a row for each element of a key."""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, share
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.recurrent.slots import ONE_ROW, PIECE, ROWS, fetch_piece, slot_of
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, clear_bytes, exp, f32, fma, inline, peek, prefetch, store
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

Sums = tuple[Vec, Vec]
Vectors = tuple[int, int, int]  # the addresses of a token's k and q, and of the next token's k


class Delta(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    out: Written
    states: Written
    reads: Tensor  # I64
    writes: Tensor


@inline
def updated(
    sums: Sums, rows: tuple[int, ...], first: int, strip: int, decay: Vec, change: Vec, vectors: Vectors
) -> Sums:
    """Takes some rows of the strip past a token, and adds their part of `q @ S` and of the next token's `k @ S`."""
    result, recalled = sums
    for n in range(len(rows)):
        key, query, next_key = (peek(vector + 4 * (first + n), f32) for vector in vectors)
        state = fma(read(F32, strip + (first + n) * PIECE, 0), decay, change * key)
        store(strip + (first + n) * PIECE, state)
        result = fma(state, query, result)
        recalled = fma(state, next_key, recalled)
    return result, recalled


@kernel
def delta_rule() -> Body:
    def run(address: int, task: int, n_tasks: int, strip: int) -> None:
        q, k, v, g, beta, out, states, reads, writes = arguments(address, Delta)
        d = k.ne[0]
        n_tokens = v.ne[2]
        n_strips = (v.ne[0] + WIDTH - 1) // WIDTH
        row = 4 * v.ne[0]
        first, last = share(n_strips * v.ne[1], task, n_tasks)
        for index in range(first, last):
            head = index // n_strips
            column = index % n_strips * PIECE
            k_head = head % k.ne[1]
            count = v.ne[0] - column // 4
            place = head * d * row + column
            # Memory is quickest in order, so each of a head's strips fetches a run of the next head, if there is one.
            ahead = min(head + 1, v.ne[1] - 1) * d * row + column * d
            recalled = filled(0.0)  # k @ S
            if slot_of(reads, 0) == NO_SLOT:
                clear_bytes(strip, d * PIECE)
            for token in range(n_tokens):
                vectors = at(k, k_head, token), at(q, k_head, token), at(k, k_head, min(token + 1, n_tokens - 1))
                if slot_of(reads, token) != NO_SLOT:
                    slot = at(states, slot_of(reads, token))
                    recalled = filled(0.0)
                    for i in range(d):
                        fetch_piece(slot + ahead + i * PIECE)
                        state = read(F32, slot + place + i * row, 0, count)
                        store(strip + i * PIECE, state)
                        recalled = fma(state, peek(vectors[0] + 4 * i, f32), recalled)

                decay = exp(peek(at(g, token) + 4 * head, f32))
                values = read(F32, at(v, head, token) + column, 0, count)
                change = (values - recalled * decay) * peek(at(beta, token) + 4 * head, f32)
                fetch_piece(at(v, head, token + 2) + column)
                fetch_piece(at(out, head, token + 2) + column)
                sums = filled(0.0), filled(0.0)
                for i in range(0, d - len(ROWS) + 1, len(ROWS)):
                    prefetch(at(k, k_head, token + 2) + 4 * i)
                    prefetch(at(q, k_head, token + 1) + 4 * i)
                    sums = updated(sums, ROWS, i, strip, decay, change, vectors)
                for i in range(d - d % len(ROWS), d):
                    sums = updated(sums, ONE_ROW, i, strip, decay, change, vectors)
                result, recalled = sums
                write(F32, at(out, head, token) + column, 0, result, count)

                if slot_of(writes, token) != NO_SLOT:
                    slot = at(states, slot_of(writes, token))
                    for i in range(d):
                        fetch_piece(slot + ahead + i * PIECE)
                        write(F32, slot + place + i * row, 0, read(F32, strip + i * PIECE, 0), count)

    return run


def add_step(plan: Plan, *tensors: Tensor) -> None:
    step = Delta._make([*(dense(plan, operand) for operand in tensors[:5]), *tensors[5:]])
    d = step.k.ne[0]
    dv, n_v, n_tokens, _ = step.v.ne
    nanoseconds = d * dv * n_v * (0.5 + 0.06 * n_tokens)
    plan.add_split(delta_rule(), step, n_v * -(-dv // WIDTH), nanoseconds, scratch=PIECE * d)

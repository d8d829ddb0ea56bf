"""`selective_scan`. A strip is `WIDTH` of a head's values, in a row for each element of B and C."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, share
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.recurrent.slots import ONE_ROW, PIECE, ROWS, fetch_piece, slot_of
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import CACHE_LINE, Vec, clear_bytes, exp, f32, fma, inline, peek, prefetch, store
from pyggml.cpu.simd.uncached import store_past_caches
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

Sums = tuple[Vec, Vec]  # of the even rows and of the odd ones, so that neither waits for the other
Place = tuple[int, int]  # of a strip, in a slot or in the task's scratch: its address, and the bytes from row to row
Token = tuple[Vec, int, int, int, int]  # dt * x, how many lanes it has, and the addresses of B, C and the decays


class Scan(NamedTuple):
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    out: Written
    states: Written
    reads: Tensor  # I64
    writes: Tensor


@inline
def fetch_rows(address: int) -> None:
    for n in ROWS:
        fetch_piece(address + n * PIECE)


@kernel
def selective_scan(has_one_decay: bool, is_whole: bool) -> Body:
    """With `has_one_decay`, all of a head's rows decay alike. With `is_whole`, `WIDTH` divides a head's values."""

    def updater(put: Callable[[int, Vec, int | None], None]) -> Callable[..., Sums]:
        @inline
        def updated(sums: Sums, rows: tuple[int, ...], first: int, old: Place, new: Place, token: Token) -> Sums:
            """Takes some rows of the strip past a token, and adds their part of `C @ S`."""
            change, count, b, c, decays = token
            end = None if is_whole else count
            decay = peek(decays, f32)
            source = old[0] + first * old[1]
            destination = new[0] + first * new[1]
            for n in range(len(rows)):
                offset = 4 * (first + n)
                if not has_one_decay:
                    decay = peek(decays + offset, f32)
                state = fma(read(F32, source, 0, end), decay, change * peek(b + offset, f32))
                put(destination, state, end)
                sums = sums[1], fma(state, peek(c + offset, f32), sums[0])
                source += old[1]
                destination += new[1]
            return sums

        return updated

    updated = updater(store)
    updated_past_caches = updater(lambda address, values, _: store_past_caches(address, values))

    def run(address: int, task: int, n_tasks: int, strip: int) -> None:
        x, dt, A, B, C, out, states, reads, writes = arguments(address, Scan)
        d = B.ne[0]
        n_head = x.ne[1]
        n_strips = (x.ne[0] + WIDTH - 1) // WIDTH
        row = 4 * x.ne[0]
        decays = strip + d * PIECE
        first, last = share(n_strips * n_head, task, n_tasks)
        for index in range(first, last):
            head = index // n_strips
            column = index % n_strips * PIECE
            group = head // (n_head // B.ne[1])
            count = x.ne[0] - column // 4
            place = head * d * row + column
            # Memory is quickest in order, so each of a head's strips fetches a run of the next head, if there is one.
            ahead = min(head + 1, n_head - 1) * d * row + column * d
            old = strip, PIECE
            if slot_of(reads, 0) == NO_SLOT:
                clear_bytes(strip, d * PIECE)
            for token in range(x.ne[2]):
                source = slot_of(reads, token)
                destination = slot_of(writes, token)
                if source != NO_SLOT:
                    old = at(states, source) + place, row
                new = strip, PIECE
                if destination != NO_SLOT:
                    new = at(states, destination) + place, row
                # A sequence's last state is next read a whole step later, when the weights have swept the caches.
                is_last = token + 1 == x.ne[2] or slot_of(reads, token + 1) != NO_SLOT
                leaves_caches = is_whole and is_last and destination != NO_SLOT and new[0] % CACHE_LINE == 0

                time_step = peek(at(dt, token) + 4 * head, f32)
                for i in range(0, A.ne[0], WIDTH):
                    write(F32, decays, i, exp(read(F32, at(A, head), i, A.ne[0]) * time_step))
                change = read(F32, at(x, head, token) + column, 0, count) * time_step
                fetch_piece(at(x, head, token + 2) + column)
                fetch_piece(at(out, head, token + 2) + column)

                operands = change, count, at(B, group, token), at(C, group, token), decays
                sums = filled(0.0), filled(0.0)
                for i in range(0, d - len(ROWS) + 1, len(ROWS)):
                    prefetch(at(B, group, token + 2) + 4 * i)
                    prefetch(at(C, group, token + 2) + 4 * i)
                    if source != NO_SLOT:
                        fetch_rows(at(states, source) + ahead + i * PIECE)
                    if leaves_caches:
                        sums = updated_past_caches(sums, ROWS, i, old, new, operands)
                    else:
                        sums = updated(sums, ROWS, i, old, new, operands)
                for i in range(d - d % len(ROWS), d):
                    sums = updated(sums, ONE_ROW, i, old, new, operands)
                write(F32, at(out, head, token) + column, 0, sums[0] + sums[1], count)
                old = new

    return run


def add_step(plan: Plan, *tensors: Tensor) -> None:
    step = Scan._make([*(dense(plan, operand) for operand in tensors[:5]), *tensors[5:]])
    d = step.B.ne[0]
    dx, n_head, n_tokens, _ = step.x.ne
    code = selective_scan(step.A.ne[0] == 1, dx % WIDTH == 0)
    nanoseconds = d * dx * n_head * (0.3 + 0.04 * n_tokens)
    scratch = PIECE * d + 4 * d + PIECE  # the strip, and its decays in whole vectors
    plan.add_split(code, step, n_head * -(-dx // WIDTH), nanoseconds, scratch=scratch)

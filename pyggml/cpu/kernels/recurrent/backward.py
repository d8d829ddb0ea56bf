"""What the recurrent ops' backward kernels share: the walk through the tokens, from the last to the first.

A token's gradients need the states before and after it. So a strip of the state first goes forward through all the
tokens, and is kept at a checkpoint before each segment of them. Then, from the last segment to the first, its states
are computed again. No step is ever undone by dividing, so a decay may be 0.

The `adjoint` is the gradient of the strip. It moves to a slot's gradient at a read, and from it at a write.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from pyggml.cpu.arguments import arguments, at, share
from pyggml.cpu.kernel_cache import Body
from pyggml.cpu.kernels.recurrent.slots import PIECE, slot_of
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import (
    LANES,
    Vec,
    clear_bytes,
    copy_bytes,
    f32,
    fold,
    helper,
    inline,
    join,
    load,
    peek,
    store,
    totals,
)
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32

SEGMENT = 16  # tokens, at most; a token that reads a slot also starts one
N_SPARE = 4  # an op has room for so many strips of its own
TERMS = 4 * LANES  # the bytes that `store_terms` writes


class Strip(NamedTuple):
    """`WIDTH` columns of a head's state. In the scratch it has one more row, in which an op may leave a note."""

    head: int
    column: int  # in bytes
    n_columns: int  # from here to the end of a row
    n_rows: int
    place: int  # in a slot, in bytes
    stride: int  # there, from row to row


class Places(NamedTuple):
    """The addresses that an op needs for one token."""

    before: int
    after: int
    adjoint: int
    spare: int


@inline
def row_at(strip: int, row: int) -> Vec:
    return read(F32, strip + row * PIECE, 0)


@inline
def number_at(address: int, index: int) -> Any:
    return peek(address + 4 * index, f32)


@inline
def add_to_number(address: int, index: int, value: Vec) -> None:
    store(address + 4 * index, number_at(address, index) + value)


@inline
def store_terms(terms: int, row: int, values: Vec) -> None:
    """Keeps a row's values for `row_sums`, which adds up many rows far more cheaply than each alone."""
    store(terms + row * TERMS, fold(values, Vec.__add__, LANES))


@inline
def row_sums(terms: int, first: int) -> Vec:
    """The sums of `WIDTH` rows from the first on. Those of rows that were never stored are arbitrary."""
    rows = [load(terms + (first + row) * TERMS, f32, LANES) for row in range(WIDTH)]
    return join([totals(rows[start : start + LANES]) for start in range(0, WIDTH, LANES)])


@helper
def add_row_sums(to: int, terms: int, n_rows: int) -> None:
    for i in range(0, n_rows, WIDTH):
        write(F32, to, i, read(F32, to, i, n_rows) + row_sums(terms, i), n_rows)


@inline
def room_for(n_rows: int) -> int:
    """The bytes of a strip in the scratch. They also hold its terms, in whole vectors."""
    return (n_rows + WIDTH) * PIECE


@helper
def _load(s: Strip, to: int, slot: int) -> None:
    for i in range(s.n_rows):
        store(to + i * PIECE, read(F32, slot + s.place + i * s.stride, 0, s.n_columns))


@helper
def _save(s: Strip, slot: int, source: int) -> None:
    for i in range(s.n_rows):
        write(F32, slot + s.place + i * s.stride, 0, row_at(source, i), s.n_columns)


@helper
def _move_from_slot(s: Strip, adjoint: int, slot: int) -> None:
    for i in range(s.n_rows):
        row = slot + s.place + i * s.stride
        store(adjoint + i * PIECE, row_at(adjoint, i) + read(F32, row, 0, s.n_columns))
        write(F32, row, 0, filled(0.0), s.n_columns)


@helper
def _move_to_slot(s: Strip, slot: int, adjoint: int) -> None:
    for i in range(s.n_rows):
        row = slot + s.place + i * s.stride
        write(F32, row, 0, row_at(adjoint, i) + read(F32, row, 0, s.n_columns), s.n_columns)
    clear_bytes(adjoint, s.n_rows * PIECE)


@helper
def _starts_segment(reads: Tensor, token: int) -> bool:
    return token % SEGMENT == 0 or slot_of(reads, token) != NO_SLOT


def backward_body(
    declaration: type[Any], strip_of: Callable[..., Strip], advance: Callable[..., None], retreat: Callable[..., None]
) -> Body:
    """The kernel for an op whose arguments have these fields, among others.

    `g_after` and `g_before` are the gradients of the states after and before the op; at first, the latter holds the
    states. `reads` and `writes` are I64. There are `n_heads` heads, each of `n_strips` strips.

    `advance(a, strip, token, places)` computes the state after a token, which may replace the one before it.
    `retreat(a, strip, token, places)` adds to the token's gradients, and takes the adjoint to before the token.
    A task has whole heads, so no two tasks add to one number.
    """

    def run(address: int, task: int, n_tasks: int, spare: int) -> None:
        a = arguments(address, declaration)
        n_tokens = a.reads.ne[0]
        first, last = share(a.n_heads, task, n_tasks)
        for index in range(first * a.n_strips, last * a.n_strips):
            s = strip_of(a, index // a.n_strips, index % a.n_strips)
            room = room_for(s.n_rows)
            size = s.n_rows * PIECE
            adjoint = spare + N_SPARE * room
            history = adjoint + room
            checkpoint = history + (SEGMENT + 1) * room

            # On the way forward, `g_before` is the slots themselves.
            clear_bytes(history, size)
            for token in range(n_tokens):
                if slot_of(a.reads, token) != NO_SLOT:
                    _load(s, history, at(a.g_before, slot_of(a.reads, token)))
                if _starts_segment(a.reads, token):
                    copy_bytes(checkpoint, history, size)
                    checkpoint += size
                advance(a, s, token, Places(history, history, adjoint, spare))
                if slot_of(a.writes, token) != NO_SLOT:
                    _save(s, at(a.g_before, slot_of(a.writes, token)), history)

            for slot in range(a.g_after.ne[1]):
                _load(s, adjoint, at(a.g_after, slot))
                _save(s, at(a.g_before, slot), adjoint)
            clear_bytes(adjoint, size)
            end = n_tokens
            for start in range(n_tokens - 1, -1, -1):
                if not _starts_segment(a.reads, start):
                    continue
                checkpoint -= size
                copy_bytes(history, checkpoint, size)
                for token in range(start, end):
                    before = history + (token - start) * room
                    advance(a, s, token, Places(before, before + room, adjoint, spare))
                for token in range(end - 1, start - 1, -1):
                    before = history + (token - start) * room
                    if slot_of(a.writes, token) != NO_SLOT:
                        _move_from_slot(s, adjoint, at(a.g_before, slot_of(a.writes, token)))
                    retreat(a, s, token, Places(before, before + room, adjoint, spare))
                if slot_of(a.reads, start) != NO_SLOT:
                    _move_to_slot(s, at(a.g_before, slot_of(a.reads, start)), adjoint)
                end = start

    return run


def add_backward_step(plan: Plan, code: int, a: Any, n_rows: int) -> None:
    """Adds the step, for strips of so many rows."""
    n_tokens = a.reads.ne[0]
    has_slots = a.g_after.ne[1] > 0
    n_checkpoints = n_tokens if has_slots else -(-n_tokens // SEGMENT)  # at most; the rest is never touched
    scratch = (N_SPARE + SEGMENT + 2) * room_for(n_rows) + n_checkpoints * n_rows * PIECE
    nanoseconds = a.n_heads * a.n_strips * (n_tokens + a.g_after.ne[1]) * (50 + 8 * n_rows)
    plan.add_split(code, a, a.n_heads, nanoseconds, scratch=scratch)

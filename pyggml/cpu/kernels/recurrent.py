"""The recurrent ops. A task takes a strip of the state through all the tokens, since strips never affect each other.

A token reads the strip where it is, and leaves it in the slot that it writes, or else in the task's scratch. So
decoding passes over a slot once, and a prompt stays in the L1 cache. The arithmetic is the same either way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, share
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import converted, copy, dense
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import CACHE_LINE, Vec, clear_bytes, exp, f32, fma, inline, peek, prefetch, store
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor, overlaps_itself
from pyggml.graph.types import F32

CHANNELS = 8 * WIDTH  # in a strip of the convolution; one of the delta rule has `WIDTH` of a head's values


class Convolution(NamedTuple):
    x: Tensor
    taps: Tensor  # [n_taps, channels]
    out: Written
    states: Written
    reads: Tensor  # I64
    writes: Tensor


@inline
def slot_of(slots: Tensor, token: int) -> int:
    return peek(at(slots) + 8 * token)  # type: ignore[no-any-return]


@kernel
def causal_conv() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, taps, out, states, reads, writes = arguments(address, Convolution)
        n_past, row = taps.ne[0] - 1, 4 * CHANNELS
        weights, window = scratch, scratch + row * (n_past + 1)  # [CHANNELS, n_taps] and [CHANNELS, n_past]
        first, last = share(x.ne[0], task, n_tasks, CHANNELS)
        for start in range(first, last, CHANNELS):
            count = min(CHANNELS, last - start)
            for tap in range(n_past + 1):
                for i in range(count):
                    store(weights + tap * row + 4 * i, peek(at(taps, start + i) + 4 * tap, f32))
            clear_bytes(window, row * n_past)
            old, old_stride = window, row
            for token in range(x.ne[1]):
                if slot_of(reads, token) != NO_SLOT:
                    old, old_stride = at(states, slot_of(reads, token)) + 4 * start, 4 * x.ne[0]
                new, new_stride = window, row
                if slot_of(writes, token) != NO_SLOT:
                    new, new_stride = at(states, slot_of(writes, token)) + 4 * start, 4 * x.ne[0]
                for i in range(0, count, WIDTH):
                    prefetch(at(x, token + 2) + 4 * (start + i))
                    prefetch(at(x, token + 2) + 4 * (start + i) + CACHE_LINE)
                    values = read(F32, at(x, token) + 4 * start, i, count)
                    sums = values * read(F32, weights + n_past * row, i, count)
                    for age in range(n_past):  # each input takes the place of the next older one
                        tap = n_past - 1 - age
                        older = read(F32, old + tap * old_stride, i, count)
                        write(F32, new + tap * new_stride, i, values, count)
                        sums, values = fma(older, read(F32, weights + tap * row, i, count), sums), older
                    write(F32, at(out, token) + 4 * start, i, sums, count)
                old, old_stride = new, new_stride

    return run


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


@kernel
def delta_rule(ragged: bool) -> Body:
    """A `ragged` head has a number of values that is no multiple of `WIDTH`."""

    @inline
    def get(row: int, count: int) -> Vec:
        return read(F32, row, 0, count if ragged else None)

    @inline
    def put(row: int, values: Vec, count: int) -> None:
        write(F32, row, 0, values, count if ragged else None)

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        q, k, v, g, beta, out, states, reads, writes = arguments(address, Delta)
        d, n_tokens, n_strips = k.ne[0], v.ne[2], (v.ne[0] + WIDTH - 1) // WIDTH
        row, own_row = 4 * v.ne[0], 4 * WIDTH  # bytes for each of the d rows, in a slot and in the scratch
        first, last = share(n_strips * v.ne[1], task, n_tasks)
        for index in range(first, last):
            head, strip = index // n_strips, index % n_strips
            k_head, count, place = head % k.ne[1], v.ne[0] - strip * WIDTH, head * d * row + strip * own_row
            old, old_stride, ahead = scratch, own_row, scratch
            recalled = filled(0.0)  # k @ S
            if slot_of(reads, 0) == NO_SLOT:
                clear_bytes(scratch, d * own_row)
            for token in range(n_tokens):
                keys, queries = at(k, k_head, token), at(q, k_head, token)
                if slot_of(reads, token) != NO_SLOT:
                    slot = at(states, slot_of(reads, token))
                    old, old_stride, recalled = slot + place, row, filled(0.0)
                    # Memory is quickest in order, so a head's strips each fetch a run of the next head, in two halves.
                    ahead = slot + (head + 1) * d * row + strip * d * own_row
                    for i in range(d):
                        prefetch(ahead + i * CACHE_LINE)
                        recalled = fma(get(old + i * row, count), peek(keys + 4 * i, f32), recalled)
                    ahead += d * CACHE_LINE
                new, new_stride = scratch, own_row
                if slot_of(writes, token) != NO_SLOT:
                    new, new_stride = at(states, slot_of(writes, token)) + place, row

                decay = exp(peek(at(g, token) + 4 * head, f32))
                values = get(at(v, head, token) + strip * own_row, count)
                change = (values - recalled * decay) * peek(at(beta, token) + 4 * head, f32)
                next_keys = at(k, k_head, min(token + 1, n_tokens - 1))
                for line in range(0, 4 * d, CACHE_LINE):
                    prefetch(at(k, k_head, token + 2) + line)
                    prefetch(at(q, k_head, token + 1) + line)
                prefetch(at(v, head, token + 1) + strip * own_row)
                prefetch(at(v, head, token + 1) + strip * own_row + CACHE_LINE)
                result = recalled = filled(0.0)
                for i in range(d):
                    prefetch(ahead + i * CACHE_LINE)
                    state = fma(get(old + i * old_stride, count), decay, change * peek(keys + 4 * i, f32))
                    put(new + i * new_stride, state, count)
                    result = fma(state, peek(queries + 4 * i, f32), result)
                    recalled = fma(state, peek(next_keys + 4 * i, f32), recalled)
                put(at(out, head, token) + strip * own_row, result, count)
                old, old_stride, ahead = new, new_stride, scratch

    return run


def _causal_conv(plan: Plan, *tensors: Tensor) -> None:
    step = Convolution(*tensors)
    n_taps, channels = step.taps.ne[:2]
    nanoseconds = n_taps * channels * (0.5 + 0.1 * step.x.ne[1])
    plan.add_split(causal_conv(), step, -(-channels // CHANNELS), nanoseconds, scratch=8 * CHANNELS * n_taps)


def _delta_rule(plan: Plan, *tensors: Tensor) -> None:
    step = Delta(*tensors)
    d, (dv, n_v, n_tokens, _) = step.k.ne[0], step.v.ne
    nanoseconds = d * dv * n_v * (0.5 + 0.06 * n_tokens)
    plan.add_split(delta_rule(dv % WIDTH != 0), step, n_v * -(-dv // WIDTH), nanoseconds, scratch=4 * WIDTH * d)


_STEPS: dict[str, Callable[..., None]] = {"causal_conv": _causal_conv, "delta_rule": _delta_rule}


def _lower(plan: Plan, node: Tensor) -> None:
    *operands, states, reads, writes = node.src
    slots = [checked_indices(plan, indices, states.ne[1], lowest=NO_SLOT) for indices in (reads, writes)]
    in_place = (
        states.nb[0] == 4 and not overlaps_itself(states) and plan.region(states) not in map(plan.region, operands)
    )
    changed = states if in_place else converted(plan, states, F32)
    _STEPS[node.op](plan, *(dense(plan, operand) for operand in operands), node, changed, *slots)
    if not in_place:
        copy(plan, changed, states)


OPS = dict.fromkeys(_STEPS, _lower)

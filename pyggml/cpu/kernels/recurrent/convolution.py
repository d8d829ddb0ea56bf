"""`causal_conv`. A strip is some channels of the last few inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, share
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.recurrent.slots import fetch_piece, slot_of
from pyggml.cpu.kernels.values import WIDTH, read, write
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import clear_bytes, fma
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor, elements, raw_tensor
from pyggml.graph.types import F32

CHANNELS = 8 * WIDTH  # in a strip


class Convolution(NamedTuple):
    x: Tensor
    taps: Tensor  # [channels, n_taps]
    out: Written
    states: Written
    reads: Tensor  # I64
    writes: Tensor


@kernel
def causal_conv() -> Body:
    def run(address: int, task: int, n_tasks: int, window: int) -> None:
        x, taps, out, states, reads, writes = arguments(address, Convolution)
        n_past = taps.ne[1] - 1
        row = 4 * CHANNELS
        first, last = share(x.ne[0], task, n_tasks, CHANNELS)
        for start in range(first, last, CHANNELS):
            count = min(CHANNELS, last - start)
            clear_bytes(window, row * n_past)
            old = window
            old_stride = row
            for token in range(x.ne[1]):
                if slot_of(reads, token) != NO_SLOT:
                    old = at(states, slot_of(reads, token)) + 4 * start
                    old_stride = 4 * x.ne[0]
                new = window
                new_stride = row
                if slot_of(writes, token) != NO_SLOT:
                    new = at(states, slot_of(writes, token)) + 4 * start
                    new_stride = 4 * x.ne[0]
                for i in range(0, count, WIDTH):
                    fetch_piece(at(x, token + 2) + 4 * (start + i))
                    fetch_piece(at(out, token + 2) + 4 * (start + i))
                    values = read(F32, at(x, token) + 4 * start, i, count)
                    sums = values * read(F32, at(taps, n_past) + 4 * start, i, count)
                    for age in range(n_past):  # each input takes the place of the next older one
                        tap = n_past - 1 - age
                        older = read(F32, old + tap * old_stride, i, count)
                        write(F32, new + tap * new_stride, i, values, count)
                        sums = fma(older, read(F32, at(taps, tap) + 4 * start, i, count), sums)
                        values = older
                    write(F32, at(out, token) + 4 * start, i, sums, count)
                old = new
                old_stride = new_stride

    return run


def _by_tap(plan: Plan, taps: Tensor) -> Tensor:
    """`[channels, n_taps]`. A model's weights are transposed once, and not at every step."""
    storage = taps.storage
    if not (storage and storage.constant):
        return dense(plan, taps.transpose())
    if storage.transposed is None:
        storage.transposed = table(elements(taps, taps.memory)[0, 0].T.astype(np.float32)).storage
    by_tap = raw_tensor(F32, (taps.ne[1], taps.ne[0], 1, 1))
    by_tap.storage = storage.transposed
    return by_tap


def add_step(plan: Plan, x: Tensor, taps: Tensor, *results_and_slots: Tensor) -> None:
    step = Convolution(dense(plan, x), _by_tap(plan, taps), *results_and_slots)
    n_taps, channels = taps.ne[:2]
    nanoseconds = n_taps * channels * (0.5 + 0.1 * x.ne[1])
    plan.add_split(causal_conv(), step, -(-channels // CHANNELS), nanoseconds, scratch=4 * CHANNELS * n_taps)

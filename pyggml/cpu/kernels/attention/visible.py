"""The mask, turned into lists of the cells that can be seen."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pyggml.cpu.arguments import Written, arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.values import WIDTH, filled, inside, read
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, f32, i32, inline, peek, select, store, total
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32, I32, Type

CELLS = 4  # a list is filled up to a multiple of this with its last cell, hidden, so that the kernels need no tails
ELSEWHERE = -1  # in place of a list's length: the other kernel attends for these tokens


class Visible(NamedTuple):
    """For each band of neighbouring tokens, the cells that any of them sees."""

    mask: Tensor  # [n_kv, n_tokens, ...]
    lists: Written  # I32 [1 + n_kv, n_bands, ...]: how many, and then which
    all_biases: Written  # [band * n_kv, n_bands, ...]: the mask's values for those cells, tokens innermost
    wider: Tensor  # the cells of bands of `wider_band` tokens, if that is not 0; their tokens are left out here
    n_tokens: int
    band: int
    wider_band: int
    min_density: float  # a band that sees less is left out


@inline
def cell_count(cells: int) -> Any:
    """The length of the list at an address."""
    return peek(cells, i32)


@inline
def cell_at(cells: int, index: int) -> Any:
    """An entry of the list at an address."""
    return peek(cells + 4 + 4 * index, i32)


@inline
def marked(marks: Vec, biases: Vec) -> Vec:
    return select(biases.equals(-math.inf), marks, marks + 1.0)


@kernel
def list_visible(type: Type) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        mask, lists, all_biases, wider, n_tokens, band, wider_band, min_density = arguments(address, Visible)
        n_kv, hidden = mask.ne[0], np.float32(-math.inf)
        first, last = share_rows(lists, task, n_tasks)
        for row in range(first, last):
            index, i2, i3 = row_of(lists, row)
            cells, biases, count = at(lists, index, i2, i3), at(all_biases, index, i2, i3), 0
            if wider_band and cell_count(at(wider, index * band // wider_band, i2, i3)) != ELSEWHERE:
                store(cells, np.int32(ELSEWHERE))
                continue
            n_real, n_pairs = min(band, n_tokens - index * band), 0.0
            for start in range(0, n_kv, WIDTH):
                marks = filled(0.0)
                for token in range(band):  # the last band repeats its last token
                    values = read(type, at(mask, min(index * band + token, n_tokens - 1), i2, i3), start, n_kv)
                    store(scratch + 4 * WIDTH * (1 + token), values)
                    marks = marked(marks, values) if token < n_real else marks
                marks = select(inside(start, n_kv), marks, 0.0)
                store(scratch, marks)
                n_pairs += total(marks)
                for lane in range(WIDTH if total(marks) else 0):
                    if peek(scratch + 4 * lane, f32):
                        store(cells + 4 + 4 * count, np.int32(start + lane))
                        for token in range(band):
                            bias = peek(scratch + 4 * (WIDTH * (1 + token) + lane), f32)
                            store(biases + 4 * (count * band + token), bias)
                        count += 1
            is_dense = n_pairs >= min_density * band * count
            while count % CELLS:
                store(cells + 4 + 4 * count, cell_at(cells, count - 1))
                for token in range(band):
                    store(biases + 4 * (count * band + token), hidden)
                count += 1
            store(cells, np.int32(count if is_dense else ELSEWHERE))

    return run


class Lists(NamedTuple):
    """The results of `Visible`."""

    cells: Tensor
    biases: Tensor
    band: int


def visible(plan: Plan, mask: Tensor, n_tokens: int, band: int, min_density: float, wider: Lists | None) -> Lists:
    """Adds the step."""
    n_kv, _, *planes = mask.ne
    room, n_bands = -(-n_kv // CELLS) * CELLS, -(-n_tokens // band)
    cells = raw_tensor(I32, (1 + room, n_bands, planes[0], planes[1]), "cells")
    biases = raw_tensor(F32, (band * room, n_bands, planes[0], planes[1]), "biases")
    wider_cells, wider_band = (wider.cells, wider.band) if wider else (mask, 0)
    step = Visible(mask, cells, biases, wider_cells, n_tokens, band, wider_band, min_density)
    n_lists = n_bands * planes[0] * planes[1]
    plan.add_split(list_visible(mask.type), step, n_lists, biases.nelements, scratch=4 * WIDTH * (1 + band))
    return Lists(cells, biases, band)

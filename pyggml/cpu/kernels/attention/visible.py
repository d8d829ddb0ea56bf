"""The mask, turned into lists of the cells that can be seen."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pyggml.cpu.arguments import arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.values import WIDTH, filled, inside, read
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import Vec, f32, i32, inline, largest, peek, select, store
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, I32, Type

CELLS = 4  # a list is filled up to a multiple of this with its last cell, hidden, so that the kernels need no tails


class Visible(NamedTuple):
    """For each band of neighbouring tokens, the cells that any of them sees."""

    mask: Tensor  # [n_kv, n_tokens, ...]
    out_cells: Tensor  # I32 [1 + n_kv, n_bands, ...]: how many, and then which
    out_biases: Tensor  # [band * n_kv, n_bands, ...]: the mask's values for those cells, tokens innermost
    n_tokens: int
    band: int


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
    return select(biases.equals(-math.inf), marks, 1.0)


@kernel
def list_visible(type: Type) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        mask, out_cells, out_biases, n_tokens, band = arguments(address, Visible)
        n_kv, hidden = mask.ne[0], np.float32(-math.inf)
        first, last = share_rows(out_cells, task, n_tasks)
        for row in range(first, last):
            index, i2, i3 = row_of(out_cells, row)
            cells, biases, count = at(out_cells, index, i2, i3), at(out_biases, index, i2, i3), 0
            for start in range(0, n_kv, WIDTH):
                marks = filled(0.0)
                for token in range(band):  # the last band repeats its last token
                    values = read(type, at(mask, min(index * band + token, n_tokens - 1), i2, i3), start, n_kv)
                    store(scratch + 4 * WIDTH * (1 + token), values)
                    marks = marked(marks, values)
                marks = select(inside(start, n_kv), marks, 0.0)
                store(scratch, marks)
                for lane in range(WIDTH if largest(marks) else 0):
                    if peek(scratch + 4 * lane, f32):
                        store(cells + 4 + 4 * count, np.int32(start + lane))
                        for token in range(band):
                            bias = peek(scratch + 4 * (WIDTH * (1 + token) + lane), f32)
                            store(biases + 4 * (count * band + token), bias)
                        count += 1
            while count % CELLS:
                store(cells + 4 + 4 * count, cell_at(cells, count - 1))
                for token in range(band):
                    store(biases + 4 * (count * band + token), hidden)
                count += 1
            store(cells, np.int32(count))

    return run


def visible(plan: Plan, mask: Tensor, n_tokens: int, band: int) -> tuple[Tensor, Tensor]:
    """The cells and biases of `Visible`."""
    n_kv, _, *planes = mask.ne
    room, n_bands = -(-n_kv // CELLS) * CELLS, -(-n_tokens // band)
    cells = Tensor(I32, (1 + room, n_bands, planes[0], planes[1]), "cells")
    biases = Tensor(F32, (band * room, n_bands, planes[0], planes[1]), "biases")
    lists, n_lists = Visible(mask, cells, biases, n_tokens, band), n_bands * planes[0] * planes[1]
    plan.add_split(list_visible(mask.type), lists, n_lists, biases.nelements, scratch=4 * WIDTH * (1 + band))
    return cells, biases

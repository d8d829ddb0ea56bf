"""Squares of `WIDTH` rows of `WIDTH` floats. A wider matrix is a run of squares, filled up with zeros."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pyggml.cpu.kernels.attention.cell_tiles import PIECE
from pyggml.cpu.kernels.attention.columns import (
    Sums,
    Width,
    add_outer_products,
    load_sums,
    store_sums,
    transpose,
    width_of,
)
from pyggml.cpu.kernels.attention.visible import CELLS
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.simd import CACHE_LINE, LANES, Constants, Vec, f32, helper, inline, select, store
from pyggml.graph.types import F32, Type

SQUARE = WIDTH * PIECE + CACHE_LINE  # bytes; the gap keeps squares from sharing the sets of a cache

_N_ROWS = width_of(2 * LANES).n_sums  # of a product, whose sums stay in registers
_IN_REGISTERS = Width(lanes=2 * LANES, size=PIECE, n_sums=_N_ROWS)


@dataclass(frozen=True)
class Reading(Constants):
    """The bytes between the numbers of a product's left factor."""

    next_row: int
    next_column: int


AS_IT_IS = Reading(next_row=PIECE, next_column=4)
TRANSPOSED = Reading(next_row=4, next_column=PIECE)


@inline
def n_squares(length: int) -> int:
    return (length + WIDTH - 1) // WIDTH


@inline
def _add_terms(reading: Reading, sums: Sums, left: int, right: int, first: int) -> Sums:
    numbers = left + first * reading.next_column
    factors = right + first * PIECE
    return add_outer_products(_IN_REGISTERS, sums, factors, numbers, reading.next_column, reading.next_row)


@inline
def _rows_at(reading: Reading, left: int, row: int) -> int:
    return left + row * reading.next_row


@helper
def add_product(reading: Reading, to: int, left: int, right: int) -> None:
    """`to += left @ right`, a term at a time."""
    for row in range(0, WIDTH, _N_ROWS):
        for column in range(0, PIECE, 8 * LANES):
            place = to + row * PIECE + column
            sums = load_sums(_IN_REGISTERS, place, f32)
            for first in range(0, WIDTH, CELLS):
                sums = _add_terms(reading, sums, _rows_at(reading, left, row), right + column, first)
            store_sums(_IN_REGISTERS, place, sums)


@helper
def load_rows(type: Type, to: int, source: int, stride: int, n_rows: int, length: int) -> None:
    for row in range(WIDTH):
        for i in range(0, length, WIDTH):
            values = read(type, source + row * stride, i, length) if row < n_rows else filled(0.0)
            store(to + i // WIDTH * SQUARE + row * PIECE, values)


@helper
def store_rows(to: int, stride: int, source: int, n_rows: int, length: int) -> None:
    for row in range(n_rows):
        for i in range(0, length, WIDTH):
            write(F32, to + row * stride, i, read(F32, source + i // WIDTH * SQUARE + row * PIECE, 0), length)


@helper
def transpose_each(to: int, source: int, count: int) -> None:
    for square in range(0, count * SQUARE, SQUARE):
        for row in range(0, WIDTH, LANES):
            for column in range(0, WIDTH, LANES):
                corner = source + square + row * PIECE + 4 * column
                transpose(corner, PIECE, to + square + column * PIECE + 4 * row, PIECE, 1.0)


@helper
def scale_finite(squares: int, count: int, factor: float) -> None:
    """Multiplies the numbers, and puts 0 in place of NaN and infinity, which a weight of 0 would not hide."""
    for square in range(squares, squares + count * SQUARE, SQUARE):
        for row in range(square, square + WIDTH * PIECE, PIECE):
            store(row, _finite(read(F32, row, 0)) * factor)


@inline
def _finite(values: Vec) -> Vec:
    return select(abs(values) < math.inf, values, 0.0)

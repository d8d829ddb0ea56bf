"""A square of weights, `SIDE` rows by `SIDE` columns, as part of the panels of the transposed matrix.

A reader writes it in F32: for each `PANEL` columns, their values in the first row, then in the second, and so on.
Columns past the matrix's end may get any value, and so may rows, up to the square's end.
"""

from __future__ import annotations

import functools

from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.activations import STRIP
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.formats.block import Block
from pyggml.cpu.kernels.panels import PANEL, QUAD, transposed_in_fours
from pyggml.cpu.kernels.tiles import BF16_QUAD
from pyggml.cpu.kernels.values import ELEMENTS, decoded, read, with_float_scales
from pyggml.cpu.simd import (
    CACHE_LINE,
    Vec,
    f32,
    fetch_here,
    fma,
    from_f16,
    helper,
    i32,
    inline,
    join,
    load,
    maximum,
    nearest,
    opaque,
    peek,
    prefetch_far,
    select,
    splat,
    store,
    to_f16,
    u8,
    u32,
)
from pyggml.graph.types import BF16, Q8_0, Type

SIDE = STRIP
LINE = 4 * PANEL  # the bytes of a vector with an f32 or a word in each lane

# A reader's spare memory has a part for each `QUAD` columns of a panel: four lines of quants, scales, and offsets.
_SCALES = 4 * LINE
_OFFSETS = 5 * LINE
_PART = 6 * LINE
SPARE_BYTES = SIDE // QUAD * _PART


@inline
def store_row(to: int, panel_bytes: int, values: Vec) -> None:
    """Deals a row of the square out to its panels."""
    for n, piece in enumerate(values.split(PANEL)):
        store(to + n * panel_bytes, piece)


@kernel
def row_reader(type: Type) -> Body:
    """Reads from rows in ggml's layout, which need no transposing."""
    block_size = type.block_size
    type_size = type.type_size

    def run(source: int, stride: int, n_rows: int, column: int, k: int, to: int, panel_bytes: int, spare: int) -> None:
        upcoming = (column + 2 * SIDE) * type_size // block_size
        for row in range(n_rows):
            start = source + row * stride
            prefetch_far(start + upcoming)
            prefetch_far(start + upcoming + CACHE_LINE)
            store_row(to + row * LINE, panel_bytes, read(type, start, column, k))

    return run


@inline
def fetch_next(type: Type, panel: int, column: int) -> None:
    """Prefetches the next strip of the panel. Those of a large block jump about, so each takes a share of the next."""
    size = PANEL * SIDE * type.type_size // type.block_size
    start = panel + (column + max(SIDE, type.block_size)) // SIDE * size
    fetch_here(start + line for line in range(0, size, CACHE_LINE))


@inline
def unpack_strip(type: Type, panel: int, column: int, spare: int) -> None:
    """Fills the spare memory. It transposes while the weights are still bytes, which takes a quarter of the work."""
    format = FORMATS[type]
    block = Block(panel + column // type.block_size * PANEL * type.type_size, PANEL)
    first = column % type.block_size // format.group_size
    part = spare
    for n in range(SIDE // format.group_size):
        quants, scale, offset = with_float_scales(format, block, first + n)
        for quad in quants.view(u32).split(4 * PANEL):
            store(part, join(transposed_in_fours(*quad.split(PANEL))))
            store(part + _SCALES, scale)
            if not format.zero:
                store(part + _OFFSETS, splat(0.0, PANEL) if offset is None else offset)
            part += _PART


@inline
def unpacked_row(type: Type, spare: int, four: int, row: int) -> Vec:
    """One of the four rows from `4 * four` on, out of what `unpack_strip` has left."""
    format = FORMATS[type]
    pieces = []
    for n in range(SIDE // QUAD):
        place = spare + n * _PART + four * QUAD
        quants = load(place + row * LINE, u8, QUAD)
        values = (quants.to(i32) - format.zero).to(f32)
        scale = peek(place + 4 * row + _SCALES, f32)
        pieces.append(values * scale if format.zero else fma(values, scale, peek(place + 4 * row + _OFFSETS, f32)))
    return join(pieces)


@kernel
def quantized_reader(type: Type) -> Body:
    """Reads from panels of a block format."""

    @inline
    def store_four(spare: int, four: int, to: int, panel_bytes: int) -> None:
        for row in range(4):
            store_row(to + (4 * four + row) * LINE, panel_bytes, unpacked_row(type, spare, four, row))

    def run(source: int, stride: int, n_rows: int, column: int, k: int, to: int, panel_bytes: int, spare: int) -> None:
        for first in range(0, n_rows, PANEL):
            panel = source + first // PANEL * stride
            unpack_strip(type, panel, column, spare)
            fetch_next(type, panel, column)
            for four in range(PANEL // 4):
                store_four(spare, four, to + first * LINE, panel_bytes)

    return run


@inline
def plain_column(type: Type, panel: int, column: int) -> Vec:
    return decoded(type, load(panel + column * PANEL * type.type_size, ELEMENTS[type], PANEL))


@inline
def paired_column(panel: int, column: int) -> Vec:
    """Of BF16, where a lane has two columns."""
    pairs = load(panel + column // 2 * LINE, u32, PANEL)
    return select((column & 1) > 0, pairs & 0xFFFF0000, pairs << 16).view(f32)


@inline
def store_columns(to: int, a: Vec, b: Vec, c: Vec, d: Vec) -> None:
    """Four neighbouring columns, whose lanes are rows."""
    for row, vec in enumerate(transposed_in_fours(a, b, c, d)):
        for four, values in enumerate(vec.split(4)):
            store(to + (4 * four + row) * LINE, values)


@kernel
def float_reader(type: Type) -> Body:
    """Reads from panels of floats."""
    has_pairs = type is BF16

    @helper
    def column_of(panel: int, wanted: int, k: int) -> Vec:
        column = min(wanted, k - 1)
        if has_pairs and column < k - k % BF16_QUAD:
            return paired_column(panel, column)
        return plain_column(type, panel, column)

    def run(source: int, stride: int, n_rows: int, column: int, k: int, to: int, panel_bytes: int, spare: int) -> None:
        for first in range(0, n_rows, PANEL):
            panel = source + first // PANEL * stride
            fetch_next(type, panel, column)
            for n in range(0, SIDE, 4):
                a = column_of(panel, column + n, k)
                b = column_of(panel, column + n + 1, k)
                c = column_of(panel, column + n + 2, k)
                d = column_of(panel, column + n + 3, k)
                store_columns(to + first * LINE + n // PANEL * panel_bytes + n % PANEL * 4, a, b, c, d)

    return run


def reader(type: Type, is_packed: bool) -> int:
    """A kernel that reads `n_rows` rows of `k` values, from `column` on. `stride` parts their rows, or their panels."""
    if not is_packed:
        return row_reader(type)
    return quantized_reader(type) if type.is_quantized else float_reader(type)


@inline
def round_block(values: int, to: int) -> None:
    """`SIDE` lines of F32 as a panel's block of Q8_0."""
    lines = [load(values + n * LINE, f32, PANEL) for n in range(SIDE)]
    sizes = functools.reduce(maximum, (abs(line).view(i32) for line in lines))  # as integers, NaN is the largest
    least = sizes.view(f32) * (1 / 127)
    half = to_f16(least)
    half = select(from_f16(half) < least, half + 1, half)  # a small F16 is so coarse that a quant could overflow
    store(to, half)
    scale = from_f16(half)
    inverse = select(scale > 0.0, 1.0 / scale, 0.0)
    values = opaque(values)  # to load them again: they do not fit the registers
    for word in range(SIDE // 4):
        quants = [nearest(load(values + (4 * word + n) * LINE, f32, PANEL), inverse) for n in range(4)]
        unsigned = functools.reduce(Vec.__add__, ((quant + 128) << 8 * n for n, quant in enumerate(quants)))
        store(to + 2 * PANEL + word * LINE, unsigned.view(u32) ^ 0x80808080)


ROUNDED_BYTES = PANEL * Q8_0.type_size  # of such a block


@kernel
def square_rounder() -> Body:
    """Turns a square in F32 into a block of each of its panels in Q8_0, with a scale for each column."""

    def run(square: int, to: int, panel_bytes: int) -> None:
        for n in range(SIDE // PANEL):
            round_block(square + n * SIDE * LINE, to + n * panel_bytes)

    return run

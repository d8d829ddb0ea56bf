"""Reading and writing a row's values as f32, whatever its type, `WIDTH` at a time."""

from __future__ import annotations

from pyggml.cpu import simd
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.formats.block import Block, Format, Group
from pyggml.cpu.simd import Vec, as_vec, f32, i32, i64, inline, join, load, splat, store, u16
from pyggml.graph.types import BF16, F16, F32, I32, I64, Type

WIDTH = 32  # on every instruction set: several registers hide the latency of a sum, and it is the smallest block

ELEMENTS = {F32: f32, F16: u16, BF16: u16, I32: i32, I64: i64}  # as they are stored


def decoded(type: Type, stored: Vec) -> Vec:
    """Stored numbers as f32."""
    if type is F16:
        return simd.from_f16(stored)
    if type is BF16:
        return simd.from_bf16(stored)
    return stored.to(f32)


def encoded(type: Type, values: Vec) -> Vec:
    """f32 values as they are stored."""
    if type in (I32, I64):
        return simd.saturate(values, ELEMENTS[type])
    if type is F16:
        return simd.to_f16(values)
    if type is BF16:
        return simd.to_bf16(values)
    return values


@inline
def read(type: Type, row: int, index: int, end: int | None = None) -> Vec:
    """`WIDTH` values from `index` on, which in a block format is a multiple of it. From `end` on they are zero."""
    if not type.is_quantized:
        count = None if end is None else end - index
        return decoded(type, load(row + index * type.type_size, ELEMENTS[type], WIDTH, count))
    format = FORMATS[type]
    block = Block(row + index // type.block_size * type.type_size, rows=1)
    first = index % type.block_size // format.group_size
    return join([_dequantized(format, block, first + n) for n in range(WIDTH // format.group_size)])


def with_float_scales(format: Format, block: Block, group: int) -> Group:
    """One of the block's groups, with any factors and minimums worked into its f32 scale and offset."""
    quants, scale, offset = format.unpack(block, group)
    if format.factor:
        scale = format.factor(block) * scale.to(f32)
    if format.minimums:
        offset = -format.minimums.factor(block) * format.minimums.of_group(block, group).to(f32)
    return Group(quants, scale, offset)


def _dequantized(format: Format, block: Block, group: int) -> Vec:
    quants, scale, offset = with_float_scales(format, block, group)
    values = (quants.to(i32) - format.zero).to(f32) * scale
    return values if offset is None else values + offset


@inline
def write(type: Type, row: int, index: int, values: Vec, end: int | None = None) -> None:
    """Stores `WIDTH` values from `index` on, but none from `end` on."""
    address = row + index // type.block_size * type.type_size
    if type.is_quantized:
        encode = FORMATS[type].encode
        assert encode is not None
        encode(address, values)
    else:
        store(address, encoded(type, values), None if end is None else end - index)


@inline
def filled(value: float) -> Vec:
    """`WIDTH` times the same f32."""
    return splat(as_vec(value).to(f32), WIDTH)


@inline
def inside(index: int, end: int) -> Vec:
    """True for those of the `WIDTH` places from `index` on that come before `end`."""
    return simd.lanes_below(end - index, WIDTH)

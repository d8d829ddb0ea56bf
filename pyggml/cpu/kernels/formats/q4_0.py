"""Q4_0: a scale, and 32 quants of 4 bits."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, nibbles, words
from pyggml.cpu.simd import Vec, constant, fold, i32, largest, minimum, select, store, to_f16, u8


def unpack(block: Block, group: int) -> Group:
    return Group(nibbles(block.words(2, 16)), block.half(0))


def encode(address: int, values: Vec) -> None:
    """The value furthest from zero becomes the quant 0. Of two that are as far, ggml takes the first."""
    size = largest(abs(values))
    place_and_sign = constant(range(0, 64, 2), i32) | (values < 0.0).to(i32)
    is_negative = (fold(select(abs(values).equals(size), place_and_sign, 64), minimum) & 1) > 0
    scale = select(is_negative, -size, size) / -8.0
    quants = minimum((values * select(size > 0.0, 1.0 / scale, 0.0) + 8.5).to(i32), 15)
    store(address, to_f16(scale))
    store(address + 2, (quants[:16] | quants[16:] << 4).to(u8))


FORMAT = Format(HALF + words(16), unpack, top=15, zero=8, encode=encode)

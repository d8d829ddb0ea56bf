"""IQ4_XS: 8 groups of 32. A factor for the scales, their high 2 bits, their low 4, and indices as in IQ4_NL."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, nibbles, words
from pyggml.cpu.kernels.formats.iq4_nl import LEVELS
from pyggml.cpu.simd import f32, i32, look_up, u16


def unpack(block: Block, group: int) -> Group:
    scale = block.number(4, group * 4, 4) | (block.field(2, u16).to(i32) >> group * 2 & 3) << 4
    quants = look_up(LEVELS, nibbles(block.words(8 + group * 16, 16)))
    return Group(quants, block.half(0) * (scale - 32).to(f32))


FORMAT = Format(HALF + HALF + words(4 + 128), unpack, top=max(LEVELS), zero=128)

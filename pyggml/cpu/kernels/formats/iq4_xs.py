"""IQ4_XS: 8 groups of 32. A factor for the scales, their high 2 bits, their low 4, and indices as in IQ4_NL."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, nibbles, singles, words
from pyggml.cpu.kernels.formats.iq4_nl import LEVELS
from pyggml.cpu.simd import f32, i32, look_up


def unpack(block: Block, group: int) -> Group:
    high = block.field(2 + (group >> 2)).to(i32) >> (group & 3) * 2 & 3
    low = block.field(4 + (group >> 1)).to(i32) >> (group & 1) * 4 & 15
    quants = look_up(LEVELS, nibbles(block.words(8 + group * 16, 16)))
    return Group(quants, block.half(0) * ((low | high << 4) - 32).to(f32))


FORMAT = Format(HALF + singles(6) + words(128), unpack, top=max(LEVELS), zero=128)

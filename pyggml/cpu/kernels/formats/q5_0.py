"""Q5_0: a scale, the fifth bits of 32 quants, and their low 4 bits."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, flags, nibbles, words
from pyggml.cpu.simd import select


def unpack(block: Block, group: int) -> Group:
    low = nibbles(block.words(6, 16))
    return Group(select(flags(block.word(2), 32), low + 16, low), block.half(0))


FORMAT = Format(HALF + words(4) + words(16), unpack, top=31, zero=16)

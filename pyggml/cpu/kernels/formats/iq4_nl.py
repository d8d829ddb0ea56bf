"""IQ4_NL: a scale, and 32 indices of 4 bits into levels that lie closer together near zero."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, nibbles, words
from pyggml.cpu.simd import look_up

LEVELS = [128 + level for level in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)]


def unpack(block: Block, group: int) -> Group:
    return Group(look_up(LEVELS, nibbles(block.words(2, 16))), block.half(0))


FORMAT = Format(HALF + words(16), unpack, top=max(LEVELS), zero=128)

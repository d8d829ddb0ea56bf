"""Q4_1: a scale, an offset, and 32 quants of 4 bits."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, nibbles, words


def unpack(block: Block, group: int) -> Group:
    return Group(nibbles(block.words(4, 16)), block.half(0), block.half(2))


FORMAT = Format(HALF + HALF + words(16), unpack, top=15)

"""IQ2_XXS: a factor, and 8 groups of 32. Each has 4 indices of 8 bits, and then a word of 28 signs and a scale."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, words
from pyggml.cpu.kernels.formats.code_books import code_book, entries, four_sevens, signed
from pyggml.cpu.simd import Vec, f32

ZERO = 43


def scale_of(block: Block, four_bits: Vec) -> Vec:
    return block.half(0) * (four_bits.to(f32) * 0.25 + 0.125)


def unpack(block: Block, group: int) -> Group:
    start = 2 + group * 8
    sizes = entries(code_book("IQ2_XXS", ZERO), [block.word(start) >> 8 * n & 255 for n in range(4)])
    last = block.word(start + 4)
    return Group(signed(sizes, ZERO, four_sevens(last)), scale_of(block, last >> 28))


FORMAT = Format(HALF + words(64), unpack, top=2 * ZERO, zero=ZERO, unrolled=False)

"""IQ2_XS: 16 groups of 16. A factor, for each 8 values an index of 9 bits and 7 signs, and the 4-bit scales."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, words
from pyggml.cpu.kernels.formats.code_books import code_book, entries, signed, with_eighth_signs
from pyggml.cpu.kernels.formats.iq2_xxs import ZERO, scale_of


def unpack(block: Block, group: int) -> Group:
    word = block.word(2 + group * 4)
    sizes = entries(code_book("IQ2_XS", ZERO), [word & 511, word >> 16 & 511])
    signs = with_eighth_signs(word >> 9 & 0x7F | word >> 17 & 0x7F00)
    return Group(signed(sizes, ZERO, signs), scale_of(block, block.number(66, group * 4, 4)))


FORMAT = Format(HALF + words(64 + 8), unpack, top=2 * ZERO, zero=ZERO, group_size=16, unrolled=False)

"""What the IQ1, IQ2 and IQ3 formats share: an index into a code book stands for 8 or 4 neighbouring values."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyggml.cpu.kernels.formats.block import flags
from pyggml.cpu.simd import Vec, gather, join, select


@functools.cache
def code_book(name: str, zero: int, step: int = 1) -> NDArray[np.uint8]:
    """The gguf package's code book for a format, with each value as the quant `zero + step * value`."""
    from gguf import quants

    format = getattr(quants, name)
    format.init_grid()
    return np.asarray(zero + step * format.grid.reshape(format.grid_shape), np.uint8)


def entries(book: NDArray[np.uint8], indices: Sequence[Vec]) -> Vec:
    """The quants that each row's indices stand for, ordered like `Block.words`."""
    return join(gather(book, indices))


def signed(quants: Vec, zero: int, signs: Vec) -> Vec:
    """The quants, mirrored around `zero` where a row's number in `signs` has their bit set."""
    return select(flags(signs, quants.lanes // signs.lanes), 2 * zero - quants, quants)


def with_eighth_signs(signs: Vec) -> Vec:
    """Each byte has seven signs. The eighth is not stored: it makes the number of negative values even."""
    parity = signs
    for distance in (4, 2, 1):
        parity ^= parity << distance
    return signs | parity & 0x80808080


def four_sevens(word: Vec) -> Vec:
    """32 signs from the 28 that lie side by side in a word."""
    return with_eighth_signs(word & 0x7F | word << 1 & 0x7F00 | word << 2 & 0x7F0000 | word << 3 & 0x7F000000)

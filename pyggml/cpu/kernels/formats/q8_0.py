"""Q8_0: a scale, and 32 signed bytes."""

from pyggml.cpu.kernels.formats.block import HALF, Block, Format, Group, words
from pyggml.cpu.simd import Vec, i8, i32, largest, select, store, to_f16

_UNDER_HALF = 0.49999997  # with 0.5, the sum itself could round up


def unpack(block: Block, group: int) -> Group:
    return Group(block.words(2, 32) ^ 0x80, block.half(0))


def encode(address: int, values: Vec) -> None:
    """Halves round away from zero, as in ggml."""
    scale = largest(abs(values)) / 127.0
    exact = values * select(scale > 0.0, 1.0 / scale, 0.0)
    store(address, to_f16(scale))
    store(address + 2, (exact + select(exact < 0.0, -_UNDER_HALF, _UNDER_HALF)).to(i32).to(i8))


FORMAT = Format(HALF + words(32), unpack, top=255, zero=128, encode=encode)

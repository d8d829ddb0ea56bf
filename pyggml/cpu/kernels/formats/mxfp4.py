"""MXFP4: a power of two, and 32 floats of 4 bits. Doubled, those are integers, so the scale is halved."""

from pyggml.cpu.kernels.formats.block import Block, Format, Group, nibbles, singles, words
from pyggml.cpu.simd import f32, i32, look_up, select

_LEVELS = [12 + sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]


def unpack(block: Block, group: int) -> Group:
    exponent = block.field(0).to(i32)
    scale = select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23)  # 2 ** (exponent - 128), maybe subnormal
    return Group(look_up(_LEVELS, nibbles(block.words(1, 16))), scale.view(f32))


FORMAT = Format(singles(1) + words(16), unpack, top=24, zero=12)

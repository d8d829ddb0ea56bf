"""What a block format must supply, and how it reads its bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyggml.cpu.simd import Element, Vec, constant, from_f16, join, stream, u8, u16


class Block(NamedTuple):
    """One block of each of `rows` rows, interleaved unit by unit. One row is simply ggml's layout.

    Every method takes an offset in ggml's block, and gives the field for all rows at once.
    """

    address: int
    rows: int
    upcoming: Iterator[int] = iter(())  # cache lines for `stream` to prefetch ahead of

    def field(self, offset: int, element: Element = u8) -> Vec:
        """A unit as one number a row."""
        return self._read(offset, element, 1)

    def half(self, offset: int) -> Vec:
        """A unit that is an F16, as f32."""
        return from_f16(self.field(offset, u16))

    def words(self, offset: int, size: int) -> Vec:
        """`size` bytes of a field of 4-byte units, as u8: the first word of each row, then the second, and so on."""
        return self._read(offset, u8, size)

    def bits(self, offset: int) -> Vec:
        """A 4-byte unit as 32 booleans a row, ordered like `words`."""
        data, rows = self.words(offset, 4), range(self.rows)
        spread = [data[[4 * row + byte for row in rows for _ in range(4)]] for byte in range(4)]
        nibbles = [constant([1, 2, 4, 8] * self.rows, u8), constant([16, 32, 64, 128] * self.rows, u8)]
        return join([(byte & nibble) > 0 for byte in spread for nibble in nibbles])

    def _read(self, offset: int, element: Element, count: int) -> Vec:
        return stream(self.address + offset * self.rows, element, count * self.rows, self.upcoming)


class Group(NamedTuple):
    """Neighbouring values that share a scale. Each is `scale * (quant - zero) + offset`."""

    quants: Vec  # u8, ordered like `Block.words`
    scale: Vec  # f32, one a row
    offset: Vec | None = None  # f32, one a row; only in a format without a zero


class Format(NamedTuple):
    """A block format. The loops, tiling and threading around it exist once, for all formats."""

    units: tuple[int, ...]  # the block's bytes, cut into the pieces that are read together; see `words` and `singles`
    unpack: Callable[[Block, int], Group]  # gives the block's nth group; n is known only at run time
    top: int  # the largest quant
    zero: int = 0  # the quant that means 0, which must be 128 if `top` is over 127; none if groups have an offset
    group_size: int = 32  # or 16
    encode: Callable[[int, Vec], None] | None = None  # writes 32 floats as the block at an address


HALF = (2,)


def words(size: int) -> tuple[int, ...]:
    """A field that is read with `Block.words`."""
    return (4,) * (size // 4)


def singles(size: int) -> tuple[int, ...]:
    """A field whose bytes are read one at a time."""
    return (1,) * size


def nibbles(data: Vec) -> Vec:
    """The low halves of the bytes, and then their high halves."""
    return join([data & 15, data >> 4])

"""What the recurrent kernels share: finding a token's slot, and fetching from memory ahead of time."""

from __future__ import annotations

from pyggml.cpu.arguments import at
from pyggml.cpu.kernels.values import WIDTH
from pyggml.cpu.simd import CACHE_LINE, inline, peek, prefetch_far
from pyggml.graph.tensor import Tensor

PIECE = 4 * WIDTH  # bytes

# The rows of a strip that are taken at a time. They are tuples, because code is compiled for a tuple's length
ROWS = tuple(range(16))
ONE_ROW = (0,)


@inline
def slot_of(slots: Tensor, token: int) -> int:
    return peek(at(slots) + 8 * token)  # type: ignore[no-any-return]


@inline
def fetch_piece(address: int) -> None:
    prefetch_far(address)
    prefetch_far(address + CACHE_LINE)

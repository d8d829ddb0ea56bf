"""The inner loops for float weights: a panel times a tile of a few tokens, summed in registers.

Every size of tile adds a token's products in the same order, so its result does not depend on the others.
A panel of BF16 has two columns in each lane, except for the last few of a row, which fill no quad.
"""

from __future__ import annotations

from pyggml.cpu.arguments import at_most
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.panels import PANEL, QUAD, SUM_BYTES
from pyggml.cpu.kernels.values import ELEMENTS, decoded
from pyggml.cpu.simd import (
    CACHE_LINE,
    HAS_BF16_DOT,
    LANES,
    REGISTERS,
    Vec,
    dot_bf16,
    f32,
    fetch_ahead,
    fma,
    helper,
    inline,
    load,
    opaque,
    peek,
    store,
    u32,
)
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import BF16, F32, Type

# The tokens of a tile, as tuples because a helper is compiled for a tuple's length.
TILE = 8 if REGISTERS > 16 else 6
WHOLE_TILE = tuple(range(TILE))
HALF_TILE = tuple(range(TILE // 2))
ONE_TOKEN = (0,)

BF16_QUAD = QUAD // BF16.type_size  # columns
NARROW = 128  # a matrix with no more rows or columns, such as a router or an adapter, takes little of the time

Sums = tuple[Vec, ...]  # for each token, a lane for each row of the panel
Tokens = tuple[int, ...]  # for each token, the address of its activations


def activations_type(weights: Tensor) -> Type:
    """The type in which activations meet float weights. The BF16 dot product takes half the time, but rounds them.

    Only a model's large matrices are worth that. Caches and trained weights are no constants, and stay exact.
    """
    k, m = weights.ne[:2]
    storage = (weights.base or weights).storage
    is_constant = storage is not None and storage.constant
    can_round = HAS_BF16_DOT and weights.type is BF16 and k % BF16_QUAD == 0
    return BF16 if can_round and is_constant and min(k, m) > NARROW else F32


@inline
def tile_of(slots: tuple[int, ...], tokens: int, n_tokens: int, sums: int) -> tuple[Tokens, Sums]:
    """A tile that reaches past the end takes the last token again."""
    taken = [at_most(slot, n_tokens - 1) for slot in slots]
    addresses = tuple(peek(tokens + 8 * n) for n in taken)
    so_far = tuple(load(sums + n * SUM_BYTES, f32, PANEL) for n in taken)
    return addresses, so_far


def _fetch_after(address: int, size: int) -> None:
    fetch_ahead(address + line for line in range(0, size, CACHE_LINE))


def _plus_column(sums: Sums, weights: Vec, column: int, tile: Tokens) -> Sums:
    return tuple(fma(weights, peek(x + 4 * column, f32), so_far) for x, so_far in zip(tile, sums, strict=True))


@inline
def add_column(type: Type, sums: Sums, panel: int, column: int, tile: Tokens) -> Sums:
    size = PANEL * type.type_size
    address = panel + column * size
    weights = decoded(type, load(address, ELEMENTS[type], PANEL))
    _fetch_after(address, size)
    return _plus_column(sums, weights, column, tile)


@inline
def add_pair(x_type: Type, sums: Sums, panel: int, column: int, tile: Tokens) -> Sums:
    """Adds two columns of BF16 weights."""
    address = panel + column * PANEL * BF16.type_size
    _fetch_after(address, 4 * PANEL)
    pairs = load(address, u32, PANEL)
    if x_type is BF16:
        offset = opaque(2 * column)  # or LLVM would step through each token's row with an address of its own
        factors = (peek(x + offset, u32) for x in tile)
        return tuple(dot_bf16(so_far, pairs, pair) for pair, so_far in zip(factors, sums, strict=True))
    sums = _plus_column(sums, (pairs << 16).view(f32), column, tile)
    pairs = load(opaque(address), u32, PANEL)  # again, since AVX2 has no registers left to keep them in
    return _plus_column(sums, (pairs & 0xFFFF0000).view(f32), column + 1, tile)


@inline
def store_all(address: int, sums: Sums) -> None:
    for token, result in enumerate(sums):
        store(address + token * SUM_BYTES, result)


@kernel
def float_loops(type: Type, x_type: Type) -> Body:
    """Multiplies a panel of `length` columns by the tokens whose addresses are listed. It writes whole tiles."""
    has_pairs = type is BF16

    @helper
    def run_tile(slots: tuple[int, ...], panel: int, length: int, tokens: int, n_tokens: int, out: int) -> None:
        tile, sums = tile_of(slots, tokens, n_tokens, out)
        n_paired = 0
        if has_pairs:
            n_paired = length - length % BF16_QUAD
            for column in range(0, n_paired, 2):
                sums = add_pair(x_type, sums, panel, column, tile)
        for column in range(n_paired, length):
            sums = add_column(type, sums, panel, column, tile)
        store_all(out, sums)

    def run(panel: int, length: int, tokens: int, n_tokens: int, sums: int) -> None:
        for token in range(0, n_tokens, TILE):
            first = tokens + 8 * token
            left = n_tokens - token
            out = sums + token * SUM_BYTES
            if left > TILE // 2:
                run_tile(WHOLE_TILE, panel, length, first, left, out)
            elif left > 1:
                run_tile(HALF_TILE, panel, length, first, left, out)
            else:
                run_tile(ONE_TOKEN, panel, length, first, left, out)

    return run


@inline
def first_halves(sums: Sums) -> Sums:
    return tuple(so_far[:LANES] for so_far in sums)


@inline
def add_half_column(sums: Sums, panel: int, column: int, tile: Tokens) -> Sums:
    weights = load(panel + column * SUM_BYTES, f32, LANES)
    return _plus_column(sums, weights, column, tile)


@kernel
def half_loops() -> Body:
    """`float_loops` for F32 weights whose rows fill only one register, as an adapter's often do."""

    def run(panel: int, length: int, tokens: int, n_tokens: int, out: int) -> None:
        for token in range(0, n_tokens, TILE):
            tile, whole = tile_of(WHOLE_TILE, tokens + 8 * token, n_tokens - token, out + token * SUM_BYTES)
            sums = first_halves(whole)
            for column in range(length):
                sums = add_half_column(sums, panel, column, tile)
            store_all(out + token * SUM_BYTES, sums)

    return run


def f32_loops(n_rows: int) -> int:
    """The loops for several tokens and so many rows of F32 weights."""
    return half_loops() if n_rows <= LANES else float_loops(F32, F32)

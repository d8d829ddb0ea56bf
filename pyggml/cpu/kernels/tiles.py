"""The inner loops of a matrix product: one panel of weights times a few tokens, summed in registers."""

from __future__ import annotations

from collections.abc import Iterator

from pyggml.cpu.kernels.activations import TRAILER
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.formats.block import Block, Format, Group
from pyggml.cpu.kernels.panels import PANEL
from pyggml.cpu.kernels.values import ELEMENTS, decoded
from pyggml.cpu.simd import CACHE_LINE, Vec, as_vec, dot, f32, fma, helper, i32, inline, peek, splat, stream
from pyggml.graph.types import Type

Sums = tuple[Vec, ...]  # for each token, a lane for each row of the panel
Tokens = tuple[int, ...]  # for each token, the address of its activations


AHEAD = 4096  # bytes by which the prefetch leads; the hardware's own stops at every page and starts slowly


def _lines_ahead(address: int, size: int) -> Iterator[int]:
    return (address + AHEAD + line for line in range(0, size, CACHE_LINE))


def _add_floats(type: Type, sums: Sums, panel: int, column: int, tokens: Tokens) -> Sums:
    size = PANEL * type.type_size
    address = panel + column * size
    weights = decoded(type, stream(address, ELEMENTS[type], PANEL, _lines_ahead(address, size)))
    return tuple(fma(weights, peek(x + 4 * column, f32), so_far) for x, so_far in zip(tokens, sums, strict=True))


def _unpacked(type: Type, panel: int, block: int, group: int) -> Group:
    format, block_bytes = FORMATS[type], PANEL * type.type_size
    n_groups = type.block_size // format.group_size
    address, share = panel + block * block_bytes, block_bytes // n_groups
    # The groups of a large block jump about in it, so they prefetch the next block instead, each its share in order.
    upcoming = _lines_ahead(address + block_bytes * (n_groups > 1) + group * share, share)
    return format.unpack(Block(address, PANEL, upcoming), group)


def _add_group(format: Format, sums: Sums, weights: Group, index: int, tokens: Tokens) -> Sums:
    (quants, scale, offset), size = weights, format.group_size
    xs = [x + index * (size + TRAILER) for x in tokens]
    starts = [peek(x + size + 4, i32) if format.zero else as_vec(0).to(i32) for x in xs]
    products = dot(quants.split(4 * PANEL), format.top, xs, starts)
    sums = tuple(fma(p.to(f32), scale * peek(x + size, f32), s) for p, x, s in zip(products, xs, sums, strict=True))
    if offset is None:
        return sums
    return tuple(fma(offset, peek(x + size + 4, f32), so_far) for x, so_far in zip(xs, sums, strict=True))


def _piece_size(type: Type, tokens: Tokens) -> int:
    """The values in one round of the loop. For one token, unpacking is most of the work, and a whole block's shifts
    and places are constants. For more, that would only take longer to compile."""
    return FORMATS[type].group_size if type.is_quantized and len(tokens) > 1 else type.block_size


@inline
def piece_count(type: Type, length: int, tokens: Tokens) -> int:
    return length // _piece_size(type, tokens)


@inline
def add_piece(type: Type, sums: Sums, panel: int, piece: int, tokens: Tokens) -> Sums:
    if not type.is_quantized:
        return _add_floats(type, sums, panel, piece, tokens)
    format = FORMATS[type]
    in_block, in_piece = type.block_size // format.group_size, _piece_size(type, tokens) // format.group_size
    for n in range(in_piece):
        index = piece * in_piece + n
        block, group = (piece, as_vec(n)) if in_piece == in_block else (index // in_block, index % in_block)
        sums = _add_group(format, sums, _unpacked(type, panel, block, group), index, tokens)
    return sums


@inline
def no_sums(tokens: Tokens) -> Sums:
    return (splat(0.0, PANEL),) * len(tokens)


@helper
def multiply(type: Type, panel: int, length: int, tokens: Tokens) -> Sums:
    """The dot products of the panel's rows, which have `length` values, with each token."""
    sums = no_sums(tokens)
    for index in range(piece_count(type, length, tokens)):
        sums = add_piece(type, sums, panel, index, tokens)
    return sums

"""The inner loops of a matrix product: one panel of weights times a few tokens, summed in registers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pyggml.cpu.kernels.activations import TRAILER
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.formats.block import Block, Format
from pyggml.cpu.kernels.panels import PANEL
from pyggml.cpu.kernels.values import ELEMENTS, decoded
from pyggml.cpu.simd import CACHE_LINE, L2_LEAD, Vec, dot, f32, fma, helper, inline, load, peek, prefetch, splat
from pyggml.graph.types import Type

Sums = tuple[Vec, ...]  # for each token, a lane for each row of the panel
Tokens = tuple[int, ...]  # for each token, the address of its activations


def _lines(address: int, size: int) -> Iterator[int]:
    return (address + line for line in range(0, size, CACHE_LINE))


def _add_floats(type: Type, sums: Sums, panel: int, column: int, tokens: Tokens) -> Sums:
    size = PANEL * type.type_size
    address = panel + column * size
    weights = decoded(type, load(address, ELEMENTS[type], PANEL))
    for line in _lines(address + L2_LEAD, size):  # `stream`'s second prefetch would only slow this loop
        prefetch(line)
    return tuple(fma(weights, peek(x + 4 * column, f32), so_far) for x, so_far in zip(tokens, sums, strict=True))


def group_of(type: Type, panel: int, index: int) -> tuple[Vec, list[Vec]]:
    """The quants and the factors of one of the panel's groups."""
    format, block_bytes = FORMATS[type], PANEL * type.type_size
    n_groups = type.block_size // format.group_size
    address, group, share = panel + index // n_groups * block_bytes, index % n_groups, block_bytes // n_groups
    # The groups of a large block jump about in it, so they prefetch the next block instead, each its share in order.
    upcoming = _lines(address + block_bytes * (n_groups > 1) + group * share, share)
    quants, scale, offset = format.unpack(Block(address, PANEL, upcoming), group)
    return quants, [scale] if offset is None else [scale, offset]


def add_group(
    format: Format, sums: Sums, words: Iterable[Vec], factors: Iterable[Vec], index: int, tokens: Tokens
) -> Sums:
    """Adds a group's products with each token. `factors` are its scale and, in some formats, its offset."""
    size = format.group_size
    xs = [x + index * (size + TRAILER) for x in tokens]
    products = dot(words, size, format.top, xs, size + 4 if format.zero else None)
    scale, *offsets = factors
    sums = tuple(fma(p.to(f32), scale * peek(x + size, f32), s) for p, x, s in zip(products, xs, sums, strict=True))
    for offset in offsets:
        sums = tuple(fma(offset, peek(x + size + 4, f32), so_far) for x, so_far in zip(xs, sums, strict=True))
    return sums


def _piece_size(type: Type, tokens: Tokens) -> int:
    """The values in one round of the loop: a group, or for a single token a whole block.

    There unpacking is most of the work, and this makes its shifts and places constants.
    """
    return FORMATS[type].group_size if type.is_quantized and len(tokens) > 1 else type.block_size


@inline
def piece_count(type: Type, length: int, tokens: Tokens) -> int:
    return length // _piece_size(type, tokens)


@inline
def add_piece(type: Type, sums: Sums, panel: int, piece: int, tokens: Tokens) -> Sums:
    if not type.is_quantized:
        return _add_floats(type, sums, panel, piece, tokens)
    format = FORMATS[type]
    n_groups = _piece_size(type, tokens) // format.group_size
    for index in (piece * n_groups + n for n in range(n_groups)):
        quants, factors = group_of(type, panel, index)
        sums = add_group(format, sums, quants.split(4 * PANEL), factors, index, tokens)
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

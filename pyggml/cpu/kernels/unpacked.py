"""A panel that meets many tokens is unpacked once, so that its tiles only multiply.

Each group becomes a byte for every quant, ordered like `Block.words`, and then the rows' f32 scales and offsets.
"""

from __future__ import annotations

from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.kernels.panels import PANEL
from pyggml.cpu.kernels.tiles import Sums, Tokens, add_group, group_of, no_sums
from pyggml.cpu.simd import f32, helper, inline, join, load, store, u8
from pyggml.graph.types import Type

_WORD = 4 * PANEL  # the bytes of four quants, or of one float, of each row


def _group_bytes(type: Type) -> int:
    return PANEL * FORMATS[type].group_size + 2 * _WORD


@inline
def group_count(type: Type, length: int) -> int:
    return length // FORMATS[type].group_size


def unpacked_bytes(type: Type, length: int) -> int:
    """What `unpack_panel` writes."""
    return group_count(type, length) * _group_bytes(type)


@inline
def store_group(type: Type, panel: int, index: int, groups: int) -> None:
    address, (quants, factors) = groups + index * _group_bytes(type), group_of(type, panel, index)
    store(address, quants)
    store(address + quants.lanes, join(factors))


@inline
def add_stored_group(type: Type, sums: Sums, groups: int, index: int, tokens: Tokens) -> Sums:
    format, address = FORMATS[type], groups + index * _group_bytes(type)
    n_quants = PANEL * format.group_size
    # Generators, because what is loaded early has to wait in a register.
    words = (load(address + i, u8, _WORD) for i in range(0, n_quants, _WORD))
    factors = (load(address + n_quants + i * _WORD, f32, PANEL) for i in range(1 if format.zero else 2))
    return add_group(format, sums, words, factors, index, tokens)


@helper
def unpack_panel(type: Type, panel: int, length: int, groups: int) -> None:
    for index in range(group_count(type, length)):
        store_group(type, panel, index, groups)


@helper
def multiply_unpacked(type: Type, groups: int, length: int, tokens: Tokens) -> Sums:
    """`multiply`, for what `unpack_panel` wrote."""
    sums = no_sums(tokens)
    for index in range(group_count(type, length)):
        sums = add_stored_group(type, sums, groups, index, tokens)
    return sums

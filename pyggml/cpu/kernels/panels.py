"""Weights are multiplied a panel at a time: `PANEL` rows, interleaved so that a vector's lanes are rows.

Nothing is then summed across lanes, and a panel is one stream of memory. Only the order of the bytes changes: each
unit of a block (a scale, or four bytes of quants) is followed by the same unit of the next row.
"""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import LANES, helper, inline, peek, store, u8, u16, u32
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import Type

PANEL = 2 * LANES  # two registers, so that each activation that is loaded serves twice

_UNITS = {1: u8, 2: u16, 4: u32}


@inline
def block_count(type: Type, length: int) -> int:
    return length // type.block_size


@inline
def interleave(type: Type, source: int, panel: int, block: int, row: int) -> None:
    """Moves one block of a row into its place."""
    offset = block * type.type_size
    for size in FORMATS[type].units if type.is_quantized else (type.type_size,):
        store(panel + offset * PANEL + row * size, peek(source + offset, _UNITS[size]))
        offset += size


@helper
def pack_panel(type: Type, weights: Tensor, index: int, i2: int, i3: int, panel: int) -> None:
    """Past the matrix's end, the last row is repeated."""
    n_blocks = block_count(type, weights.ne[0])
    span = max(1, block_count(type, 256))  # a piece of each row at a time, so that the writes stay in the cache
    start = 0
    while start < n_blocks:
        for row in range(PANEL):
            source = at(weights, min(index * PANEL + row, weights.ne[1] - 1), i2, i3)
            for block in range(start, min(start + span, n_blocks)):
                interleave(type, source, panel, block, row)
        start += span


class Pack(NamedTuple):
    weights: Tensor
    out: Tensor


@kernel
def packer(type: Type) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        weights, out = arguments(address, Pack)
        first, last = share_rows(out, task, n_tasks)
        for row in range(first, last):
            index, i2, i3 = row_of(out, row)
            pack_panel(type, weights, index, i2, i3, at(out, index, i2, i3))

    return run


def pack(plan: Plan, weights: Tensor, panels: Tensor) -> None:
    """Fills the panels."""
    plan.add_split(packer(weights.type), Pack(weights, panels), panels.nelements // panels.ne[0], panels.nbytes * 0.5)


def packed(plan: Plan, weights: Tensor) -> Tensor | None:
    """The panels of a constant, `[k * PANEL, n_panels, ...]`, which are filled before the plan first runs."""
    storage = weights.storage
    if storage is None or not storage.repack or not storage.size:
        return None
    if storage not in plan.to_pack:
        k, m, p, q = weights.ne
        plan.to_pack[storage] = weights, raw_tensor(weights.type, (k * PANEL, -(-m // PANEL), p, q))
    return plan.to_pack[storage][1]

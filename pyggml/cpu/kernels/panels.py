"""Weights are multiplied a panel at a time: `PANEL` rows, interleaved so that a vector's lanes are rows.

Nothing is then summed across lanes, and a panel is one stream of memory. Only the order of the bytes changes: each
unit of a block (a scale, or four bytes of quants) is followed by the same unit of the next row.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.cpu.arguments import Written, arguments, at, row_of, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.formats import FORMATS
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import (
    CACHE_LINE,
    LANES,
    Element,
    Vec,
    call_address,
    fetch_here,
    helper,
    inline,
    join,
    load,
    opaque,
    peek,
    prefetch_far,
    store,
    u8,
    u16,
    u32,
)
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F16, Type

PANEL = 2 * LANES  # two registers, so that each activation that is loaded serves twice
SUM_BYTES = 4 * PANEL  # of a token's results

QUAD = 16  # the bytes of each row that are transposed in registers


@functools.cache
def _moves_within(units: tuple[int, ...]) -> list[tuple[int, int]]:
    """The offset and size of each piece that is moved: four words where there are, even if some were moved before."""
    found = []
    index = 0
    while index < len(units):
        quads = [first for first in range(index, max(-1, index - 4), -1) if units[first : first + 4] == (4,) * 4]
        first = quads[0] if quads else index
        count = 4 if quads else 1
        found.append((sum(units[:first]), sum(units[first : first + count])))
        index = first + count
    return found


def moves_of_row(type: Type, length: int) -> NDArray[np.int64]:
    """What `panel_packer` does for rows of that length: the offset and the size of each piece, in order."""
    size = length // type.block_size * type.type_size
    period = type.type_size if type.is_quantized else QUAD
    first = _moves_within(FORMATS[type].units) if type.is_quantized else [(0, QUAD)]
    whole = np.arange(size // period)[:, None, None] * [period, 0] + first
    rest = [(offset, type.type_size) for offset in range(size - size % period, size, type.type_size)]
    return np.concatenate([whole.reshape(-1, 2), np.array(rest, np.int64).reshape(-1, 2)])


def moves(plan: Plan, type: Type, length: int) -> Tensor:
    """`moves_of_row` as a leaf."""
    return table(moves_of_row(type, length))


def _interleaved(first: Vec, second: Vec, width: int) -> list[Vec]:
    """Within each four lanes, `width` lanes of the two in turn: from their low halves, and from their high halves."""
    both = join([first, second])
    n = first.lanes
    pattern = (0, n, 1, n + 1) if width == 1 else (0, 1, n, n + 1)
    return [both[[four + half + lane for four in range(0, n, 4) for lane in pattern]] for half in (0, 2)]


def _quads(rows: list[int], upcoming: Iterator[int]) -> Vec:
    register = join([load(row, u32, 4) for row in rows])
    fetch_here(itertools.islice(upcoming, 1))
    return register


def transposed_in_fours(a: Vec, b: Vec, c: Vec, d: Vec) -> list[Vec]:
    """Each four lanes of the four vectors are a square, and each square is transposed."""
    pairs = zip(_interleaved(a, b, 1), _interleaved(c, d, 1), strict=True)
    return [word for first, second in pairs for word in _interleaved(first, second, 2)]


def _transposed(rows: list[int], upcoming: Iterator[int]) -> list[Vec]:
    """The four words at each of `LANES` addresses, as four vectors."""
    return transposed_in_fours(*(_quads(rows[start::4], upcoming) for start in range(4)))


def transposed(source: int, stride: int, upcoming: Iterator[int]) -> list[Vec]:
    """The next four words of each of a panel's rows, as four vectors. Between loads it fetches `upcoming` lines."""
    rows = _rows_from(source, stride)
    halves = _transposed(rows[:LANES], upcoming), _transposed(rows[LANES:], upcoming)
    return [join(pair) for pair in zip(*halves, strict=True)]


def _rows_from(source: int, stride: int) -> list[int]:
    """The addresses of a panel's rows. Left alone, LLVM would keep all their offsets on the stack."""
    fourths = [source]
    while len(fourths) < PANEL // 4:
        fourths.append(opaque(fourths[-1] + 4 * stride))
    return [fourth + n * stride for fourth in fourths for n in range(4)]


@inline
def move_unit(source: int, stride: int, to: int, unit: Element) -> None:
    for n, row in enumerate(_rows_from(source, stride)):
        store(to + n * unit.bits // 8, peek(row, unit))


@helper
def move_slowly(source: int, stride: int, n_rows: int, to: int, unit: Element, size: int) -> None:
    """One unit of `size` bytes. Past the matrix's end, the last row is repeated."""
    for row in range(PANEL):
        store(to + row * size, peek(source + min(row, n_rows - 1) * stride, unit))


@kernel
def panel_packer(halves: bool) -> Body:
    """Packs the first `n_rows` rows, or `PANEL` if there are more, and fetches the next. `halves`: of F16 values."""
    unit = u16 if halves else u32
    unit_size = unit.bits // 8

    @inline
    def move_quad(source: int, stride: int, to: int, upcoming: int) -> None:
        lines = (upcoming + line for line in range(CACHE_LINE, QUAD * PANEL, CACHE_LINE))
        for n, word in enumerate(transposed(source, stride, lines)):
            if halves:
                word = join([word.view(u16)[0::2], word.view(u16)[1::2]])
            store(to + n * 4 * PANEL, word)

    def run(source: int, stride: int, n_rows: int, moves: int, n_moves: int, panel: int) -> None:
        for move in range(moves, moves + 16 * n_moves, 16):
            offset = peek(move)
            size = peek(move + 8)
            start = source + offset
            to = panel + offset * PANEL
            upcoming = source + (stride + offset) * PANEL
            prefetch_far(upcoming)
            if size == QUAD and n_rows >= PANEL:
                move_quad(start, stride, to, upcoming)
            elif size == 2 and n_rows >= PANEL:
                move_unit(start, stride, to, u16)
            elif size == 1 and n_rows >= PANEL:
                move_unit(start, stride, to, u8)
            elif size == 2:
                move_slowly(start, stride, n_rows, to, u16, 2)
            elif size == 1:
                move_slowly(start, stride, n_rows, to, u8, 1)
            else:
                for skipped in range(0, size, unit_size):
                    move_slowly(start + skipped, stride, n_rows, to + skipped * PANEL, unit, unit_size)

    return run


class Pack(NamedTuple):
    weights: Tensor
    moves: Tensor
    out: Written
    packer: int


@kernel
def packer() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        weights, moves, out, pack_panel = arguments(address, Pack)
        first, last = share_rows(out, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(out, row)
            source = at(weights, i1 * PANEL, i2, i3)
            n_rows = weights.ne[1] - i1 * PANEL
            call_address(pack_panel, source, weights.nb[1], n_rows, at(moves), moves.ne[1], at(out, i1, i2, i3))

    return run


def pack(plan: Plan, weights: Tensor, panels: Tensor) -> None:
    """Fills the panels."""
    type = weights.type
    step = Pack(weights, plan.shared(moves, type, weights.ne[0]), panels, panel_packer(type is F16))
    plan.add_split(packer(), step, panels.nelements // panels.ne[0], panels.nbytes * 0.2)


def _panels_for(weights: Tensor, op: str) -> Tensor:
    k, m, p, q = weights.ne
    return raw_tensor(weights.type, (k * PANEL, -(-m // PANEL), p, q), op)


def packed(plan: Plan, weights: Tensor) -> Tensor | None:
    """The panels of a constant, `[k * PANEL, n_panels, ...]`, which are filled before the plan first runs."""
    storage = weights.storage
    if storage is None or not storage.repack or not storage.size:
        return None
    if storage not in plan.to_pack:
        plan.to_pack[storage] = weights, _panels_for(weights, "leaf")
    return plan.to_pack[storage][1]


def packed_now(plan: Plan, weights: Tensor) -> Tensor:
    """The panels of any weights, which a step fills in every run."""
    panels = _panels_for(weights, "panels")
    pack(plan, dense(plan, weights, weights.type), panels)
    return panels

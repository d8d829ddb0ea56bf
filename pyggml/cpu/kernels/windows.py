"""Adding and writing values into a part of a new tensor: the gradients of views and of `get_rows`, and pure writes."""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, row_of, share, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels import copies
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.values import WIDTH, read, write
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import clear_bytes, f32, peek, store
from pyggml.graph.ops.windows import through
from pyggml.graph.tensor import Tensor, overlaps_itself, raw_tensor
from pyggml.graph.types import F32

_CLEARED_AT_ONCE = 1 << 12  # bytes


class Clear(NamedTuple):
    out: Written  # contiguous
    size: int


@kernel
def clear() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        out, size = arguments(address, Clear)
        first, last = share(size, task, n_tasks, _CLEARED_AT_ONCE)
        clear_bytes(at(out) + first, last - first)

    return run


class Accumulate(NamedTuple):
    source: Tensor
    out: Written
    indices: Tensor  # I64 and contiguous, in place of the destination's i1; unused unless `indexed`
    indexed: int


@kernel
def accumulate() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        source, out, indices, indexed = arguments(address, Accumulate)
        length = source.ne[0]
        first, last = share_rows(source, task, n_tasks)
        for row in range(first, last):
            i1, i2, i3 = row_of(source, row)
            values = at(source, i1, i2, i3)
            sums = at(out, peek(at(indices) + 8 * row) if indexed else i1, i2, i3)
            if source.nb[0] == 4 and out.nb[0] == 4:
                for i in range(0, length, WIDTH):
                    write(F32, sums, i, read(F32, sums, i, length) + read(F32, values, i, length), length)
            else:
                for i in range(length):
                    place = sums + i * out.nb[0]
                    store(place, peek(place, f32) + peek(values + i * source.nb[0], f32))

    return run


def _clear(plan: Plan, node: Tensor) -> None:
    plan.add_split(clear(), Clear(node, node.nbytes), -(-node.nbytes // _CLEARED_AT_ONCE), node.nelements * 0.1)


def _accumulate(plan: Plan, step: Accumulate) -> None:
    """Rows that may meet are added by one task, so that no sum depends on the threads."""
    count = step.source.nelements
    if count:
        may_meet = step.indexed or overlaps_itself(step.out)
        n_shares = 1 if may_meet else count // step.source.ne[0]
        plan.add_split(accumulate(), step, n_shares, count * 0.25)


def _view_back(plan: Plan, node: Tensor) -> None:
    _clear(plan, node)
    for part, window in zip(node.src, node.params, strict=True):
        _accumulate(plan, Accumulate(part, through(node, window), part, indexed=False))


def _get_rows_back(plan: Plan, node: Tensor) -> None:
    rows, indices = node.src
    _clear(plan, node)
    _accumulate(plan, Accumulate(rows, node, checked_indices(plan, indices, node.ne[1]), indexed=True))


def _after_write(plan: Plan, node: Tensor) -> None:
    *operands, memory = node.src
    copies.copy(plan, memory, node)
    part = through(node, *node.params)
    if part.nelements:
        op = node.op.removeprefix("after_")
        copies.OPS[op](plan, raw_tensor(part.type, part.ne, op, (*operands, part), (), part.nb, node, part.offset))


OPS = {
    "view_back": _view_back,
    "get_rows_back": _get_rows_back,
    "after_cpy": _after_write,
    "after_set_rows": _after_write,
    "gradient": copies.OPS["cont"],
}

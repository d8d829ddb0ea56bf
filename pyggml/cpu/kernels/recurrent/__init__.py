"""The recurrent ops. A task takes a strip of the state through all the tokens, since strips never affect each other.

A strip comes from its slot once, stays in the L1 cache, and goes to a slot only where a token asks for that. The
arithmetic is the same for every token, so the cut into calls cannot change a result.

Each op has a file, and slots.py has what they share.
"""

from __future__ import annotations

from collections.abc import Callable

from pyggml.cpu.kernels.copies import converted, copy
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.recurrent import convolution, delta, scan
from pyggml.cpu.plan import Plan
from pyggml.graph.gradients.packing import unpacked
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor, overlaps_itself
from pyggml.graph.types import F32

_STEPS: dict[str, Callable[..., None]] = {
    "causal_conv": convolution.add_step,
    "delta_rule": delta.add_step,
    "selective_scan": scan.add_step,
}


def _checked_slots(plan: Plan, states: Tensor, reads: Tensor, writes: Tensor) -> list[Tensor]:
    return [checked_indices(plan, indices, states.ne[1], lowest=NO_SLOT) for indices in (reads, writes)]


def _lower(plan: Plan, node: Tensor) -> None:
    *operands, states, reads, writes = node.src
    slots = _checked_slots(plan, states, reads, writes)
    is_dense = states.nb[0] == 4 and not overlaps_itself(states)
    in_place = is_dense and plan.region(states) not in map(plan.region, operands)
    changed = states if in_place else converted(plan, states, F32)
    _STEPS[node.op](plan, *operands, node, changed, *slots)
    if not in_place:
        copy(plan, changed, states)


def _recurrence(plan: Plan, node: Tensor) -> None:
    """The same on a copy of the states, which follows the result."""
    *operands, states, reads, writes = node.src
    op, shape = node.params
    result, changed = unpacked(node, (shape, states.ne))
    if states.nelements:
        copy(plan, states, changed)
    if result.nelements:
        _STEPS[op](plan, *operands, result, changed, *_checked_slots(plan, states, reads, writes))


OPS = {**dict.fromkeys(_STEPS, _lower), "recurrence": _recurrence}

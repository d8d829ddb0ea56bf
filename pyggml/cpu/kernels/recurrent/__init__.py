"""The recurrent ops. A task takes a strip of the state through all the tokens, since strips never affect each other.

A strip comes from its slot once, stays in the L1 cache, and goes to a slot only where a token asks for that. The
arithmetic is the same for every token, so the cut into calls cannot change a result.

Each op has a file, and slots.py has what they share. So do their gradients, which share backward.py.
"""

from __future__ import annotations

from collections.abc import Callable

from pyggml.cpu.kernels.copies import contiguous, converted, copy, zeros
from pyggml.cpu.kernels.indices import checked_indices
from pyggml.cpu.kernels.recurrent import convolution, convolution_back, delta, delta_back, scan, scan_back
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
_BACKWARD_STEPS: dict[str, Callable[..., None]] = {
    "causal_conv": convolution_back.add_step,
    "delta_rule": delta_back.add_step,
    "selective_scan": scan_back.add_step,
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


def _recurrence_back(plan: Plan, node: Tensor) -> None:
    g, *operands, states, reads, writes = node.src
    op, shape, shapes = node.params
    g_out, g_after = unpacked(contiguous(plan, g), (shape, states.ne))
    *g_operands, g_before = unpacked(node, shapes)
    for gradient in g_operands:
        if gradient.nelements:
            copy(plan, zeros(gradient.ne), gradient)
    if not g_out.nelements:
        if states.nelements:
            copy(plan, g_after, g_before)
        return
    if states.nelements:
        copy(plan, states, g_before)
    slots = _checked_slots(plan, states, reads, writes)
    _BACKWARD_STEPS[op](plan, *operands, *g_operands, g_before, g_out, g_after, *slots)


OPS = {**dict.fromkeys(_STEPS, _lower), "recurrence": _recurrence, "recurrence_back": _recurrence_back}

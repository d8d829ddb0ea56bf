"""The recurrent ops in a form that writes no existing memory, and its backward rule."""

from __future__ import annotations

from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.gradients.packing import packed, unpacked
from pyggml.graph.tensor import Tensor

_SHARED_BY_HEADS = {"causal_conv": (), "delta_rule": (0, 1), "selective_scan": (3, 4)}  # q and k; B and C


def pure(node: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """A recurrent op's result, and its whole `states` afterwards, if they hold the given values before."""
    *operands, _, reads, writes = node.src
    shapes = node.ne, states.ne
    both = packed("recurrence", shapes, (*operands, states, reads, writes), (node.op, node.ne))
    result, states_after = unpacked(both, shapes)
    return result, states_after


def _recurrence(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    """Where heads share an operand, the kernel gives each head's part of its gradient."""
    op, result_shape = node.params
    *floats, _reads, _writes = node.src
    shapes = [source.ne for source in floats]
    if op == "causal_conv":
        shapes[1] = floats[1].transpose().ne  # a row for each tap
    for index in _SHARED_BY_HEADS[op]:
        d, _, n_tokens, _ = shapes[index]
        shapes[index] = d, result_shape[1], n_tokens, 1
    gradients = unpacked(packed("recurrence_back", shapes, (g, *node.src), (op, result_shape, tuple(shapes))), shapes)
    if op == "causal_conv":
        gradients[1] = gradients[1].transpose()
    for index in _SHARED_BY_HEADS[op]:
        gradients[index] = summed_to(gradients[index], floats[index].ne)
    return *gradients, None, None


RULES = {"recurrence": _recurrence}

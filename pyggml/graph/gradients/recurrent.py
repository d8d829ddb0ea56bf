"""The recurrent ops in a form that writes no existing memory, and its backward rule."""

from __future__ import annotations

from pyggml.graph.gradients.packing import packed, unpacked
from pyggml.graph.tensor import Tensor


def pure(node: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """A recurrent op's result, and its whole `states` afterwards, if they hold the given values before."""
    *operands, _, reads, writes = node.src
    shapes = node.ne, states.ne
    both = packed("recurrence", shapes, (*operands, states, reads, writes), (node.op, node.ne))
    result, states_after = unpacked(both, shapes)
    return result, states_after


def _recurrence(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    *floats, _reads, _writes = node.src
    shapes = [source.ne for source in floats]
    gradients = packed("recurrence_back", shapes, (g, *node.src), node.params)
    return *unpacked(gradients, shapes), None, None


RULES = {"recurrence": _recurrence}

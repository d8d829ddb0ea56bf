"""Reverse-mode differentiation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pyggml.graph import ops
from pyggml.graph.gradients.rules import RULES, Rule
from pyggml.graph.order import depth_first
from pyggml.graph.tensor import Tensor


def backward(
    seeds: Mapping[Tensor, Tensor], tensors: Sequence[Tensor], rules: Mapping[str, Rule] = RULES
) -> list[Tensor | None]:
    """Given the gradients of some results, those of `tensors`. None means that no result depends on one."""
    nodes = depth_first(seeds, set())
    on_a_path = set(tensors)
    for node in nodes:
        if not on_a_path.isdisjoint(node.src):
            on_a_path.add(node)
    gradients = dict(seeds)
    for node in reversed(nodes):
        if node in gradients and not on_a_path.isdisjoint(node.src):
            for source, part in zip(node.src, rules[node.op](node, gradients[node]), strict=True):
                if part is not None and source in on_a_path:
                    gradients[source] = ops.add(gradients[source], part) if source in gradients else part
    return [gradients.get(tensor) for tensor in tensors]

"""Copies of a graph's nodes, with some of their sources replaced."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pyggml.graph.order import depth_first
from pyggml.graph.tensor import Tensor, raw_tensor


def rebuilt(outputs: Iterable[Tensor], substitutes: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The outputs, as if they had been built from the substitutes, each of which has the layout of what it replaces.

    Nodes that depend on none of them are not copied.
    """
    outputs = list(outputs)
    copies = dict(substitutes)
    for node in depth_first(outputs, set(substitutes)):
        if any(source in copies for source in node.src):
            copies[node] = with_sources(node, tuple(copies.get(source, source) for source in node.src))
    return [copies.get(output, output) for output in outputs]


def with_sources(node: Tensor, sources: tuple[Tensor, ...]) -> Tensor:
    """The same op on other sources of the same layouts."""
    base = None
    offset = 0
    if node.base is not None:  # a view or a write, which lies in the memory of its last source
        base = sources[-1].base or sources[-1]
        offset = node.offset - node.src[-1].offset + sources[-1].offset
    copy = raw_tensor(node.type, node.ne, node.op, sources, node.params, node.nb, base, offset)
    copy.name = node.name
    return copy

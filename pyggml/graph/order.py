"""The order in which a graph's nodes take effect."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyggml.graph.tensor import Tensor


def depth_first(outputs: Iterable[Tensor], seen: set[Tensor]) -> list[Tensor]:
    """Every tensor behind `outputs` that is not yet in `seen`, each after its sources: ggml's order.

    It keeps its own stack, because a chain of ops may be longer than Python's recursion limit.
    """
    order: list[Tensor] = []
    path: list[Tensor] = []
    pending = [iter(outputs)]
    while pending:
        for source in pending[-1]:
            if source not in seen:
                seen.add(source)
                path.append(source)
                pending.append(iter(source.src))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order

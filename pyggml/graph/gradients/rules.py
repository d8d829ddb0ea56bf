"""The one table of backward rules, by op.

A rule gets a node and the F32 gradient of its result. It gives an F32 gradient for each of the node's sources, or None.
"""

from __future__ import annotations

from collections.abc import Callable

from pyggml.graph.gradients import copies, products, views
from pyggml.graph.tensor import Tensor

Rule = Callable[[Tensor, Tensor], tuple[Tensor | None, ...]]

RULES: dict[str, Rule] = {
    **copies.RULES,
    **products.RULES,
    **views.RULES,
}

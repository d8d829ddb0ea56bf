"""The one table of backward rules, by op.

A rule gets a node and the F32 gradient of its result. It gives an F32 gradient for each of the node's sources, or None
for indices. It builds them all, since those that nobody wants never run. A window, the op "view", has no rule here:
`backward` adds up all the windows on a tensor at once.
"""

from __future__ import annotations

from collections.abc import Callable

from pyggml.graph.gradients import (
    attention,
    convolution,
    copies,
    curvatures,
    custom,
    elementwise,
    operators,
    products,
    recurrent,
    rope,
    rows,
    views,
    writes,
)
from pyggml.graph.tensor import Tensor

Rule = Callable[[Tensor, Tensor], tuple[Tensor | None, ...]]

RULES: dict[str, Rule] = {
    **attention.RULES,
    **convolution.RULES,
    **copies.RULES,
    **curvatures.RULES,
    **elementwise.RULES,
    **recurrent.RULES,
    **products.RULES,
    **rope.RULES,
    **rows.RULES,
    **views.RULES,
    **writes.RULES,
    **operators.RULES,
    **custom.RULES,
}

"""Turns a graph's nodes into a plan. Each module of `kernels` names the ops that it lowers in its `OPS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pyggml.cpu.fusion import fuse
from pyggml.cpu.kernels import (
    attention,
    convolution,
    copies,
    custom,
    elementwise,
    encoders,
    losses,
    matmul,
    optimizer,
    ranking,
    recurrent,
    resampling,
    rope,
    rows,
    transposed,
    windows,
)
from pyggml.cpu.plan import Plan
from pyggml.graph.effects import overwritten_by
from pyggml.graph.ops.views import VIEW_OPS
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import BF16, F16, F32

Lowering = Callable[[Plan, Tensor], None]

# These compute in F32, and are given an F32 result whatever the node's type.
_ARITHMETIC: dict[str, Lowering] = {**elementwise.OPS, **rows.OPS, **rope.OPS, **convolution.OPS, **resampling.OPS}
_LOWERINGS: dict[str, Lowering] = {
    **_ARITHMETIC,
    **copies.OPS,
    **encoders.OPS,
    **ranking.OPS,
    **losses.OPS,
    **optimizer.OPS,
    **matmul.OPS,
    **transposed.OPS,
    **attention.OPS,
    **recurrent.OPS,
    **custom.OPS,
    **windows.OPS,
}


def lower(nodes: Sequence[Tensor], outputs: Sequence[Tensor], n_threads: int) -> Plan:
    """The plan that computes the nodes."""
    plan = Plan(nodes, n_threads)
    for node in fuse(plan, nodes, outputs):
        if node.op == "leaf" or node.op in VIEW_OPS or 0 in node.ne:
            continue
        plan.node = node
        if node.type in (F16, BF16) and node.op in _ARITHMETIC:
            exact = raw_tensor(F32, node.ne, node.op, node.src, node.params)
            _LOWERINGS[node.op](plan, exact)
            copies.copy(plan, exact, node)
        else:
            _LOWERINGS[node.op](plan, node)
        for changed in overwritten_by(node):
            plan.wrote(changed)
    return plan

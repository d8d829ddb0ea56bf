"""Replaces pairs of nodes with one node that does the work of both in a single pass over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from pyggml.cpu.plan import Plan, table
from pyggml.graph.effects import overwritten_by
from pyggml.graph.ops.elementwise import GATED
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32

_NORMS = ("rms_norm", "norm")
_MAX_WEIGHTS = 1 << 16


def _fused_op(outer: str, inner: Tensor, other: Tensor) -> str | None:
    """The op that computes `outer(inner, other)` from the sources of `inner`, followed by `other`."""
    same_shape = other.ne == inner.ne
    one_row = other.ne == (inner.ne[0], 1, 1, 1)
    if outer == "mul" and inner.op in GATED and same_shape:
        return GATED[inner.op]
    if outer == "mul" and inner.op in _NORMS and one_row:
        return inner.op
    if outer == "add" and inner.op in ("mul_mat", "mul_mat_back") and (same_shape or one_row):
        return inner.op
    return None


def _pairs(node: Tensor) -> list[tuple[str, Tensor, Tensor]]:
    """The ways to read the node as `outer(inner, other)`. To scale a norm is to give it a weight."""
    if node.type is not F32:
        return []
    if node.op == "scale" and node.src[0].op in _NORMS and not node.params[1] and node.ne[0] <= _MAX_WEIGHTS:
        return [("mul", node.src[0], table(np.full(node.ne[0], node.params[0], np.float32)))]
    if node.op in ("add", "mul"):
        a, b = node.src
        return [(node.op, a, b), (node.op, b, a)]
    return []


def fuse(plan: Plan, nodes: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The nodes to run. A fused one is a view of the later node of its pair, and takes that node's place."""
    uses = Counter([source for node in nodes for source in node.src])
    uses.update(outputs)
    overwritten = {plan.region(destination) for node in nodes for destination in overwritten_by(node)}
    replaced: dict[Tensor, Tensor | None] = {}
    for node in nodes:
        for outer, inner, other in _pairs(node):
            op = _fused_op(outer, inner, other)
            is_private = uses[inner] == 1 and inner.type is F32 and inner.ne == node.ne
            # The inner node will run later than it should have, so nothing may change its sources.
            if op and is_private and overwritten.isdisjoint(map(plan.region, inner.src)):
                fused = raw_tensor(F32, node.ne, op, (*inner.src, other), inner.params, base=node)
                fused.name = node.name
                replaced[inner] = None
                replaced[node] = fused
                break
    return filter(None, map(replaced.get, nodes, nodes))

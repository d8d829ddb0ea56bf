"""Replaces pairs of nodes with one node that does the work of both in a single pass over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from pyggml.cpu.plan import Plan
from pyggml.graph.ops.copies import WRITE_OPS
from pyggml.graph.ops.recurrent import RECURRENT_OPS
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32

_GATED = {"silu": "swiglu", "gelu": "geglu", "relu": "reglu", "gelu_erf": "geglu_erf", "gelu_quick": "geglu_quick"}


def overwritten_by(node: Tensor) -> Tensor | None:
    """The existing memory that a node changes, if any."""
    return node if node.op in WRITE_OPS else node.src[-3] if node.op in RECURRENT_OPS else None


def _fused_op(outer: str, inner: Tensor, other: Tensor) -> str | None:
    """The op that computes `outer(inner, other)` from the sources of `inner`, followed by `other`."""
    same_shape, one_row = other.ne == inner.ne, other.ne == (inner.ne[0], 1, 1, 1)
    if outer == "mul" and inner.op in _GATED and same_shape:
        return _GATED[inner.op]
    if outer == "mul" and inner.op in ("rms_norm", "norm") and one_row:
        return inner.op
    if outer == "add" and inner.op == "mul_mat" and (same_shape or one_row):
        return inner.op
    return None


def fuse(plan: Plan, nodes: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The nodes to run. A fused one is a view of the later node of its pair, and takes that node's place."""
    uses = Counter([source for node in nodes for source in node.src])
    uses.update(outputs)
    overwritten = set(map(plan.region, filter(None, map(overwritten_by, nodes))))
    replaced: dict[Tensor, Tensor | None] = {}
    for node in nodes:
        if node.op not in ("add", "mul") or node.type is not F32:
            continue
        for inner, other in (node.src, node.src[::-1]):
            op = _fused_op(node.op, inner, other)
            is_private = uses[inner] == 1 and inner.type is F32 and inner.ne == node.ne
            # The inner node will run later than it should have, so nothing may change its sources.
            if op and is_private and overwritten.isdisjoint(map(plan.region, inner.src)):
                fused = raw_tensor(F32, node.ne, op, (*inner.src, other), inner.params, base=node)
                fused.name = node.name
                replaced[inner], replaced[node] = None, fused
                break
    return filter(None, map(replaced.get, nodes, nodes))

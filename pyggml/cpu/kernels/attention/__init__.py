"""Flash attention: K and V are read in place, a tile of cells at a time, under a running softmax.

A first step lists the cells that the mask leaves visible, once for all layers, and only those are read. A prompt then
goes to a kernel whose lanes are tokens; a few tokens go to one whose lanes are a head's dimensions.
"""

from __future__ import annotations

from pyggml.cpu.kernels.attention import few_tokens, many_tokens
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.rows import bias_of
from pyggml.cpu.plan import Plan
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor


def _lower(plan: Plan, node: Tensor) -> None:
    q, k, v = node.src[:3]
    scoring = Scoring(*node.params)
    bias = bias_of(plan, scoring, node.src[3:], k.ne[1], q)
    operands = dense(plan, q), dense(plan, k, k.type), dense(plan, v, v.type)
    heads_differ = bias.mask.ne[2] > 1  # in what they see, so that they cannot share a pass over K and V
    design = many_tokens if heads_differ or q.ne[1] >= many_tokens.TOKENS * 3 // 8 else few_tokens
    design.attend(plan, *operands, bias, scoring, node)


OPS = {"flash_attn_ext": _lower}

"""Flash attention: K and V are read in place, a tile of cells at a time, under a running softmax.

A first step lists the cells that the mask leaves visible, once for all layers, and only those are read. A band of
tokens that see mostly the same cells, as in a prompt, goes to a kernel whose lanes are tokens. Any other token, as in
decoding one or many sequences, goes to a kernel whose lanes are a head's dimensions. The mask decides, at run time.
"""

from __future__ import annotations

from pyggml.cpu.kernels.attention import few_tokens, many_tokens, weighted_sums
from pyggml.cpu.kernels.attention.visible import visible
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.rows import bias_of
from pyggml.cpu.plan import Plan
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor

MIN_DENSITY = 3 / 8  # of a band's pairs of token and cell, so many must be visible for the band to pay


def _lower(plan: Plan, node: Tensor) -> None:
    q, k, v = node.src[:3]
    scoring = Scoring(*node.params)
    bias = bias_of(plan, scoring, node.src[3:], k.ne[1], q)
    operands = dense(plan, q), dense(plan, k, k.type), dense(plan, v, v.type)
    n_tokens, bands = q.ne[1], None
    heads_differ = bias.mask.ne[2] > 1  # in what they see, so that they cannot share a pass over K and V
    if heads_differ or n_tokens >= many_tokens.TOKENS * MIN_DENSITY:
        bands = plan.shared(
            visible, bias.mask, n_tokens, many_tokens.TOKENS, 0.0 if heads_differ else MIN_DENSITY, None
        )
        many_tokens.attend(plan, *operands, bands, bias, scoring, node)
    if not heads_differ:
        singles = plan.shared(visible, bias.mask, n_tokens, 1, 0.0, bands)
        few_tokens.attend(plan, *operands, singles, bias, scoring, node)


OPS = {"flash_attn_ext": _lower, "weighted_sums": weighted_sums.lower}

"""Backward rules for the ops that look at a whole row: norms, sums, softmax, the causal mask and the losses."""

from __future__ import annotations

import numpy as np

from pyggml.graph import ops
from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.gradients.elementwise import as_f32, result_in_f32, times_slope
from pyggml.graph.leaves import tensor
from pyggml.graph.ops.attention import Scoring, alibi_slopes
from pyggml.graph.ops.elementwise import weigh
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32


def _norm(node: Tensor, g: Tensor) -> tuple[Tensor]:
    """It does not read the node, which can therefore still fuse with its weight."""
    return (raw_tensor(F32, g.ne, f"{node.op}_back", (g, node.src[0]), node.params),)


def _sum(node: Tensor, g: Tensor) -> tuple[Tensor]:
    return (ops.repeat_4d(g, *node.src[0].ne),)


def _mean(node: Tensor, g: Tensor) -> tuple[Tensor]:
    length = node.src[0].ne[0]
    return _sum(node, ops.scale(g, 1 / max(length, 1)))


def _mix_rows(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    rows, shares = node.src
    by_token = g.permute(0, 2, 1, 3)  # [n, 1, n_tokens]
    of_rows = ops.mul(ops.repeat_4d(by_token, *rows.ne), shares.permute(1, 2, 0, 3))
    of_shares = ops.sum_rows(ops.mul(as_f32(rows), by_token))
    return of_rows, of_shares.reshape(*shares.ne)


def _of_mask(mask: Tensor, of_scores: Tensor, max_bias: float) -> Tensor:
    _, n_tokens, n_head, _ = of_scores.ne
    if max_bias > 0:
        of_scores = ops.mul(of_scores, tensor(alibi_slopes(n_head, max_bias)).reshape(1, 1, n_head))
    of_used_rows = summed_to(of_scores, (mask.ne[0], n_tokens, mask.ne[2], mask.ne[3]))
    return ops.pad(of_used_rows, 0, mask.ne[1] - n_tokens)


def _soft_max(node: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    scoring = Scoring(*node.params)
    weights = result_in_f32(node)
    expected = ops.sum_rows(weigh(g, weights))
    of_scores = weigh(ops.sub(g, expected), weights)
    gradients = [ops.scale(of_scores, scoring.scale)]
    if scoring.masked:
        gradients.append(_of_mask(node.src[1], of_scores, scoring.max_bias))
    if len(node.src) > len(gradients):  # raising a sink is the same as lowering all the scores of its head
        n_head = node.ne[2]
        gradients.append(ops.neg(summed_to(of_scores, (1, 1, n_head, 1))).reshape(n_head))
    return tuple(gradients)


def _diag_mask_inf(node: Tensor, g: Tensor) -> tuple[Tensor]:
    ones = ops.repeat_4d(tensor(np.ones(1, np.float32)), *g.ne[:2])
    positive_if_kept = ops.diag_mask_inf(ones, int(node.params[0]))
    return (times_slope("relu", g, positive_if_kept),)


RULES = {
    **dict.fromkeys(("norm", "rms_norm", "l2_norm"), _norm),
    **dict.fromkeys(("sum", "sum_rows"), _sum),
    "mean": _mean,
    "mix_rows": _mix_rows,
    "soft_max": _soft_max,
    "diag_mask_inf": _diag_mask_inf,
    "log_soft_max": lambda node, g: (g - ops.exp(node) * ops.sum_rows(g),),
    "token_losses": lambda node, g: (raw_tensor(F32, node.src[0].ne, "token_losses_back", (*node.src, g)), None),
}

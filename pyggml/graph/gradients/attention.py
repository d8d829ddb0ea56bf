"""The backward rule of flash attention."""

from __future__ import annotations

import numpy as np

from pyggml.graph import ops
from pyggml.graph.leaves import tensor
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32


def _summed_to(x: Tensor, like: Tensor) -> Tensor:
    """Adds up the neighbouring heads, and batches, that share a head of `like`."""
    size = x.ne[0] * x.ne[1]
    x = ops.sum_rows(x.reshape(size, x.ne[2] // like.ne[2], like.ne[2] * x.ne[3]).transpose().cont())
    x = ops.sum_rows(
        x.reshape(size * like.ne[2], -(-x.ne[2] // like.ne[2] // like.ne[3]), like.ne[3]).transpose().cont()
    )
    return x.reshape(*like.ne)


def _flash_attn_ext(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    scoring = Scoring(*node.params)
    q, k, v = (x.cast(F32) for x in node.src[:3])
    extras = list(node.src[3:])
    mask = extras.pop(0) if scoring.masked else None
    if scoring.window:
        is_seen = np.tri(q.ne[1], dtype=bool) & ~np.tri(q.ne[1], k=-scoring.window, dtype=bool)
        mask = tensor(np.where(is_seen, np.float16(0), np.float16(-np.inf)))
    scores = ops.mul_mat(k, q) * scoring.scale
    capped = ops.tanh(scores / (scoring.softcap or 1))
    weights = ops.soft_max_ext(capped * scoring.softcap if scoring.softcap else scores, mask, 1.0, scoring.max_bias)
    if extras:
        ops.soft_max_add_sinks(weights, extras[0])
    g_rows = g.permute(0, 2, 1).cont()
    g_weights = ops.mul_mat(v, g_rows)
    mean = ops.sum_rows(g_weights * weights)
    g_scores = weights * (g_weights - mean)
    gradients = []
    if scoring.masked:
        heads = np.arange(q.ne[2])
        whole = 1 << q.ne[2].bit_length() >> 1
        slopes = np.exp2(-max(scoring.max_bias, 0) * np.where(heads < whole, heads + 1, heads - whole + 0.5) / whole)
        x = g_scores * tensor(slopes.astype(np.float32).reshape(-1, 1, 1))
        n_kv, n_tokens, n_head, n_batches = x.ne
        _, n_rows, m2, m3 = node.src[3].ne
        x = ops.sum_rows(x.reshape(n_kv * n_tokens * m2, n_head // m2, n_batches).transpose().cont())
        x = ops.sum_rows(x.reshape(n_kv * n_tokens * m2 * m3, n_batches // m3).transpose().cont())
        gradients.append(ops.pad(x.reshape(n_kv, n_tokens, m2, m3), 0, n_rows - n_tokens))
    if extras:
        lost = ((ops.sum_rows(weights) - 1.0) * mean).permute(3, 0, 2, 1).cont()
        gradients.append(ops.sum_rows(lost.reshape(q.ne[1] * q.ne[3], q.ne[2])).reshape(q.ne[2]))
    if scoring.softcap:
        g_scores = g_scores * (1.0 - ops.sqr(capped))
    g_scores = g_scores * scoring.scale
    g_q = ops.mul_mat(k.transpose().cont(), g_scores)
    g_k = ops.mul_mat(q.transpose().cont(), g_scores.transpose().cont())
    g_v = ops.mul_mat(g_rows.transpose().cont(), weights.transpose().cont())
    return g_q, _summed_to(g_k, k), _summed_to(g_v, v), *gradients


RULES = {"flash_attn_ext": _flash_attn_ext}

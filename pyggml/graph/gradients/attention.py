"""The backward rule of flash attention. `cpu/kernels/attention/backward.py` has the formulas."""

from __future__ import annotations

from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.gradients.packing import packed, unpacked
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32

_ENOUGH_CELLS = 4096  # in all crews together, for many threads to share


def _n_crews(q: Tensor, k: Tensor) -> int:
    """The parts in which the kernel gives the gradients of K and V: one for each KV head, or more if those are few.

    Only shapes decide, since the parts change the order of a sum.
    """
    _, n_kv, n_head_kv, _ = k.ne
    _, _, n_head, n_batches = q.ne
    choices = (n for n in range(n_head_kv, n_head, n_head_kv) if n_head % n == 0)
    return next((n for n in choices if n * n_batches * n_kv >= _ENOUGH_CELLS), n_head)


def _flash_attn_ext(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    scoring = Scoring(*node.params)
    q, k, v, *extras = node.src
    if not (node.nelements and k.nelements):
        return (None,) * len(node.src)
    _, n_tokens, n_head, n_batches = q.ne
    summaries = raw_tensor(F32, (4, *q.ne[1:]), "flash_attn_ext_summaries", (g, node, *node.src), scoring)
    sources = g, summaries, *node.src

    by_crew = k.ne[1], _n_crews(q, k), n_batches
    shapes = q.ne, (k.ne[0], *by_crew), (v.ne[0], *by_crew)
    g_q, g_k, g_v = unpacked(packed("flash_attn_ext_back", shapes, sources, (scoring, shapes)), shapes)
    gradients = [g_q, summed_to(g_k, k.ne), summed_to(g_v, v.ne)]
    if scoring.masked:
        mask = extras.pop(0)
        gradients.append(raw_tensor(F32, mask.ne, "flash_attn_ext_mask_back", sources, (scoring, ())))
    if extras:
        by_query = summaries.view_4d(1, n_tokens, n_head, n_batches, *summaries.nb[1:], 3 * F32.type_size)
        gradients.append(summed_to(by_query.cont(), (1, 1, n_head, 1)).reshape(n_head))
    return tuple(gradients)


RULES = {"flash_attn_ext": _flash_attn_ext}

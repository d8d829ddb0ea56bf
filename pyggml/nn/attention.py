"""The one attention, for every model and every kind of cache."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.leaves import tensor
from pyggml.graph.ops.attention import causal_attention, weighted_sums
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F16, F32
from pyggml.kv.layouts import CacheLayout, attended_layers, check_keys_and_values
from pyggml.kv.store import Store
from pyggml.nn import layers
from pyggml.nn.step import LayerCache

WEIGHTS = "kq_soft_max"  # the name of the attention weights, [n_kv, n_tokens, n_head]


class _Scoring(NamedTuple):
    scale: float
    softcap: float
    sinks: Tensor | None


def split_heads(x: Tensor, n_head: int) -> Tensor:
    """`[head_dim * n_head, n_tokens]` as `[head_dim, n_head, n_tokens]`."""
    return x.reshape(x.ne[0] // n_head, n_head, x.ne[1])


def attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: LayerCache,
    *,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    wanted_only: bool = False,
) -> Tensor:
    """Stores `k` and `v` in `cache`, which is `step.cache[i]`, and lets `q` attend to all that its sequence holds.

    `q` `[k_dim, n_head, n_tokens]`, `k` `[k_dim, n_head_kv, n_tokens]` and `v` `[v_dim, n_head_kv, n_tokens]` give
    `[v_dim * n_head, n_tokens]`. `v` is None where the layout has `v_in_k`, and both are None with a `SharedLayout`.
    Scores are scaled, capped, then masked. `sinks` `[n_head]` are one more score for each head, which has no value.
    With `wanted_only`, the result has just the rows that `step.wanted_rows` keeps.
    """
    shared = cache.shared
    sources = attended_layers(shared.layouts) if shared.store is None else shared.store.sources
    source = sources.get(cache.index)
    owns_cache = source == cache.index
    has_keys = k is not None
    if source is None or owns_cache != has_keys:
        raise ShapeError(f"attention: block {cache.index} needs a CacheLayout and keys, or a SharedLayout and none")
    scoring = _Scoring(scale, softcap, sinks)
    if shared.store is None:
        heads = _without_cache(q, k, v, cache, source, scoring)
    else:
        heads = _with_cache(q, k, v, cache, shared.store, scoring, wanted_only)
    v_dim, n_head, n_tokens, _ = heads.ne
    return shared.tap(f"kqv_out-{cache.index}", heads.reshape(v_dim * n_head, n_tokens))


def _with_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: LayerCache, store: Store, scoring: _Scoring, wanted_only: bool
) -> Tensor:
    shared = cache.shared
    source = store.sources[cache.index]
    buffers = store.layers[source]
    cells = shared.inputs.cells[buffers.layout.window]
    mask = shared.inputs.masks[buffers.layout.window]
    if k is not None:
        shared.views[source] = buffers.append(k, v, cells, mask.ne[0])
        shared.writes += shared.views[source]
    keys, values = shared.views[source]  # [dim, n_kv, n_head_kv]
    wanted = shared.inputs.wanted
    if wanted_only and cache.drops_rows and wanted is not None:
        k_dim, n_head, n_tokens, _ = q.ne
        q = split_heads(ops.get_rows(ops.cont_2d(q, k_dim * n_head, n_tokens), wanted), n_head)
        mask = ops.get_rows(mask, wanted).cast(F16)
    queries = buffers.rotate_k(q).permute(0, 2, 1)  # [k_dim, n_tokens, n_head]

    if shared.flash and not shared.watches(_weights_name(cache)):
        scale, softcap, sinks = scoring
        heads = ops.flash_attn_ext(queries, keys, values, mask, scale, 0.0, softcap, rounded=shared.rounded)
        heads = _with_sinks(heads, sinks)
    else:
        # A product sums along rows, and here the sum is over cells: that is why V is best stored transposed.
        columns = _as_floats(values).transpose()  # [n_kv, v_dim, n_head_kv]
        if not buffers.v_transposed:
            columns = columns.cont()
        heads = _by_weights(queries, _as_floats(keys), columns, mask, cache, scoring)
    return buffers.rotate_v(heads)


def _without_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: LayerCache, source: int, scoring: _Scoring
) -> Tensor:
    """The tokens are a whole sequence, so their own keys and values are all there is."""
    shared = cache.shared
    layout = shared.layouts[source]
    assert isinstance(layout, CacheLayout)
    n_tokens = q.ne[2]
    if k is not None:
        check_keys_and_values(layout, k, v, n_tokens)
        if v is None:
            v = k.view_3d(layout.v_dim, layout.n_head_kv, n_tokens, k.nb[1], k.nb[2])
        shared.views[source] = k.permute(0, 2, 1), v.permute(0, 2, 1)
    keys, values = shared.views[source]  # [dim, n_tokens, n_head_kv]
    queries = q.permute(0, 2, 1)

    if shared.watches(_weights_name(cache)):
        mask = _causal_mask(n_tokens, layout.window)
        return _by_weights(queries, keys, values.transpose().cont(), mask, cache, scoring)
    heads = causal_attention(queries, keys, values, layout.window, scoring.scale, scoring.softcap)
    return _with_sinks(heads, scoring.sinks)


def _by_weights(
    queries: Tensor, keys: Tensor, columns: Tensor, mask: Tensor, cache: LayerCache, scoring: _Scoring
) -> Tensor:
    """What flash attention gives, by way of a tensor that holds the weights."""
    scores = ops.mul_mat(keys, queries)  # [n_kv, n_tokens, n_head]
    scores = layers.softcap(scores, scoring.softcap / scoring.scale)  # the same as capping after the scale
    weights = ops.soft_max_ext(scores, mask, scoring.scale)
    if scoring.sinks is not None:
        weights = ops.soft_max_add_sinks(weights, scoring.sinks)
    weights = cache.shared.tap(_weights_name(cache), weights)
    return weighted_sums(columns, weights).permute(0, 2, 1).cont()


def _weights_name(cache: LayerCache) -> str:
    return f"{WEIGHTS}-{cache.index}"


def _with_sinks(heads: Tensor, sinks: Tensor | None) -> Tensor:
    return heads if sinks is None else ops.flash_attn_ext_add_sinks(heads, sinks)


def _causal_mask(n_tokens: int, window: int | None) -> Tensor:
    is_seen = np.tri(n_tokens, dtype=bool)
    if window is not None:
        is_seen &= ~np.tri(n_tokens, k=-window, dtype=bool)
    return tensor(np.where(is_seen, np.float16(0), np.float16(-np.inf)))


def _as_floats(cached: Tensor) -> Tensor:
    return cached.cast(F32) if cached.type.is_quantized else cached

"""The ops of attention: rotary positions, masks, softmax, and the three fused as flash attention."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.graph import graph
from pyggml.graph.ops.matmul import mul_mat
from pyggml.graph.order import depth_first
from pyggml.graph.tensor import Tensor, check_types, mismatch, number, raw_tensor, repeats
from pyggml.graph.types import F16, F32, FLOATS, I32, REALS

ROPE_TYPE_NORMAL = 0
ROPE_TYPE_NEOX = 2
ROPE_TYPE_MROPE = 8
ROPE_TYPE_VISION = 24
ROPE_TYPE_IMROPE = 40


class Rotation(NamedTuple):
    """The arguments of `rope_ext` that decide its angles."""

    n_dims: int
    sections: tuple[int, ...]  # none, unless a token has four positions
    mode: int
    n_ctx_orig: int
    freq_base: float
    freq_scale: float
    ext_factor: float
    attn_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool
    direction: int  # -1 turns backwards, as a gradient does

    @property
    def n_pairs(self) -> int:
        """How many pairs turn."""
        return self.n_dims if self.mode == ROPE_TYPE_VISION else self.n_dims // 2


class Scoring(NamedTuple):
    """How scores become weights. The node's sources end with the mask, if `masked`, and then with any sinks."""

    masked: bool
    scale: float
    max_bias: float
    softcap: float = 0.0
    rounded: bool = False
    window: int = 0  # if not 0, it stands in for a mask: token i sees so many cells, the last of which is cell i


def rope(a: Tensor, b: Tensor, n_dims: int | None = None, mode: int = ROPE_TYPE_NORMAL) -> Tensor:
    """`rope_ext` with a base of 10,000 and no scaling; same shape as `a`."""
    return rope_ext(a, b, None, n_dims, mode)


def rope_ext(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    n_dims: int | None = None,
    mode: int = ROPE_TYPE_NORMAL,
    n_ctx_orig: int = 0,
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    *,
    truncate: bool = True,
) -> Tensor:
    """Rotates pairs of the first `n_dims` values of `a` `[head_dim, n_head, n_tokens]` by positions `b` `[n_tokens]`.

    A pair is two neighbours, or with `ROPE_TYPE_NEOX` two values `n_dims / 2` apart. Pair i turns by
    `position * freq_scale * freq_base ** (-2i / n_dims) / c[i]`. An `ext_factor` of 1 turns on YaRN, which leaves
    the fast pairs unscaled and multiplies `attn_factor` by `1 + 0.1 * ln(1 / freq_scale)`. The ends of its
    ramp are rounded outward to whole pairs, unless `truncate` is false.
    """
    if mode not in (ROPE_TYPE_NORMAL, ROPE_TYPE_NEOX):
        check_types("rope", FLOATS, a)
        raise mismatch("rope", f"the mode must be ROPE_TYPE_NORMAL or ROPE_TYPE_NEOX, not {mode!r}", a)
    scaling = freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow
    return _rope(a, b, c, n_dims, (), mode, n_ctx_orig, scaling, truncate)


def rope_multi(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int,
    sections: Sequence[int],
    mode: int = ROPE_TYPE_MROPE,
    n_ctx_orig: int = 0,
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    *,
    truncate: bool = True,
) -> Tensor:
    """`rope_ext` with NeoX's pairs and four positions for each token: `b` `[4 * n_tokens]` has a run for each kind.

    The four `sections` count the pairs that each kind turns: in runs with `ROPE_TYPE_MROPE`, and the first three in
    turn with `ROPE_TYPE_IMROPE`. `ROPE_TYPE_VISION` turns `n_dims` pairs, and each run starts at the highest frequency.
    """
    check_types("rope", FLOATS, a)
    sections = tuple(map(operator.index, sections))
    if mode not in (ROPE_TYPE_MROPE, ROPE_TYPE_IMROPE, ROPE_TYPE_VISION):
        raise mismatch("rope", f"the mode must be ROPE_TYPE_MROPE, _IMROPE or _VISION, not {mode!r}", a)
    if len(sections) != 4 or min(sections) < 0 or not 0 < sum(sections) <= a.ne[0]:
        raise mismatch("rope", f"sections must be four counts of pairs that fit a head, not {list(sections)}", a)
    if mode == ROPE_TYPE_VISION and 2 * n_dims != a.ne[0]:
        raise mismatch("rope", f"with ROPE_TYPE_VISION, n_dims must be half of ne[0], but is {n_dims}", a)
    scaling = freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow
    return _rope(a, b, c, n_dims, sections, mode, n_ctx_orig, scaling, truncate)


def _rope(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    n_dims: int | None,
    sections: tuple[int, ...],
    mode: int,
    n_ctx_orig: int,
    scaling: tuple[float, ...],
    truncate: bool,
) -> Tensor:
    check_types("rope", FLOATS, a)
    check_types("rope", (I32,), b)
    n_dims = a.ne[0] if n_dims is None else operator.index(n_dims)
    n_ctx_orig = operator.index(n_ctx_orig)
    r = Rotation._make((n_dims, sections, int(mode), n_ctx_orig, *map(number, scaling), bool(truncate), 1))
    positions_a_token = len(sections) or 1
    if b.ne != (a.ne[2] * positions_a_token, 1, 1, 1):
        wanted = "4 * n_tokens" if sections else "n_tokens"
        raise mismatch("rope", f"values [head_dim, n_head, n_tokens] need positions [{wanted}]", a, b)
    if n_dims % 2 or not 0 < n_dims <= a.ne[0]:
        raise mismatch("rope", f"n_dims must be even, positive and at most ne[0], but is {n_dims}", a)
    if not (0 < r.freq_base < math.inf and 0 < r.freq_scale < math.inf):
        raise mismatch("rope", f"freq_base ({r.freq_base}) and freq_scale ({r.freq_scale}) must be positive", a)
    if r.ext_factor and not (r.n_ctx_orig > 0 and r.beta_fast > 0 and r.beta_slow > 0 and r.freq_base != 1):
        raise mismatch("rope", "YaRN needs a positive n_ctx_orig, beta_fast and beta_slow, and a base other than 1", a)
    if c is not None:
        check_types("rope", (F32,), c)
        if c.ne[0] < r.n_pairs or not c.nelements:
            raise mismatch("rope", f"{r.n_pairs} frequency factors are needed", c)
    return raw_tensor(a.type, a.ne, "rope", (a, b) if c is None else (a, b, c), (r,))


def diag_mask_inf(a: Tensor, n_past: int = 0) -> Tensor:
    """`a` `[n_kv, n_tokens, ...]` with -inf wherever the column is past `n_past + row`; same shape."""
    check_types("diag_mask_inf", FLOATS, a)
    if operator.index(n_past) < 0:
        raise mismatch("diag_mask_inf", f"n_past must not be negative, but is {n_past}", a)
    return raw_tensor(a.type, a.ne, "diag_mask_inf", (a,), (float(min(n_past, a.ne[0])),))


def _mask(op: str, mask: Tensor | None, n_kv: int, queries: Tensor, max_bias: float) -> tuple[Tensor, ...]:
    if mask is None:
        if max_bias > 0:
            raise mismatch(op, "max_bias scales the mask, so it needs one", queries)
        return ()
    check_types(op, (F16, F32), mask)
    if mask.ne[0] != n_kv or mask.ne[1] < queries.ne[1] or not repeats(mask.ne[2:], queries.ne[2:]):
        problem = f"the mask must be [{n_kv}, {queries.ne[1]} or more], and repeat over the heads"
        raise mismatch(op, problem, queries, mask)
    return (mask,)


def alibi_slopes(n_head: int, max_bias: float) -> NDArray[np.float32]:
    """A geometric series over a power of two of heads, and steps in between for the heads after those."""
    whole = 1 << n_head.bit_length() >> 1
    heads = np.arange(n_head)
    exponents = np.where(heads < whole, heads + 1, heads - whole + 0.5)
    return np.asarray(np.exp2(-max(max_bias, 0.0) * exponents / whole), np.float32)


def soft_max(a: Tensor) -> Tensor:
    """The softmax of each row; same shape."""
    return soft_max_ext(a)


def soft_max_ext(a: Tensor, mask: Tensor | None = None, scale: float = 1.0, max_bias: float = 0.0) -> Tensor:
    """The softmax of each row of `a * scale + mask`, for `a` `[n_kv, n_tokens, n_head]` and `mask` `[n_kv, n_tokens]`.

    A positive `max_bias` multiplies the mask by each head's ALiBi slope. A score whose mask is -inf gets no
    weight, even if it is NaN, and a row that is wholly masked gives zeros.
    """
    check_types("soft_max", FLOATS, a)
    masks = _mask("soft_max", mask, a.ne[0], a, max_bias)
    return raw_tensor(a.type, a.ne, "soft_max", (a, *masks), Scoring(bool(masks), number(scale), number(max_bias)))


def weighted_sums(columns: Tensor, weights: Tensor) -> Tensor:
    """`mul_mat` of V `[n_kv, dv, n_head_kv]` and a softmax, except that a weight of 0 hides even NaN and infinity."""
    check_types("weighted_sums", FLOATS, columns, weights)
    product = mul_mat(columns, weights)
    return raw_tensor(F32, product.ne, "weighted_sums", (product, columns, weights))


def flash_attn_ext(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    *,
    rounded: bool = False,
) -> Tensor:
    """`softmax(q k * scale + mask) v`, without storing the weights.

    `q` `[d, n_tokens, n_head]`, `k` `[d, n_kv, n_head_kv]`, `v` `[dv, n_kv, n_head_kv]` and `mask` `[n_kv, n_tokens]`
    give F32 `[dv, n_head, n_tokens]`. `scale` defaults to `d ** -0.5`. A `logit_softcap` c turns the scaled scores
    into `c * tanh(x / c)`. `max_bias` is as in `soft_max_ext`. A cell whose mask is -inf has no effect, whatever it
    holds, and a token that sees nothing gives zeros. `rounded` allows products of 16-bit integers, which are about as
    exact as F16 for queries up to 1e17, and on x86 make long prompts faster.
    """
    op = "flash_attn_ext"
    check_types(op, FLOATS, q)
    check_types(op, REALS, k, v)
    queries_fit = q.ne[0] == k.ne[0] > 0 and repeats(k.ne[2:], q.ne[2:])
    values_fit = k.ne[1:] == v.ne[1:]
    if not (queries_fit and values_fit):
        problem = "q [d, n_tokens, n_head] needs k [d, n_kv, n_head_kv] and v [dv, n_kv, n_head_kv]"
        raise mismatch(op, f"{problem}, where n_head_kv divides n_head", q, k, v)
    masks = _mask(op, mask, k.ne[1], q, max_bias)
    scale = q.ne[0] ** -0.5 if scale is None else scale
    scoring = Scoring(bool(masks), number(scale), number(max_bias), number(logit_softcap), bool(rounded))
    return raw_tensor(F32, (v.ne[0], q.ne[2], q.ne[1], q.ne[3]), op, (q, k, v, *masks), scoring)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float, softcap: float) -> Tensor:
    """`flash_attn_ext` of a sequence with itself. A token sees its own cell and earlier ones, `window` at most.

    It needs no mask, so its memory is linear in the tokens. Its bits are the same with any number of threads.
    """
    plain = flash_attn_ext(q, k, v, None, scale, 0.0, softcap)
    n_tokens = q.ne[1]
    if k.ne[1] != n_tokens or (window is not None and window < 1):
        raise mismatch("causal_attention", "there must be a key for each query, and any window must be positive", q, k)
    scoring = Scoring(*plain.params)._replace(window=min(window or n_tokens, n_tokens))
    return raw_tensor(F32, plain.ne, plain.op, plain.src, scoring)


def _add_sinks(op: str, a: Tensor, sinks: Tensor, n_operands: int) -> Tensor:
    name = f"{op}_add_sinks"
    check_types(name, FLOATS, a)
    check_types(name, (F32,), sinks)
    if a.op != op or len(a.src) != n_operands + a.params[0]:
        raise mismatch(name, f"the first operand must be the result of {op}, without sinks so far", a)
    if sinks.ne != (a.src[0].ne[2], 1, 1, 1) or a in depth_first([sinks], set()):
        raise mismatch(name, "there must be one sink for each head, not computed from the result", a.src[0], sinks)
    if graph.is_in_a_graph(a):
        raise mismatch(name, "this changes the node, so call it before the node joins a graph", a)
    object.__setattr__(a, "src", (*a.src, sinks))
    return a


def soft_max_add_sinks(a: Tensor, sinks: Tensor) -> Tensor:
    """Gives each head of the softmax `a` one more score, `sinks` `[n_head]`, whose weight is dropped.

    As in ggml this changes `a` itself, so call it before `a` joins a graph.
    """
    return _add_sinks("soft_max", a, sinks, 1)


def flash_attn_ext_add_sinks(a: Tensor, sinks: Tensor) -> Tensor:
    """As `soft_max_add_sinks`, for the result `a` of `flash_attn_ext` and `sinks` `[n_head]`."""
    return _add_sinks("flash_attn_ext", a, sinks, 3)

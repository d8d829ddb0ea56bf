"""Ops that carry a state from token to token. It lies in a slot, a row of `states`, which they change in place."""

from __future__ import annotations

import operator

import numpy as np

from pyggml.graph.leaves import new_tensor, tensor
from pyggml.graph.ops.copies import concat, cont_2d, contiguous_as, get_rows, pad_ext
from pyggml.graph.ops.elementwise import softplus
from pyggml.graph.tensor import Tensor, check_types, check_writable, mismatch, raw_tensor, repeats
from pyggml.graph.types import F32, FLOATS, I32

# Their sources end with states, reads and writes.
RECURRENT_OPS = frozenset({"causal_conv", "delta_rule", "selective_scan"})
NO_SLOT = -1


def _check_slots(op: str, size: int, n_tokens: int, states: Tensor, reads: Tensor, writes: Tensor) -> None:
    check_types(op, (F32,), states)
    check_types(op, (I32,), reads, writes)
    if states.ne != (size, states.ne[1], 1, 1):
        raise mismatch(op, f"the states must be [{size}, n_slots]", states)
    if not reads.ne == writes.ne == (n_tokens, 1, 1, 1):
        raise mismatch(op, f"reads and writes must be [{n_tokens}], a slot or -1 for each token", reads, writes)
    check_writable(op, states)


def causal_conv(x: Tensor, kernel: Tensor, states: Tensor, reads: Tensor, writes: Tensor) -> Tensor:
    """Each channel of `x` `[channels, n_tokens]` convolved along the tokens with `kernel` `[taps, channels]`.

    The last tap meets the token itself. The result is F32, in the shape of `x`. A state is the last inputs,
    `[channels, taps - 1]` with the oldest first, as one row of F32 `states` `[channels * (taps - 1), n_slots]`.
    Before token t it is loaded from slot `reads[t]`, and after it stored in slot `writes[t]`; both are I32
    `[n_tokens]`. A read of -1 carries on from the token before, or from zeros, and a write of -1 stores nothing.
    """
    check_types("causal_conv", FLOATS, x, kernel)
    channels, n_tokens, *rest = x.ne
    taps = kernel.ne[0]
    if rest != [1, 1] or kernel.ne[1:] != (channels, 1, 1) or not taps:
        raise mismatch("causal_conv", "values [channels, n_tokens] need a kernel [taps, channels]", x, kernel)
    _check_slots("causal_conv", channels * (taps - 1), n_tokens, states, reads, writes)
    return raw_tensor(F32, x.ne, "causal_conv", (x, kernel, states, reads, writes))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, reads: Tensor, writes: Tensor
) -> Tensor:
    """The gated delta rule. For each token and head, `S *= exp(g); S += outer(k, beta * (v - k @ S))` gives `q @ S`.

    `q` and `k` `[d, n_k, n_tokens]`, `v` `[dv, n_v, n_tokens]`, and `g` and `beta` `[n_v, n_tokens]` give F32 in the
    shape of `v`. Head j of `v` uses head `j % n_k` of `q` and `k`. A state is `[dv, d, n_v]`, as one row of F32
    `states` `[dv * d * n_v, n_slots]`. `reads` and `writes` are as in `causal_conv`.
    """
    check_types("delta_rule", FLOATS, q, k, v, g, beta)
    dv, n_v, n_tokens, n_batches = v.ne
    if q.ne != k.ne or k.ne[2:] != (n_tokens, 1) or n_batches != 1 or not repeats(k.ne[1:2], (n_v,)):
        problem = "q and k [d, n_k, n_tokens] need v [dv, n_v, n_tokens], where n_k divides n_v"
        raise mismatch("delta_rule", problem, q, k, v)
    if not g.ne == beta.ne == (n_v, n_tokens, 1, 1):
        raise mismatch("delta_rule", f"g and beta must be [{n_v}, {n_tokens}], a number for each head of v", g, beta)
    _check_slots("delta_rule", dv * k.ne[0] * n_v, n_tokens, states, reads, writes)
    return raw_tensor(F32, v.ne, "delta_rule", (q, k, v, g, beta, states, reads, writes))


def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, states: Tensor, reads: Tensor, writes: Tensor
) -> Tensor:
    """Mamba's recurrence. For each token and head, `S = S * exp(dt * A) + outer(B, dt * x)` gives `C @ S`.

    `x` `[dx, n_head, n_tokens]`, the time steps `dt` `[n_head, n_tokens]`, and `B` and `C` `[d, n_groups, n_tokens]`
    give F32 in the shape of `x`. Neighbouring heads share a group. `A` is `[1, n_head]` in Mamba-2, and `[d, n_head]`
    in Mamba-1. A state is `[dx, d, n_head]`, as one row of F32 `states` `[dx * d * n_head, n_slots]`. `reads` and
    `writes` are as in `causal_conv`.
    """
    check_types("selective_scan", FLOATS, x, dt, A, B, C)
    dx, n_head, n_tokens, n_batches = x.ne
    d = B.ne[0]
    if B.ne != C.ne or B.ne[2:] != (n_tokens, 1) or n_batches != 1 or not repeats(B.ne[1:2], (n_head,)):
        problem = "B and C [d, n_groups, n_tokens] need x [dx, n_head, n_tokens], where n_groups divides n_head"
        raise mismatch("selective_scan", problem, x, B, C)
    if dt.ne != (n_head, n_tokens, 1, 1) or A.ne not in ((1, n_head, 1, 1), (d, n_head, 1, 1)):
        raise mismatch("selective_scan", f"dt must be [{n_head}, {n_tokens}], and A [1 or {d}, {n_head}]", dt, A)
    _check_slots("selective_scan", dx * d * n_head, n_tokens, states, reads, writes)
    return raw_tensor(F32, x.ne, "selective_scan", (x, dt, A, B, C, states, reads, writes))


def ssm_conv(sx: Tensor, c: Tensor) -> Tensor:
    """ggml's form of `causal_conv`, whose caller puts the past inputs before the new ones.

    `sx` `[taps - 1 + n_tokens, channels, n_seqs]` and `c` `[taps, channels]` give F32 `[channels, n_tokens, n_seqs]`.
    """
    check_types("ssm_conv", FLOATS, sx, c)
    length, channels, n_seqs, n_batches = sx.ne
    n_past = c.ne[0] - 1
    if c.ne[1:] != (channels, 1, 1) or n_batches != 1 or not 0 <= n_past <= length:
        raise mismatch("ssm_conv", "[taps - 1 + n_tokens, channels, n_seqs] needs a kernel [taps, channels]", sx, c)
    x = cont_2d(sx.transpose(), channels, length * n_seqs)
    no_slots = tensor(np.full(length * n_seqs, NO_SLOT, "i4"))
    y = causal_conv(x, c, new_tensor(F32, channels * n_past, 0), no_slots, no_slots)
    return y.view_3d(channels, length - n_past, n_seqs, y.nb[1], length * y.nb[1], n_past * y.nb[1]).cont()


def gated_delta_net(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, K: int = 1) -> Tensor:
    """ggml's form of `delta_rule`, for `n_seqs` sequences of one length. It divides `q` by `sqrt(d)` itself.

    `q`, `k` and `v` are `[d, heads, n_tokens, n_seqs]`, `g` and `beta` `[1, n_v, n_tokens, n_seqs]`, and `state`
    `[d, d, n_v, n_seqs]`, keys innermost. The result's rows of `d * n_v` values hold all the outputs, and then the
    states after the last `K` tokens, the latest first.
    """
    check_types("gated_delta_net", FLOATS, q, k, v, g, beta, state)
    d, n_v, n_tokens, n_seqs = v.ne
    if q.ne != k.ne or k.ne != (d, k.ne[1], n_tokens, n_seqs) or state.ne != (d, d, n_v, n_seqs):
        problem = "q, k and v [d, heads, n_tokens, n_seqs] need a state [d, d, n_v, n_seqs]"
        raise mismatch("gated_delta_net", problem, q, k, v, state)
    if not g.ne == beta.ne == (1, *v.ne[1:]) or operator.index(K) < 1 or not v.nelements:
        raise mismatch(
            "gated_delta_net", "g and beta must be [1, n_v, n_tokens, n_seqs], not empty, and K positive", g, beta
        )
    start = state.transpose().cast(F32).reshape(d * d * n_v, n_seqs)
    states, reads, writes = _slots_of_sequences(start, n_tokens, K)
    q, k, v = (contiguous_as(x, *x.ne[:2], n_tokens * n_seqs) for x in (q * d**-0.5, k, v))
    g, beta = (contiguous_as(x, n_v, n_tokens * n_seqs) for x in (g, beta))
    outputs = delta_rule(q, k, v, g, beta, states, reads, writes)
    kept = states.view_2d(d * d * n_v, K * n_seqs, states.nb[1])
    kept = kept.reshape(d, d, n_v * K * n_seqs).transpose()
    return concat(outputs.reshape(d * n_v, n_tokens * n_seqs), cont_2d(kept, d * n_v, d * K * n_seqs), 1)


def ssm_scan(s: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, ids: Tensor, K: int = 1) -> Tensor:
    """ggml's form of `selective_scan`, for `n_seqs` sequences of one length. It takes the softplus of `dt` itself.

    `x` is `[dx, n_head, n_tokens, n_seqs]`, `dt` `[n_head, n_tokens, n_seqs]`, and `B` and `C`
    `[d, n_groups, n_tokens, n_seqs]`. I32 `ids` `[n_seqs]` picks each sequence's state from `s` `[d, dx, n_head, n]`.
    The result is one row, with all the outputs, and then the states after the last `K` tokens, the latest first.
    """
    check_types("ssm_scan", FLOATS, s, x, dt, A, B, C)
    check_types("ssm_scan", (I32,), ids)
    dx, n_head, n_tokens, n_seqs = x.ne
    d = s.ne[0]
    if s.ne[1:3] != (dx, n_head) or B.ne != C.ne or B.ne != (d, B.ne[1], n_tokens, n_seqs):
        problem = "x [dx, n_head, n_tokens, n_seqs] needs s [d, dx, n_head, n], B and C [d, n_groups, n_tokens, n_seqs]"
        raise mismatch("ssm_scan", problem, s, x, B, C)
    is_empty = not (x.nelements and d)
    if dt.ne != (n_head, n_tokens, n_seqs, 1) or ids.ne != (n_seqs, 1, 1, 1) or operator.index(K) < 1 or is_empty:
        problem = "dt must be [n_head, n_tokens, n_seqs], ids [n_seqs], nothing empty, and K positive"
        raise mismatch("ssm_scan", problem, dt, ids)
    size = d * dx * n_head
    picked = get_rows(contiguous_as(s, size, s.ne[3]), ids)
    start = cont_2d(picked.reshape(d, dx, n_head * n_seqs).transpose(), size, n_seqs)
    states, reads, writes = _slots_of_sequences(start, n_tokens, K)
    x, B, C = (contiguous_as(operand, *operand.ne[:2], n_tokens * n_seqs) for operand in (x, B, C))
    dt = contiguous_as(softplus(dt.cast(F32)), n_head, n_tokens * n_seqs)
    outputs = selective_scan(x, dt, A, B, C, states, reads, writes)
    kept = states.view_2d(size, K * n_seqs, states.nb[1])
    kept = kept.reshape(dx, d, n_head * K * n_seqs).transpose()
    return concat(outputs.reshape(outputs.nelements), cont_2d(kept, kept.nelements, 1), 0)


def _slots_of_sequences(start: Tensor, n_tokens: int, n_kept: int) -> tuple[Tensor, Tensor, Tensor]:
    """States, reads and writes for sequences of one length that begin in the rows of `start` `[size, n_seqs]`.

    The first `n_kept * n_seqs` slots receive the states after the last tokens, the latest first.
    """
    n_seqs = start.ne[1]
    states = pad_ext(start, 0, 0, n_kept * n_seqs)
    seq, token = np.divmod(np.arange(n_seqs * n_tokens, dtype=np.int32), n_tokens)
    age = n_tokens - 1 - token
    reads = np.where(token == 0, n_kept * n_seqs + seq, NO_SLOT)
    writes = np.where(age < n_kept, age * n_seqs + seq, NO_SLOT)
    return states, tensor(reads), tensor(writes)

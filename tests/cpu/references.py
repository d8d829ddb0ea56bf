"""The ops in NumPy, on 4-D float64 arrays whose shape is `ne` reversed."""

import math

import numpy as np


def tiled(b, like):
    return np.tile(b, [n // m for n, m in zip(like.shape, b.shape, strict=True)])


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
}


def swiglu_oai(a, b, alpha, limit):
    x = np.minimum(a, limit)
    return x * sigmoid(alpha * x) * (np.clip(b, -limit, limit) + 1)


def norm(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def rms_norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def per_head(a, like):
    """Each matrix of `a`, repeated for the neighbouring matrices of `like` that it serves."""
    return a.repeat(like.shape[0] // a.shape[0], 0).repeat(like.shape[1] // a.shape[1], 1)


def mul_mat(a, b):
    return b @ per_head(a, b).swapaxes(-1, -2)


def mul_mat_id(experts, b, ids):
    rows = np.tile(b[0], (1, ids.shape[-1] // b.shape[2], 1))
    return np.einsum("tumk,tuk->tum", experts[0][ids[0, 0]], rows)


def get_rows(a, indices):
    return np.take_along_axis(a, indices[0][..., None], 2)


def set_rows(a, rows, indices):
    result = a.copy()
    for i3, i2, i1 in np.ndindex(rows.shape[:3]):
        result[i3, i2, indices[0, i3 % indices.shape[1], i2 % indices.shape[2], i1]] = rows[i3, i2, i1]
    return result


def rope(
    x, positions, factors, n_dims, mode, n_ctx_orig, base, scale, yarn, magnitude, beta_fast, beta_slow, whole=True
):
    pairs = np.arange(n_dims // 2)
    plain = base ** (-2 * pairs / n_dims) / (1 if factors is None else factors.ravel())
    frequencies = plain * scale
    if yarn:
        low, high = (n_dims * np.log(n_ctx_orig / (2 * np.pi * b)) / (2 * np.log(base)) for b in (beta_fast, beta_slow))
        low, high = (np.floor(low), np.ceil(high)) if whole else (low, high)
        keep = np.interp(pairs, [max(low, 0), min(high, n_dims - 1)], [yarn, 0])
        frequencies, magnitude = plain * keep + frequencies * (1 - keep), magnitude * (1 - 0.1 * np.log(scale))
    first, second = (pairs, pairs + n_dims // 2) if mode else (2 * pairs, 2 * pairs + 1)
    turned = (x[..., first] + 1j * x[..., second]) * magnitude * np.exp(1j * positions.reshape(-1, 1, 1) * frequencies)
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def alibi_slopes(n_head, max_bias):
    """As the ALiBi paper builds them: any heads past a power of two take every other slope of the next one."""
    whole = 2 ** math.floor(math.log2(n_head))
    series = [[2 ** (-max_bias * (i + 1) / n) for i in range(n)] for n in (whole, 2 * whole)]
    return np.array(series[0] + series[1][0::2][: n_head - whole]).reshape(-1, 1, 1)


def soft_max(x, mask=None, scale=1.0, max_bias=0.0, sinks=None):
    x = x * scale
    if mask is not None:
        x = x + tiled(mask[:, :, : x.shape[2]], x) * alibi_slopes(x.shape[1], max_bias)
    weights = np.exp(x)
    whole = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks.reshape(-1, 1, 1)))
    return weights / np.where(whole > 0, whole, 1)


def attention(q, k, v, mask, scale, max_bias=0.0, softcap=0.0, sinks=None):
    scores = mul_mat(k, q) * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    return (soft_max(scores, mask, 1.0, max_bias, sinks) @ per_head(v, q)).swapaxes(1, 2)


def recurrence(step, states, reads, writes):
    """The results of `state, result = step(token, state)`, and the states afterwards, all in one row."""
    states, results = states[0, 0].copy(), []
    state = np.zeros(states.shape[1])
    for token, (read, write) in enumerate(zip(reads.ravel(), writes.ravel(), strict=True)):
        state, result = step(token, state if read < 0 else states[read].copy())
        results.append(result.ravel())
        if write >= 0:
            states[write] = state.ravel()
    return np.concatenate([*results, states.ravel()])


def causal_conv(x, kernel, *slots):
    def step(token, state):
        window = np.vstack([state.reshape(-1, x.shape[3]), x[0, 0, token]])
        return window[1:], (window * kernel[0, 0].T).sum(0)

    return recurrence(step, *slots)


def delta_rule(q, k, v, g, beta, *slots):
    n_v, dv = v.shape[2:]
    q, k = (np.tile(x[0], (1, n_v // x.shape[2], 1)) for x in (q, k))

    def step(t, state):
        state = state.reshape(n_v, -1, dv) * np.exp(g[0, 0, t, :, None, None])
        change = beta[0, 0, t, :, None] * (v[0, t] - np.einsum("hk,hkv->hv", k[t], state))
        state = state + np.einsum("hk,hv->hkv", k[t], change)
        return state, np.einsum("hk,hkv->hv", q[t], state)

    return recurrence(step, *slots)


def ssm_conv(sx, kernel):
    return np.einsum("sctk,ck->stc", np.lib.stride_tricks.sliding_window_view(sx[0], kernel.shape[3], 2), kernel[0, 0])

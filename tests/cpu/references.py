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


def log_soft_max(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def cross_entropy_loss(logits, probabilities):
    return -(log_soft_max(logits) * probabilities).sum(-1).mean()


def token_losses(logits, targets):
    return -log_soft_max(logits[0, 0])[np.arange(targets.size), targets.ravel()]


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


def selective_scan(x, dt, A, B, C, *slots):
    n_head, dx = x.shape[2:]
    B, C = (np.repeat(each[0], n_head // each.shape[2], axis=1) for each in (B, C))

    def step(t, state):
        time_step = dt[0, 0, t, :, None]
        decay = np.exp(time_step * A[0, 0])
        state = state.reshape(n_head, -1, dx) * decay[..., None] + np.einsum("hd,hx->hdx", B[t], time_step * x[0, t])
        return state, np.einsum("hd,hdx->hx", C[t], state)

    return recurrence(step, *slots)


def ssm_scan(s, x, dt, A, B, C, ids, n_kept):
    n_head = x.shape[2]
    B, C = (np.repeat(each, n_head // each.shape[2], axis=2) for each in (B, C))
    state = s[ids.ravel().astype(int)]  # (n_seqs, n_head, dx, d)
    outputs = []
    kept = []
    for t in range(x.shape[1]):
        time_step = np.logaddexp(0, dt[0, :, t, :, None, None])
        state = state * np.exp(time_step * A[0, 0, :, None]) + time_step * x[:, t, :, :, None] * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(-1))
        kept.insert(0, state)
    return np.concatenate([np.stack(outputs, 1).ravel(), np.ravel(kept[:n_kept])])


def ssm_conv(sx, kernel):
    return np.einsum("sctk,ck->stc", np.lib.stride_tricks.sliding_window_view(sx[0], kernel.shape[3], 2), kernel[0, 0])


def gated_delta_net(q, k, v, g, beta, state, n_kept):
    n_tokens, d = v.shape[1], v.shape[3]
    outputs, kept = [], []
    for s in range(len(v)):
        states = np.vstack([np.zeros((n_tokens, state[s].size)), state[s].swapaxes(1, 2).ravel()])[None, None]
        reads, writes = np.array([n_tokens] + [-1] * (n_tokens - 1)), np.arange(n_tokens)[::-1]
        gates = (x[s].reshape(1, 1, n_tokens, -1) for x in (g, beta))
        both = delta_rule(q[s, None] / d**0.5, k[s, None], v[s, None], *gates, states, reads, writes)
        outputs.append(both[: v[s].size])
        kept.append(both[v[s].size :].reshape(-1, *state[s].shape)[:n_kept].swapaxes(2, 3))
    return np.concatenate([*outputs, np.stack(kept, 1).ravel()])


def rope_multi(x, positions, kinds, powers, n_dims, factors=None):
    """`kinds` and `powers` spell out each pair's position and frequency."""
    n, result = len(kinds), x.copy()
    angles = positions.reshape(4, -1)[kinds].T[:, None] * 1e4 ** (-2 * np.array(powers) / n_dims)
    if factors is not None:
        angles = angles / factors.ravel()[:n]
    turned = (x[..., :n] + 1j * x[..., n : 2 * n]) * np.exp(1j * angles)
    result[..., :n], result[..., n : 2 * n] = turned.real, turned.imag
    return result


def patches(x, kernel, s0, s1, p0, p1, d0=1, d1=1, padding=0.0):
    """(batch, channel, y, x, ky, kx), for a kernel of (kh, kw)."""
    padded = np.pad(x, [(0, 0), (0, 0), (p1, p1), (p0, p0)], constant_values=padding)
    reach = (kernel[0] - 1) * d1 + 1, (kernel[1] - 1) * d0 + 1
    return np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))[:, :, ::s1, ::s0, ::d1, ::d0]


def conv_2d(a, b, *steps):
    return np.einsum("ncyxij,ocij->noyx", patches(b, a.shape[2:], *steps), a)


def conv_2d_dw(a, b, *steps):
    return np.einsum("ncyxij,cij->ncyx", patches(b, a.shape[2:], *steps), a[:, 0])


def in_1d(conv):
    """The same convolution, for sounds."""
    return lambda a, b, s, p, d: conv(a[0, :, :, None], b[0, :, :, None], s, 1, p, 0, d, 1)


def conv_transpose_2d(a, b, s0, s1, p0=0, p1=0, d0=1, d1=1):
    """A convolution by the mirrored kernel, of the values with zeros between them."""
    spread = np.zeros((*b.shape[:2], (b.shape[2] - 1) * s1 + 1, (b.shape[3] - 1) * s0 + 1))
    spread[..., ::s1, ::s0] = b
    mirrored = a.swapaxes(0, 1)[..., ::-1, ::-1]
    return conv_2d(mirrored, spread, 1, 1, (a.shape[3] - 1) * d0 - p0, (a.shape[2] - 1) * d1 - p1, d0, d1)


def pool_2d(x, is_average, k0, k1, s0, s1, p0, p1):
    padding = 0.0 if is_average else -np.inf
    x = np.pad(x, [(0, 0), (0, 0), *((int(p), int(2 * p) - int(p)) for p in (p1, p0))], constant_values=padding)
    return (np.mean if is_average else np.max)(patches(x, (k1, k0), s0, s1, 0, 0), (4, 5))


def pool_1d(x, is_average, k, s, p):
    return (np.nanmean if is_average else np.nanmax)(patches(x, (1, k), s, 1, p, 0, padding=np.nan), (4, 5))


def group_norm(x, n_groups, eps):
    size = -(-x.shape[1] // n_groups)
    return np.hstack([norm(x[:, c : c + size].reshape(len(x), -1), eps) for c in range(0, x.shape[1], size)])


def scaling(old, new, mode):
    """The matrix that scales one dimension, as PyTorch defines it."""
    aligned, antialias, mode = mode & 256, mode & 512, mode & 3
    if mode == 0:
        return np.eye(old)[np.arange(new) * old // new]
    centres = np.linspace(0, old - 1, new) if aligned else (np.arange(new) + 0.5) * old / new - 0.5
    if antialias:
        weights = np.maximum(0, 1 - abs(centres[:, None] - np.arange(old)) / max(1, old / new))
        return weights / weights.sum(1, keepdims=True)
    places = np.arange(-2, old + 2)
    t = abs(centres[:, None] - places)
    cubic = np.select([t < 1, t < 2], [(t - 1) * (1.25 * t * t - t - 1), -0.75 * (t - 1) * (t - 2) ** 2])
    return (np.maximum(0, 1 - t) if mode == 1 else cubic) @ np.eye(old)[places.clip(0, old - 1)]


def interpolate(x, *arguments):
    *ne, mode = arguments
    for dim, new in enumerate(ne):
        x = (x.swapaxes(3 - dim, 3) @ scaling(x.shape[3 - dim], new, mode * (dim < 2)).T).swapaxes(3 - dim, 3)
    return x

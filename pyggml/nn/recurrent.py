"""The layers that keep a state for each sequence in place of keys and values. Their blocks have a `StateLayout`."""

from __future__ import annotations

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.nn.step import LayerCache

# The names of the state after each token. It exists only where a micro-batch ends, so to watch it takes batches of one.
CONV_STATE = "conv_state"
DELTA_STATE = "delta_state"
SSM_STATE = "ssm_state"
STATES = (CONV_STATE, DELTA_STATE, SSM_STATE)


def causal_conv(x: Tensor, kernel: Tensor, cache: LayerCache, *, part: int = 0) -> Tensor:
    """Convolves each channel of `x` `[n, n_tokens]` along its sequence with `kernel` `[taps, n]`, the last tap on the
    present token. That `part` of the layer's state holds the `(taps - 1) * n` inputs before it.
    """
    states = _states(cache, part)
    inputs = cache.shared.inputs
    result = ops.causal_conv(x, kernel, states, inputs.reads, inputs.writes)
    _finish(cache, result, states, CONV_STATE, x.ne[0], kernel.ne[0] - 1)
    return result


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cache: LayerCache, *, part: int = 0) -> Tensor:
    """The gated delta rule, as the op of that name has it. That `part` of the state holds `d_v * d * n_v` floats.

    `q` and `k` `[d, n_k, n_tokens]`, `v` `[d_v, n_v, n_tokens]`, the decay's logarithm `g` and `beta` `[n_v, n_tokens]`
    give `[d_v, n_v, n_tokens]`.
    """
    states = _states(cache, part)
    inputs = cache.shared.inputs
    result = ops.delta_rule(q, k, v, g, beta, states, inputs.reads, inputs.writes)
    _finish(cache, result, states, DELTA_STATE, v.ne[0], k.ne[0], v.ne[1])
    return result


def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, cache: LayerCache, *, part: int = 0
) -> Tensor:
    """Mamba's recurrence, as the op of that name has it. That `part` of the state holds `dx * d * n_head` floats.

    `x` `[dx, n_head, n_tokens]`, `dt` `[n_head, n_tokens]`, `A` `[1, n_head]`, and `B` and `C`
    `[d, n_groups, n_tokens]` give `[dx, n_head, n_tokens]`.
    """
    states = _states(cache, part)
    inputs = cache.shared.inputs
    result = ops.selective_scan(x, dt, A, B, C, states, inputs.reads, inputs.writes)
    _finish(cache, result, states, SSM_STATE, x.ne[0], B.ne[0], x.ne[1])
    return result


def _states(cache: LayerCache, part: int) -> Tensor:
    states = cache.shared.store.states
    parts = states.buffers.get(cache.index, []) if states else []
    if not 0 <= part < len(parts):
        raise ShapeError(f"block {cache.index} has no part {part} of a state; give it a StateLayout with that size")
    return parts[part]


def _finish(cache: LayerCache, result: Tensor, states: Tensor, name: str, *ne: int) -> None:
    """Makes sure that the op runs, and names the state that it leaves."""
    shared = cache.shared
    slots = cache.shared.inputs.writes
    name = f"{name}-{cache.index}"
    state = shared.tap(name, ops.get_rows(states, slots).reshape(*ne, slots.ne[0]))
    shared.writes.append(result)
    if name in shared.hooks:
        shared.writes.append(ops.set_rows(states, state.reshape(states.ne[0], slots.ne[0]), slots))

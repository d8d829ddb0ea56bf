"""The layers that keep a state for each sequence in place of keys and values. Their blocks have a `StateLayout`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.gradients.recurrent import pure
from pyggml.graph.leaves import new_tensor, tensor
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32
from pyggml.kv.layouts import StateLayout
from pyggml.nn.step import LayerCache, hooked

# The names of the state after each token. It exists only where a micro-batch ends, so to watch it takes batches of one.
CONV_STATE = "conv_state"
DELTA_STATE = "delta_state"
SSM_STATE = "ssm_state"
STATES = (CONV_STATE, DELTA_STATE, SSM_STATE)


class _Recurrence(NamedTuple):
    """One of the ops, before it is given states, reads and writes."""

    op: Callable[..., Tensor]
    operands: Sequence[Tensor]
    token_dims: Sequence[int | None]  # for each operand, the dimension that counts its tokens, if it has one
    state_name: str
    state_shape: tuple[int, ...]


def causal_conv(x: Tensor, kernel: Tensor, cache: LayerCache, *, part: int = 0) -> Tensor:
    """Convolves each channel of `x` `[n, n_tokens]` along its sequence with `kernel` `[taps, n]`, the last tap on the
    present token. That `part` of the layer's state holds the `(taps - 1) * n` inputs before it.
    """
    state_shape = x.ne[0], kernel.ne[0] - 1
    return _run(_Recurrence(ops.causal_conv, (x, kernel), (1, None), CONV_STATE, state_shape), cache, part)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cache: LayerCache, *, part: int = 0) -> Tensor:
    """The gated delta rule, as the op of that name has it. That `part` of the state holds `d_v * d * n_v` floats.

    `q` and `k` `[d, n_k, n_tokens]`, `v` `[d_v, n_v, n_tokens]`, the decay's logarithm `g` and `beta` `[n_v, n_tokens]`
    give `[d_v, n_v, n_tokens]`.
    """
    operands = q, k, v, g, beta
    state_shape = v.ne[0], k.ne[0], v.ne[1]
    return _run(_Recurrence(ops.delta_rule, operands, (2, 2, 2, 1, 1), DELTA_STATE, state_shape), cache, part)


def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, cache: LayerCache, *, part: int = 0
) -> Tensor:
    """Mamba's recurrence, as the op of that name has it. That `part` of the state holds `dx * d * n_head` floats.

    `x` `[dx, n_head, n_tokens]`, `dt` `[n_head, n_tokens]`, `A` `[1, n_head]`, and `B` and `C`
    `[d, n_groups, n_tokens]` give `[dx, n_head, n_tokens]`.
    """
    operands = x, dt, A, B, C
    state_shape = x.ne[0], B.ne[0], x.ne[1]
    return _run(_Recurrence(ops.selective_scan, operands, (2, 1, None, 2, 2), SSM_STATE, state_shape), cache, part)


def _run(recurrence: _Recurrence, cache: LayerCache, part: int) -> Tensor:
    store = cache.shared.store
    if store is None:
        layout = cache.shared.layouts[cache.index]
        sizes = layout.sizes if isinstance(layout, StateLayout) else ()
        _check_part(cache, part, len(sizes))
        return _from_zeros(recurrence, cache, sizes[part])
    parts = store.states.buffers.get(cache.index, []) if store.states else []
    _check_part(cache, part, len(parts))
    return _in_slots(recurrence, cache, parts[part])


def _check_part(cache: LayerCache, part: int, n_parts: int) -> None:
    if not 0 <= part < n_parts:
        raise ShapeError(f"block {cache.index} has no part {part} of a state; give it a StateLayout with that size")


def _in_slots(recurrence: _Recurrence, cache: LayerCache, states: Tensor) -> Tensor:
    """Makes sure that the op runs, and names the state that it leaves."""
    shared = cache.shared
    slots = shared.inputs.writes
    result = recurrence.op(*recurrence.operands, states, shared.inputs.reads, slots)
    name = f"{recurrence.state_name}-{cache.index}"
    state = shared.tap(name, ops.get_rows(states, slots).reshape(*recurrence.state_shape, slots.ne[0]))
    shared.writes.append(result)
    if name in shared.hooks:
        shared.writes.append(ops.set_rows(states, state.reshape(states.ne[0], slots.ne[0]), slots))
    return result


def _from_zeros(recurrence: _Recurrence, cache: LayerCache, size: int) -> Tensor:
    """A whole sequence, in a pass with no cache.

    The tensor with the state's name holds zeros. If it is watched, each token's part of it is added to the state after
    that token, so that its gradient is how the loss depends on that state through the later tokens.
    """
    shared = cache.shared
    no_states = new_tensor(F32, size, 0)
    whole = recurrence.op(*recurrence.operands, no_states, shared.inputs.reads, shared.inputs.writes)
    name = f"{recurrence.state_name}-{cache.index}"
    n_tokens = shared.inputs.reads.ne[0]
    all_shape: tuple[int, ...] = (*recurrence.state_shape, n_tokens)
    all_zeros = ops.repeat_4d(tensor(0.0), *all_shape)  # lazy, since it is large
    all_zeros.name = name
    shared.tensors[name] = all_zeros
    if not shared.watches(name):
        result, _ = pure(whole, no_states)
        return result

    only_slot = tensor([0])
    dims = (*recurrence.token_dims, len(recurrence.state_shape))
    result_dim = recurrence.token_dims[0]
    assert result_dim is not None

    def by_halves(tensors: Sequence[Tensor], count: int, state: Tensor) -> tuple[Tensor, Tensor]:
        """The result of `count` tokens, and the state after them. Taking one off at a time would cost `count ** 2`."""
        if count == 1:
            *operands, zeros = tensors
            result, state = pure(recurrence.op(*operands, state, only_slot, only_slot), state)
            state = state.reshape(*zeros.ne)
            for hook in shared.hooks.get(name, ()):
                state = hooked(hook, name, state)
            return result, (state + zeros).reshape(size)
        half = count // 2
        early = [_tokens(x, dim, 0, half) for x, dim in zip(tensors, dims, strict=True)]
        late = [_tokens(x, dim, half, count) for x, dim in zip(tensors, dims, strict=True)]
        early_result, state = by_halves(early, half, state)
        late_result, state = by_halves(late, count - half, state)
        return ops.concat(early_result, late_result, result_dim), state

    result, _ = by_halves((*recurrence.operands, all_zeros), n_tokens, new_tensor(F32, size))
    return result


def _tokens(x: Tensor, dim: int | None, start: int, end: int) -> Tensor:
    if dim is None:
        return x
    shape = list(x.ne)
    shape[dim] = end - start
    dense = x if x.is_contiguous else x.cont()
    return dense.view_4d(shape[0], shape[1], shape[2], shape[3], *dense.nb[1:], start * dense.nb[dim])

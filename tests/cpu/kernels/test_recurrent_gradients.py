"""What the op table's gradients leave out: long runs without a slot, decays of 0, and memory."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.storage import Arena
from tests.cpu import references as ref

D = 35  # more than a vector of rows, and of columns
N_HEAD = 4


def operands_of(name, n_tokens, log_decay=-0.1):
    """The op's operands as 4-D arrays, and the size of a state."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, n_tokens, N_HEAD, D))
    first, second = rng.standard_normal((2, 1, n_tokens, 2, D)) / D**0.5
    gate = rng.random((1, 1, n_tokens, N_HEAD)) + 0.1
    if name == "causal_conv":
        return [x.reshape(1, 1, n_tokens, -1), rng.standard_normal((1, 1, N_HEAD * D, 4))], 3 * N_HEAD * D
    if name == "delta_rule":
        return [first, second, x, gate * log_decay, gate], N_HEAD * D * D
    rates = log_decay * (rng.random((1, 1, N_HEAD, D if name == "mamba_1" else 1)) + 0.1)
    return [x, gate, rates, first, second], N_HEAD * D * D


def gradients_of(name, arrays, reads, writes, weights):
    """Of the weighted sum of the result and of the states afterwards. The last array has the states."""
    leaves = [gg.tensor(array.astype(np.float32)) for array in arrays]
    states = leaves[-1].cont()
    op = gg.selective_scan if name.startswith("mamba") else getattr(gg, name)
    result = op(*leaves[:-1], states, gg.tensor(reads), gg.tensor(writes))
    both = gg.concat(result.reshape(result.nelements), states.reshape(states.nelements))
    return gg.grad(gg.sum(both * weights), leaves)


def assert_right(name, operands, size, n_slots, reads, writes):
    rng = np.random.default_rng(1)
    arrays = [*operands, rng.standard_normal((1, 1, n_slots, size))]
    reference = ref.selective_scan if name.startswith("mamba") else getattr(ref, name)
    weights = rng.standard_normal(reference(*arrays, reads, writes).size).astype(np.float32)
    graph = gg.Graph(*gradients_of(name, arrays, reads, writes, weights)).compute(n_threads=3)
    for index, output in enumerate(graph.outputs):
        step = 1e-6 * rng.standard_normal(arrays[index].shape)
        above = reference(*arrays[:index], arrays[index] + step, *arrays[index + 1 :], reads, writes)
        below = reference(*arrays[:index], arrays[index] - step, *arrays[index + 1 :], reads, writes)
        gradient = graph[output].ravel()
        tolerance = 1e-10 * (0.01 + float(np.linalg.norm(gradient)))
        assert gradient @ step.ravel() == pytest.approx((above - below) @ weights / 2, abs=tolerance), index


def no_slots(n_tokens):
    return np.full((2, n_tokens), -1, np.int32)


each_op = pytest.mark.parametrize("name", ["causal_conv", "delta_rule", "mamba_1", "mamba_2"])


@each_op
@pytest.mark.parametrize("n_tokens", [1, 16, 17, 50])
def test_a_sequence_from_zeros(name, n_tokens):
    assert_right(name, *operands_of(name, n_tokens), 0, *no_slots(n_tokens))


@each_op
def test_a_slot_is_read_long_after_it_was_written(name):
    reads, writes = no_slots(60)
    reads[[0, 16, 21, 40, 41]] = [0, 1, 0, 0, 2]
    writes[[3, 15, 20, 30, 59]] = [0, 0, 2, 2, 1]
    assert_right(name, *operands_of(name, 60), 4, reads, writes)


@pytest.mark.parametrize("name", ["delta_rule", "mamba_1", "mamba_2"])
@pytest.mark.parametrize("log_decay", [-40.0, -1e4])
def test_a_decay_may_be_near_zero(name, log_decay):
    assert_right(name, *operands_of(name, 20, log_decay), 0, *no_slots(20))


def test_one_tap_has_no_state():
    (x, taps), _ = operands_of("causal_conv", 20)
    x = gg.tensor(x.astype(np.float32))
    tap = gg.tensor(taps[..., :1].astype(np.float32))
    result = gg.causal_conv(x, tap, gg.new_tensor(gg.F32, 0, 0), *map(gg.tensor, no_slots(20)))
    g_x, g_tap = gg.grad(gg.sum(result), [x, tap])
    np.testing.assert_allclose(g_x.numpy(), np.tile(tap.numpy().ravel(), (20, 1)))
    np.testing.assert_allclose(g_tap.numpy().ravel(), x.numpy().sum(0), atol=1e-5)


def test_no_state_is_kept_for_each_token():
    n_tokens = 512
    operands, size = operands_of("delta_rule", n_tokens)
    arrays = [*operands, np.zeros((1, 1, 0, size))]
    weights = np.ones(operands[2].size, np.float32)
    arena = Arena()
    gg.Graph(*gradients_of("delta_rule", arrays, *no_slots(n_tokens), weights), _arena=arena).compute(n_threads=1)
    assert arena.memory.size < 4 * size * n_tokens / 2

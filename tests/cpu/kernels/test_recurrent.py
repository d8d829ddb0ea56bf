import numpy as np
import pytest

import pyggml as gg

N_TOKENS, D, HEADS = 9, 32, 2
RNG = np.random.default_rng(0)
Q, K, V = RNG.standard_normal((3, N_TOKENS, HEADS, D), np.float32) / 6
G, BETA = -RNG.random((N_TOKENS, HEADS), np.float32), RNG.random((N_TOKENS, HEADS), np.float32)
TAPS = RNG.standard_normal((HEADS * D, 4), np.float32)


def conv(tokens, *slots):
    return gg.causal_conv(gg.tensor(V[tokens].reshape(-1, HEADS * D)), gg.tensor(TAPS), *slots)


def delta(tokens, *slots):
    return gg.delta_rule(*(gg.tensor(x[tokens]) for x in (Q, K, V, G, BETA)), *slots)


def scan(tokens, *slots):
    x, dt, b, c = (gg.tensor(each[tokens]) for each in (V, BETA, K, Q))
    return gg.selective_scan(x, dt, gg.tensor(G[0, :, None]), b, c, *slots)


each_op = pytest.mark.parametrize(
    ("op", "size"), [(conv, 3 * HEADS * D), (delta, HEADS * D * D), (scan, HEADS * D * D)]
)


def run(op, states, start, end):
    """Takes slot 1 through those tokens."""
    carry_on = [-1] * (end - start - 1)
    slots = gg.tensor(states), gg.tensor([1, *carry_on]), gg.tensor([*carry_on, 1])
    return op(slice(start, end), *slots).numpy().reshape(end - start, -1)


@each_op
def test_results_do_not_depend_on_how_tokens_are_cut_into_calls(op, size):
    whole, pieces = np.ones((2, 2, size), np.float32)
    got = np.vstack([run(op, pieces, *cut) for cut in [(0, 1), (1, 2), (2, 7), (7, 9)]])
    np.testing.assert_array_equal(got, run(op, whole, 0, 9))
    np.testing.assert_array_equal(pieces, whole)
    assert (whole[0] == 1).all()
    assert (whole[1] != 1).all()


@each_op
def test_states_with_gaps_change_in_place(op, size):
    plain, spread = np.ones((2, size), np.float32), np.ones((2, 2 * size), np.float32)
    np.testing.assert_array_equal(run(op, spread[:, ::2], 0, 9), run(op, plain, 0, 9))
    np.testing.assert_array_equal(spread[:, ::2], plain)
    assert (spread[:, 1::2] == 1).all()


@each_op
def test_states_may_start_anywhere_in_a_cache_line(op, size):
    plain = np.ones((2, size), np.float32)
    want = run(op, plain, 0, 9)
    memory = np.empty(2 * size + 16, np.float32)
    for start in range(16):
        memory[:] = 1
        states = memory[start : start + 2 * size].reshape(2, size)
        np.testing.assert_array_equal(run(op, states, 0, 9), want)
        np.testing.assert_array_equal(states, plain)


@each_op
@pytest.mark.parametrize(("read", "write"), [(2, 0), (0, 2), (-2, 0)])
def test_a_slot_out_of_range_raises_and_changes_nothing(op, size, read, write):
    states = np.ones((2, size), np.float32)
    with pytest.raises(gg.ShapeError, match=r"holds -?2, which is not from -1 to 1"):
        op(slice(2), gg.tensor(states), gg.tensor([0, read]), gg.tensor([0, write])).numpy()
    assert (states == 1).all()


@each_op
def test_a_read_of_the_states_sees_them_as_they_are_at_its_place_in_the_graph(op, size):
    array = np.ones((1, size), np.float32)
    states, slot = gg.tensor(array), gg.tensor([0])
    before = gg.relu(states)
    changed = gg.sum(op(slice(1), states, slot, slot))
    product, after = before * gg.repeat(changed, states), states.cont()  # fused, the relu would run too late
    graph = gg.Graph(product, changed, after).compute()
    assert (graph[product] == graph[changed]).all()
    np.testing.assert_array_equal(graph[after], array[0])

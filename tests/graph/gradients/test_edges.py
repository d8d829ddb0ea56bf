"""Gradients where finite differences cannot tell: at kinks, at ties, far out and under masks."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.ops.attention import weighted_sums

INF = np.inf


def leaf(values):
    return gg.tensor(np.array(values, np.float32))


def gradient(function, values):
    x = leaf(values)
    return gg.grad(gg.sum(function(x)), x).numpy()


# The gradients are those that PyTorch 2.13 gives.
KINKS = {
    "abs": (gg.abs, [0], [0]),
    "relu": (gg.relu, [0], [0]),
    "leaky_relu": (lambda x: gg.leaky_relu(x, 0.25), [0], [0.25]),
    "elu": (gg.elu, [0], [1]),
    "hardsigmoid": (gg.hardsigmoid, [-3, 3], [0, 0]),
    "hardswish": (gg.hardswish, [-3, 3], [0, 1]),
    "clamp": (lambda x: gg.clamp(x, -1, 2), [-1, 2], [1, 1]),
    "l2_norm at eps": (lambda x: gg.l2_norm(x, 5), [3, 4], [0.032, -0.024]),
    "l2_norm of zeros": (lambda x: gg.l2_norm(x, 0.5), [0, 0], [2, 2]),
    "pool_1d": (lambda x: gg.pool_1d(x, gg.OP_POOL_MAX, 3, 1, 1), [2, 2, 2], [2, 1, 0]),
    "pool_2d": (lambda x: gg.pool_2d(x, gg.OP_POOL_MAX, 2, 2, 1, 1), [[0, 1, 1], [1, 1, 0]], [[0, 2, 0], [0, 0, 0]]),
}


@pytest.mark.parametrize("name", KINKS)
def test_kinks_and_ties_go_as_in_pytorch(name):
    function, values, want = KINKS[name]
    np.testing.assert_allclose(gradient(function, values), want, rtol=1e-5)


FAR = np.array([200, 1e13, 1e20, 3e38, INF])
RAMPS = ["silu", "gelu", "gelu_erf", "gelu_quick", "softplus", "elu", "hardswish", "relu"]


@pytest.mark.parametrize("name", [*RAMPS, "sigmoid", "tanh", "hardsigmoid"])
def test_far_out_an_activation_is_a_straight_line(name):
    np.testing.assert_allclose(gradient(getattr(gg, name), -FAR), 0, atol=1e-30)
    np.testing.assert_allclose(gradient(getattr(gg, name), FAR), int(name in RAMPS), atol=1e-30)


def test_a_saturated_sigmoid_keeps_the_digits_of_its_slope():
    x = np.array([-30.0, 30.0])
    np.testing.assert_allclose(gradient(gg.sigmoid, x), 1 / (2 + 2 * np.cosh(x)), rtol=1e-5)
    np.testing.assert_allclose(gradient(gg.tanh, x), np.cosh(x) ** -2, rtol=1e-5)


def test_where_an_op_is_flat_even_an_infinite_gradient_stops():
    assert gradient(lambda x: gg.sqrt(gg.relu(x)), [-1, 4]).tolist() == [0, 0.25]
    assert gradient(lambda x: gg.sqrt(gg.clamp(x, 0, 9)), [-1, 4]).tolist() == [0, 0.25]


def test_a_row_of_zeros_passes_through_the_norms():
    weights = leaf([1, 3])
    assert gradient(lambda x: gg.rms_norm(x, 0.25) * weights, [0, 0]).tolist() == [2, 6]
    assert gradient(lambda x: gg.norm(x, 0.25) * weights, [0, 0]).tolist() == [-2, 2]


def test_masked_scores_get_no_gradient_whatever_they_and_their_gradients_hold():
    scores = leaf([[0, 0, np.nan], [1, INF, 3]])
    mask = leaf([[0, 0, -INF], [-INF, -INF, -INF]])
    sinks = leaf([0])
    weights = gg.soft_max_add_sinks(gg.soft_max_ext(scores, mask), sinks)
    loss = gg.sum(gg.log(weights) * leaf([[3, 0, 0], [0, 0, 0]]))  # a masked weight's gradient is 0 / 0
    of_scores, of_mask, of_sinks = gg.grad(loss, [scores, mask, sinks])
    for each in (of_scores, of_mask):
        np.testing.assert_allclose(each.numpy(), [[2, -1, 0], [0, 0, 0]], rtol=1e-6)
    np.testing.assert_allclose(of_sinks.numpy(), [-1], rtol=1e-6)


@pytest.mark.parametrize("hidden", [np.nan, INF])
def test_a_weight_of_zero_hides_a_value_from_the_gradients_too(hidden):
    columns = leaf([[1, 2, hidden], [3, 4, 5]])
    weights = leaf([1, 0, 0])
    of_columns, of_weights = gg.grad(gg.sum(weighted_sums(columns, weights)), [columns, weights])
    assert of_columns.numpy().tolist() == [[1, 0, 0], [1, 0, 0]]
    assert of_weights.numpy().tolist() == [4, 6, 0]


def test_a_window_that_lies_wholly_in_the_padding_passes_nothing_back():
    x = leaf([[1, 2], [4, 3]])
    pooled = gg.pool_2d(x, gg.OP_POOL_MAX, 2, 2, 2, 2, 2, 2)
    assert gg.grad(gg.sum(pooled), x).numpy().tolist() == [[0, 0], [1, 0]]


def test_a_gate_and_a_norm_still_fuse_beside_their_gradients():
    x = gg.new_tensor(gg.F32, 64, 3)
    normalized = gg.rms_norm(x) * gg.new_tensor(gg.F32, 64)
    loss = gg.sum(gg.silu(normalized) * x)
    graph = gg.Graph(loss, gg.grad(loss, x)).compute()
    steps = [step.node for step in graph._program.plan.steps]
    assert "silu" not in [node.op for node in steps]
    assert [len(node.src) for node in steps if node.op == "rms_norm"] == [2]

"""The losses at their edges, and AdamW. The op table has the losses' ordinary cases."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.ops.training import token_losses
from tests.cpu.test_ops import GUARD, laid_out

RATE, BETA1, BETA2, EPS, DECAY = 0.1, 0.9, 0.95, 0.01, 0.3


def leaf(values):
    return gg.tensor(np.array(values, np.float32))


def settings_at(t):
    return [RATE, BETA1, BETA2, EPS, DECAY, 1 / (1 - BETA1**t), 1 / (1 - BETA2**t)]


def adamw(w, g, m, v, t):
    m = BETA1 * m + (1 - BETA1) * g
    v = BETA2 * v + (1 - BETA2) * g * g
    return w - RATE * (DECAY * w + m / (1 - BETA1**t) / (np.sqrt(v / (1 - BETA2**t)) + EPS)), m, v


def step_of(parameter, gradient):
    m, v = (gg.new_tensor(gg.F32, *parameter.ne) for _ in range(2))
    return gg.opt_step_adamw(parameter, gradient, m, v, leaf(settings_at(1)))


@pytest.mark.parametrize("offset", [0, 1e9, -1e9])
def test_losses_take_large_and_masked_logits(offset):
    logits = leaf([[offset, offset, -np.inf]] * 2)
    by_targets = gg.mean(token_losses(logits, gg.tensor([0, 1])))
    for loss in (by_targets, gg.cross_entropy_loss(logits, leaf(np.eye(2, 3)))):
        np.testing.assert_allclose(loss.numpy(), np.log(2), rtol=1e-6)
        np.testing.assert_allclose(gg.grad(loss, logits).numpy(), [[-0.25, 0.25, 0], [0.25, -0.25, 0]], rtol=1e-6)


def test_a_token_that_does_not_count_has_no_gradient():
    logits = leaf([[0, 0], [1, 2]])
    loss = gg.sum(token_losses(logits, gg.tensor([0, 1])) * leaf([4, 0]))
    assert gg.grad(loss, logits).numpy().tolist() == [[-2, 2], [0, 0]]


@pytest.mark.parametrize("target", [-1, 3])
def test_a_target_outside_the_row_is_an_error(target):
    logits = leaf([[1, 2, 3]])
    loss = token_losses(logits, gg.tensor([target]))
    for result in (loss, gg.grad(loss, logits)):
        with pytest.raises(gg.ShapeError, match=f"holds {target}, which is not from 0 to 2"):
            result.numpy()


@pytest.mark.parametrize("layout", ["contiguous", "padded", "permuted"])
def test_adamw_steps_in_place(layout):
    drawn = np.random.default_rng(0).standard_normal((4, 2, 3, 50, 77)).astype(np.float32)
    drawn[3] **= 2
    operands = [laid_out(values, gg.F32, layout) for values in drawn]
    a, grad, means, squares = (tensor for tensor, _, _ in operands)
    settings = gg.new_tensor(gg.F32, 7)
    graph = gg.Graph(gg.opt_step_adamw(a, grad, means, squares, settings))
    w, g, m, v = drawn.astype(np.float64)
    for t in (1, 2, 3):
        settings.set(settings_at(t))
        graph.compute(n_threads=t)
        w, m, v = adamw(w, g, m, v, t)
    for tensor, want in [(a, w), (grad, g), (means, m), (squares, v)]:
        np.testing.assert_allclose(tensor.numpy(), want, rtol=1e-5, atol=1e-5)
    assert all((memory[is_guard] == GUARD).all() for _, memory, is_guard in operands)


def test_every_gradient_and_the_loss_see_the_parameters_as_they_were():
    values = np.random.default_rng(0).standard_normal((3, 40))
    parameters = [leaf(each) for each in values]
    loss = gg.sum(parameters[0] * parameters[1] * parameters[2])
    steps = map(step_of, parameters, gg.grad(loss, parameters))
    graph = gg.Graph(*steps, loss).compute()
    np.testing.assert_allclose(graph[loss], values.prod(0).sum(), rtol=1e-5)
    want, _, _ = adamw(values, values.prod(0) / values, 0, 0, 1)
    np.testing.assert_allclose([parameter.numpy() for parameter in parameters], want, atol=1e-5)


def test_reads_of_a_moment_keep_their_place_around_a_step():
    a, grad, m, v = (leaf([value]) for value in (5, 11, 1, 1))
    step = gg.opt_step_adamw(a, grad, m, v, leaf(settings_at(1)))
    before = gg.relu(m)  # if it fused with the product, it would run after the step
    after = step * 0.0 + m
    np.testing.assert_allclose((before * after).numpy(), 1 * 2, rtol=1e-6)


def test_a_gradient_may_lie_in_its_parameter():
    values = np.random.default_rng(0).standard_normal((2, 70))
    a = leaf(values)
    first_row_twice = a.view_2d(70, 2, 0)
    np.testing.assert_allclose(step_of(a, first_row_twice).numpy(), adamw(values, values[0], 0, 0, 1)[0], atol=1e-5)


def test_bad_operands_are_named():
    a, grad, m, v = (gg.new_tensor(gg.F32, 4, 2) for _ in range(4))
    settings = gg.new_tensor(gg.F32, 7)
    for problem, operands in {
        "one shape": (a, grad.transpose(), m, v, settings),
        "must hold alpha": (a, grad, m, v, m),
        "three different": (a, grad, m, m, settings),
        "memory of its own": (a, grad, m.view_2d(4, 2, 0), v, settings),
        "read-only": (a, grad, m, gg.quantize(np.zeros((2, 4)), gg.F32), settings),
        "one of F32": (a.cast(gg.F16), grad, m, v, settings),
    }.items():
        with pytest.raises(gg.ShapeError, match=problem):
            gg.opt_step_adamw(*operands)
    with pytest.raises(gg.ShapeError, match="one shape"):
        gg.cross_entropy_loss(a, a.transpose())
    with pytest.raises(gg.ShapeError, match=r"need targets \[n\]"):
        token_losses(a, gg.tensor([1, 2, 3]))

"""Second derivatives, against central differences of NumPy's functions in float64."""

import math

import numpy as np
import pytest

import pyggml as gg


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rms_norm(x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.25)


FUNCTIONS = {
    "abs": (gg.abs, np.abs),
    "clamp": (lambda x: gg.clamp(x, -1, 2), lambda x: np.clip(x, -1, 2)),
    "relu": (gg.relu, lambda x: np.maximum(x, 0)),
    "leaky_relu": (lambda x: gg.leaky_relu(x, 0.25), lambda x: np.maximum(x, x / 4)),
    "hardsigmoid": (gg.hardsigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    "hardswish": (gg.hardswish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "elu": (gg.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "tanh": (gg.tanh, np.tanh),
    "sigmoid": (gg.sigmoid, sigmoid),
    "softplus": (gg.softplus, lambda x: np.logaddexp(x, 0)),
    "silu": (gg.silu, lambda x: x * sigmoid(x)),
    "gelu": (gg.gelu, lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
    "gelu_erf": (gg.gelu_erf, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))),
    "gelu_quick": (gg.gelu_quick, lambda x: x * sigmoid(1.702 * x)),
    "swiglu": (lambda x: gg.swiglu_split(x, x + 1), lambda x: x * sigmoid(x) * (x + 1)),
    "rms_norm": (lambda x: gg.rms_norm(x, 0.25), rms_norm),
    "norm": (lambda x: gg.norm(x, 0.25), lambda x: rms_norm(x - x.mean(-1, keepdims=True))),
    "soft_max": (gg.soft_max, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_hessian_times_a_vector(name):
    ours, numpys = FUNCTIONS[name]
    values, targets, vector = np.random.default_rng(0).normal(0, 2, (3, 4, 7)).astype(np.float32)
    x = gg.tensor(values)
    gradient = gg.grad(gg.sum((ours(x) - targets) ** 2), x)
    got = gg.grad(gg.sum(gradient * vector), x).numpy()

    step = 1e-4
    want = np.zeros(values.size)
    for index, unit in enumerate(np.eye(values.size).reshape(-1, *values.shape)):
        for along, across in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            moved = values + step * (along * vector + across * unit)
            want[index] += along * across * np.sum((numpys(moved) - targets) ** 2) / (4 * step**2)
    np.testing.assert_allclose(got.ravel(), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["elu", "tanh", "sigmoid", "softplus", "silu", "gelu", "gelu_erf", "gelu_quick"])
def test_far_out_nothing_bends(name):
    x = gg.tensor([-np.inf, -1e20, -200, 200, 1e20, np.inf])
    slopes = gg.grad(gg.sum(getattr(gg, name)(x)), x)
    np.testing.assert_allclose(gg.grad(gg.sum(slopes), x).numpy(), 0, atol=1e-30)


def test_a_third_derivative():
    x = gg.tensor([0.5])
    third = gg.grad(gg.grad(gg.grad(gg.tanh(x), x), x), x)
    assert float(third) == pytest.approx((6 * np.tanh(0.5) ** 2 - 2) / np.cosh(0.5) ** 2, rel=1e-5)

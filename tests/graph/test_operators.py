"""`@`, `**` and `float()` against NumPy, with their gradients."""

import numpy as np
import pytest

import pyggml as gg

SHAPES = [
    ((4,), (4,)),
    ((3, 4), (4,)),
    ((4,), (4, 5)),
    ((3, 4), (4, 5)),
    ((3, 4), (4, 1)),
    ((3, 1), (1, 5)),
    ((3, 1), (1,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((4,), (3, 2, 4, 5)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 4), (2, 4, 1)),
    ((2, 1, 3, 4), (6, 4, 5)),
    ((6, 3, 4), (2, 1, 4, 5)),
    ((3, 0), (0, 5)),
]


def numbers(shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def slopes(function, array):
    """Exact for a function that is linear."""
    units = np.eye(array.size).reshape(array.size, *array.shape)
    return np.reshape([function(unit) for unit in units], array.shape)


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_matmul_equals_numpy(left, right):
    a = numbers(left)
    b = numbers(right, 1)
    want = np.atleast_1d(a @ b)
    x = gg.tensor(a)
    y = gg.tensor(b)
    for product in (x @ y, a @ y, x @ b, gg.quantize(a, gg.F16) @ y):
        np.testing.assert_array_equal(product.numpy(), want, strict=True)

    weights = numbers(want.shape, 2)
    dx, dy = gg.grad(gg.sum((x @ y) * weights), [x, y])
    np.testing.assert_array_equal(dx.numpy().reshape(left), slopes(lambda unit: np.sum(unit @ b * weights), a))
    np.testing.assert_array_equal(dy.numpy().reshape(right), slopes(lambda unit: np.sum(a @ unit * weights), b))


@pytest.mark.parametrize(
    ("left", "right"),
    [((64,), (64,)), ((3, 64), (64,)), ((64,), (64, 32)), ((3, 64), (2, 64, 32)), ((2, 1, 3, 64), (2, 64, 32))],
    ids=str,
)
@pytest.mark.parametrize("quantized", [{0}, {1}, {0, 1}], ids=str)
def test_matmul_takes_block_formats_on_either_side(left, right, quantized):
    arrays = [numbers(left), numbers(right, 1)]
    sides = [gg.quantize(array, gg.Q8_0) if i in quantized else gg.tensor(array) for i, array in enumerate(arrays)]
    a, b = (side.numpy() for side in sides)
    product = sides[0] @ sides[1]
    np.testing.assert_allclose(product.numpy(), np.atleast_1d(a @ b), atol=0.6)  # the other side is rounded to 8 bits
    if 0 not in quantized:
        want = slopes(lambda unit: np.sum(unit @ b), a)
        np.testing.assert_allclose(gg.grad(gg.sum(product), sides[0]), want, atol=1e-3)


def test_matmul_refuses_what_numpy_refuses():
    x = gg.tensor(numbers((2, 3, 4)))
    for other, message in [(numbers((3, 4)), "as long as"), (numbers((4, 4, 5)), "do not broadcast"), (2, "a number")]:
        with pytest.raises(gg.ShapeError, match=message):
            x @ other


SPECIAL = np.array([-np.inf, -3, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, 41, np.inf, np.nan], np.float32)


def test_power_equals_numpy():
    x = gg.tensor(SPECIAL)
    with np.errstate(all="ignore"):
        for number in SPECIAL.tolist():
            np.testing.assert_allclose(x**number, SPECIAL**number, rtol=1e-6)
            np.testing.assert_allclose(number**x, number**SPECIAL, rtol=1e-6)
        want = np.power(*np.broadcast_arrays(SPECIAL[:, None], SPECIAL), dtype=np.float64)
        np.testing.assert_allclose(x[:, None] ** x, want.astype(np.float32), rtol=1e-6)
        np.testing.assert_allclose(SPECIAL[:, None] ** x, want.astype(np.float32), rtol=1e-6)


@pytest.mark.parametrize("n", [0, 1, 2, 3, -1, -2])
def test_a_whole_power_has_a_gradient_at_any_base(n):
    values = np.array([-2, -0.5, 3, *[0] * (n >= 0)])
    x = gg.tensor(values.astype(np.float32))
    first = gg.grad(gg.sum(x**n), x)
    np.testing.assert_allclose(first, n * values ** (n - 1 if n else 0), rtol=1e-6)
    second = n * (n - 1) * values ** (0 if n in (0, 1) else n - 2)
    np.testing.assert_allclose(gg.grad(gg.sum(first), x), second, rtol=1e-6)


def test_a_power_has_a_gradient_in_its_exponent():
    bases = np.array([[0.5], [3.0], [0.0]])
    exponents = np.array([1.5, 2.0])
    x = gg.tensor(bases.astype(np.float32))
    y = gg.tensor(exponents.astype(np.float16))
    dx, dy = gg.grad(gg.sum(x**y) + gg.sum(2**y), [x, y])
    np.testing.assert_allclose(dx, (exponents * bases ** (exponents - 1)).sum(1, keepdims=True), rtol=1e-6)
    want = sum(base**exponents * np.log(base) for base in (0.5, 3, 2))
    np.testing.assert_allclose(dy, want, rtol=1e-6)


def test_float_evaluates_one_element():
    x = gg.tensor([[1.5, 2.0]])
    assert (float(gg.sum(x)), float(x[0].cast(gg.BF16)), float(gg.argmax(x))) == (3.5, 1.5, 1)
    with pytest.raises(TypeError, match="one element"):
        float(x)


def test_a_tensor_is_not_taken_for_an_ops_number():
    x = gg.tensor([1.0])
    for call in (gg.scale, gg.rms_norm, lambda a, s: gg.soft_max_ext(a, None, s), lambda a, s: gg.arange(0, s)):
        with pytest.raises(TypeError, match="takes a number"):
            call(x, x)


@pytest.mark.parametrize(("left", "right"), [((3,), (0, 3)), ((3, 1), (0,)), ((0, 3), (2, 1, 3))])
def test_a_size_of_one_broadcasts_to_none(left, right):
    a = gg.tensor(np.ones(left, np.float32))
    b = gg.tensor(np.ones(right, np.float32))
    assert (a**b).numpy().shape == (a - b).numpy().shape == np.broadcast_shapes(left, right)

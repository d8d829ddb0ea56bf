"""Conversions and elementary functions at the edges of their ranges."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.types import QUANTIZED
from tests.cpu.op_cases import dequantize

EDGES = np.array([0, -0.0, 1e-45, 6e-8, 2.98e-8, 3e-8, 6.1e-5, 65504, 65519.99, 65520, 3.4e38, np.inf, np.nan], "f")


@pytest.mark.parametrize("type", [gg.F16, gg.BF16])
def test_every_16_bit_float_widens_exactly(type):
    every = np.arange(1 << 16, dtype=np.uint16).view(type.dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gg.tensor(every).cast(gg.F32).numpy(), every.astype(np.float32))


@pytest.mark.parametrize("type", [gg.F16, gg.BF16])
def test_narrowing_rounds_to_the_nearest_even(type):
    ties_and_neighbours = (np.arange(1 << 20, dtype=np.uint32) << 12)[:, None] + np.array([0, 1, 4095], np.uint32)
    values = np.concatenate([ties_and_neighbours.view(np.float32).ravel(), EDGES, -EDGES])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            gg.tensor(values).cast(type).cast(gg.F32).numpy(), values.astype(type.dtype).astype("f")
        )


@pytest.mark.parametrize("type", QUANTIZED)
@pytest.mark.slow
def test_any_bytes_dequantize_as_in_the_gguf_package(type):
    blocks = np.random.default_rng(0).integers(0, 256, (2000, type.type_size), np.uint8)
    leaf = gg.constant(type, (type.block_size, len(blocks)), blocks.ravel)
    np.testing.assert_array_equal(leaf.numpy(), dequantize(blocks, type))


def test_floats_saturate_as_integers():
    values = np.array([1e20, -1e20, np.nan, -2.9], np.float32)
    assert gg.tensor(values).cast(gg.I32).numpy().tolist() == [2**31 - 1, -(2**31), 0, -2]


def test_exp_is_accurate_over_its_whole_range():
    x = np.concatenate([np.linspace(-86, 88.7, 100_001), [-np.inf, -200, 89, 1e30, np.inf, np.nan]]).astype(np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(gg.exp(gg.tensor(x)).numpy(), np.exp(x), rtol=5e-7)


@pytest.mark.parametrize("op", [gg.gelu, gg.gelu_erf, gg.gelu_quick, gg.silu, gg.tanh, gg.sigmoid])
def test_activations_are_finite_far_from_zero(op):
    assert np.isfinite(op(gg.tensor([100.0, -100.0, 1e30, -1e30])).numpy()).all()


def test_nan_in_the_activations_reaches_a_quantized_product():
    x = np.ones((2, 64), np.float32)
    x[1, 40] = np.nan
    product = gg.mul_mat(gg.quantize(np.ones((3, 64)), gg.Q8_0), gg.tensor(x)).numpy()
    assert np.isnan(product).tolist() == [[False] * 3, [True] * 3]


def test_ranking_keeps_equal_values_in_order_and_puts_nan_last():
    x = gg.tensor([1.0, np.nan, 0.0, -np.inf, -0.0, 1.0, np.inf])
    assert gg.argsort(x).numpy().tolist() == [3, 2, 4, 0, 5, 6, 1]
    assert gg.argmax(gg.tensor([[-np.inf] * 40, [0.0] * 38 + [2.0, 2.0]])).numpy().tolist() == [0, 38]

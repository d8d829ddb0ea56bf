"""Products at the edges of their ranges, and in batches of any size. The op table has the ordinary cases."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.cpu.kernels import strips
from pyggml.cpu.kernels.formats import FORMATS
from tests.cpu.op_cases import Input, dequantize, exact_beside, in_blocks_of_256


def weights_of(type, *ne, repack=True):
    stored, values = Input(ne, type).make(np.random.default_rng(0))
    leaf = gg.constant(type, ne, lambda: stored.reshape(-1).view(np.uint8), repack=repack)
    return leaf, values.reshape(ne[::-1])


def product(weights, x):
    return gg.mul_mat(weights, gg.tensor(np.asarray(x, np.float32))).numpy().reshape(len(x), -1)


def test_ones_times_an_infinity_have_its_sign():
    x = np.ones((3, 64))
    x[0, 0], x[1, 40] = np.inf, -np.inf
    got = product(gg.quantize(np.ones((2, 64)), gg.Q8_0), x)
    np.testing.assert_allclose(got, [[np.inf] * 2, [-np.inf] * 2, [64] * 2], rtol=1e-3)


@pytest.mark.parametrize("type", [gg.Q8_0, gg.Q4_0, gg.Q4_K, gg.Q6_K, gg.MXFP4, gg.Type.IQ2_XS])
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.slow
def test_a_value_that_is_not_finite_gives_what_floats_give(type, special):
    weights, values = weights_of(type, 512, 70)
    x = np.random.default_rng(1).standard_normal((3, 512))
    x[0, 0] = x[2, 301] = special
    with np.errstate(invalid="ignore"):
        want = (x[:, None] * values).sum(-1)
    got = product(weights, x)
    np.testing.assert_array_equal(got[[0, 2]], want[[0, 2]])
    np.testing.assert_array_equal(product(weights, x[:1]), want[:1])
    assert np.isfinite(got[1]).all()


@pytest.mark.parametrize("type", [gg.Q8_0, gg.Q4_K])
@pytest.mark.parametrize("size", [1e-36, 1e-25, 1e25, 1e35])
def test_very_large_and_very_small_activations_keep_their_digits(type, size):
    weights, values = weights_of(type, 256, 9)
    x = exact_beside(type)(np.random.default_rng(1), (1, 1, 2, 256))[0, 0]
    np.testing.assert_allclose(product(weights, x * size) / np.float64(size), x @ values.T, atol=1e-3)


@pytest.mark.parametrize(
    ("type", "byte", "scale_at"),
    [(gg.Q8_0, 0x80, 0), (gg.Q8_0, 0x7F, 0), (gg.Q4_0, 0xFF, 0), (gg.Q5_0, 0xFF, 0), (gg.Q6_K, 0xFF, 208)],
)
def test_the_largest_quants_times_the_largest_activations_do_not_overflow(type, byte, scale_at):
    block = np.full(type.type_size, byte, np.uint8)
    block[scale_at : scale_at + 2] = np.float16([1]).view(np.uint8)
    x = np.ones((5, type.block_size)) * [[1], [-1], [1], [-1], [1]]
    weights, want = gg.constant(type, (type.block_size,), lambda: block), x @ dequantize(block, type)[:, None]
    np.testing.assert_allclose(product(weights, x), want, rtol=1e-5)
    np.testing.assert_allclose(product(weights, x[1:2]), want[1:2], rtol=1e-5)


@pytest.mark.parametrize(
    ("type", "halves"),
    [(gg.Q2_K, (80, 82)), (gg.Q3_K, (108,)), (gg.Q4_K, (0, 2)), (gg.Q5_K, (0, 2)), (gg.Q6_K, (208,))],
    ids=str,
)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_integer_scales_do_not_overflow_at_the_ends_of_their_range(type, halves, byte):
    block = np.full(type.type_size, byte, np.uint8)
    if type is gg.Q6_K:  # the lowest quants, or the highest, beside each scale
        block[:192] = 0xFF * (byte & 1)
    for offset in halves:
        block[offset : offset + 2] = np.float16([1]).view(np.uint8)
    x = np.ones((2, 256)) * [[1], [-1]]
    weights = gg.constant(type, (256,), lambda: block)
    want = x @ dequantize(block, type)[:, None]
    np.testing.assert_allclose(product(weights, x), want, rtol=1e-5)
    np.testing.assert_allclose(product(weights, x[1:]), want[1:], rtol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_two_neighbours_overflow_beside_the_largest_weights(sign):
    """Each token has one pair of values. An overflow in 16 bits would cost it more than the half step of each."""
    block = np.concatenate([np.float16([1]).view(np.uint8), np.full(32, 127, np.uint8)])
    x = np.zeros((2001, 32))
    x[:, 6], x[:, 7] = sign, np.linspace(-1, 1, len(x))
    got = product(gg.constant(gg.Q8_0, (32,), lambda: block), x)[:, 0] / 127
    half_steps = np.maximum(abs(x.sum(1)), 1) / 126 / 2
    np.testing.assert_array_less(abs(got - x.sum(1)), half_steps * 1.01)


@pytest.mark.parametrize("type", [gg.F32, gg.F16, gg.BF16, gg.Q8_0, gg.Q4_K, gg.Q6_K])
@pytest.mark.slow
def test_a_tokens_result_does_not_depend_on_the_batch_or_on_repacking(type):
    weights, in_place = weights_of(type, 512, 45)[0], weights_of(type, 512, 45, repack=False)[0]
    x = np.random.default_rng(1).standard_normal((300, 512))
    together = product(weights, x)
    for n_tokens in (1, 2, 3, 4, 5, 6, 7, 9, 129):
        np.testing.assert_array_equal(product(weights, x[-n_tokens:]), together[-n_tokens:])
        np.testing.assert_array_equal(product(in_place, x[-n_tokens:]), together[-n_tokens:])


@pytest.mark.parametrize("type", [type for type, format in FORMATS.items() if format.unrolled], ids=str)
@pytest.mark.slow
def test_one_token_gets_the_same_on_cpus_that_prefetch_differently(type, monkeypatch):
    x = exact_beside(type)(np.random.default_rng(1), (1, 1, 1, 512))[0, 0]
    weights, values = weights_of(type, 512, 45)
    here = product(weights, x)
    monkeypatch.setattr(strips, "FOLLOWS_LOADS", not strips.FOLLOWS_LOADS)
    np.testing.assert_array_equal(product(weights, x), here)
    np.testing.assert_allclose(here, x @ values.T, atol=1e-5 * abs(here).max())


@pytest.mark.parametrize("type", [gg.F16, gg.Q4_K])
@pytest.mark.parametrize("n_tokens", [1, 300])
def test_one_expert_may_get_all_the_tokens_and_twice(type, n_tokens):
    experts, values = weights_of(type, 256, 37, 50)
    x = in_blocks_of_256(np.random.default_rng(1), (1, n_tokens, 2, 256))[0].astype(np.float32)
    got = gg.mul_mat_id(experts, gg.tensor(x), gg.tensor(np.full((n_tokens, 2), 7, np.int32))).numpy()
    np.testing.assert_allclose(got.reshape(n_tokens, 2, 37), x @ values[7].T, atol=1e-3)


@pytest.mark.parametrize("rank", [1, 4, 8, 16, 17])
def test_an_adapters_factors_give_the_same_in_any_batch_and_may_change_between_runs(rank):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((rank, 70), np.float32)
    b = rng.standard_normal((45, rank), np.float32)
    x = rng.standard_normal((101, 70), np.float32)

    def change(rows):
        return gg.mul_mat(gg.tensor(b), gg.mul_mat(gg.tensor(a), gg.tensor(rows)))

    result = change(x)
    graph = gg.Graph(result).compute()
    a += 1
    b -= 1
    got = graph.compute()[result]
    np.testing.assert_allclose(got, x.astype(np.float64) @ a.T @ b.T, rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(got[-3:], change(x[-3:]).numpy())

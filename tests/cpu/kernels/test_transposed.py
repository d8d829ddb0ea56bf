"""Gradients through products, against NumPy on the dequantized weights."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.gradients.products import ROUNDED_RULES, RULES
from pyggml.graph.types import FLOATS, QUANTIZED
from tests.cpu.op_cases import Input

EXACT = 1e-12  # limits on the NMSE
ROUNDED = 2e-4


def leaf_of(type, *ne, repack=True):
    stored, values = Input(ne, type).make(np.random.default_rng(sum(ne)))
    return gg.constant(type, ne, lambda: stored.reshape(-1).view(np.uint8), repack=repack), values


def floats(*ne):
    return leaf_of(gg.F32, *ne, repack=False)


def computed(tensor, n_threads=2):
    return gg.Graph(tensor).compute(n_threads=n_threads)[tensor].reshape(tensor.ne[::-1])


def check(tensor, expected, limit=EXACT):
    got = computed(tensor)
    assert got.shape == expected.shape
    assert np.sum((got - expected) ** 2) <= limit * np.sum(expected**2)


def passed_back(weights, g, rules=RULES):
    x = gg.new_tensor(gg.F32, weights.ne[0], *g.ne[1:])
    return rules["mul_mat"](gg.mul_mat(weights, x), g)[1]


@pytest.mark.parametrize("repack", [True, False])
@pytest.mark.parametrize("type", [*FLOATS, *QUANTIZED], ids=str)
def test_a_gradient_passes_through_weights_of_every_type(type, repack):
    k = 512 if type.is_quantized else 77
    weights, values = leaf_of(type, k, 70, repack=repack)
    g, rows = floats(70, 5)
    check(passed_back(weights, g), rows @ values)
    check(passed_back(weights, g, ROUNDED_RULES), rows @ values, ROUNDED if type.is_quantized else EXACT)


@pytest.mark.parametrize(("rules", "limit"), [(RULES, EXACT), (ROUNDED_RULES, ROUNDED)])
@pytest.mark.parametrize(("k", "m", "n"), [(32, 1, 1), (352, 1100, 50), (64, 600, 1100), (96, 512, 49)])
def test_many_rows_and_tokens_give_the_same_bits_on_any_number_of_threads(k, m, n, rules, limit):
    weights, values = leaf_of(gg.Q8_0, k, m)
    g, rows = floats(m, n)
    result = passed_back(weights, g, rules)
    check(result, rows @ values, limit)
    np.testing.assert_array_equal(computed(result, 1), computed(result, 5))


@pytest.mark.parametrize("rules", [RULES, ROUNDED_RULES])
def test_packed_weights_are_not_read_again(rules):
    stored, _ = Input((64, 40), gg.Q8_0).make(np.random.default_rng(0))
    reads = []
    weights = gg.constant(gg.Q8_0, (64, 40), lambda: reads.append(1) or stored.reshape(-1))
    gg.mul_mat(weights, floats(64, 3)[0]).numpy()
    passed_back(weights, floats(40, 3)[0], rules).numpy()
    assert len(reads) == 1


@pytest.mark.parametrize("size", [1.0, 1e-12, 1e-30])
def test_rounding_keeps_the_many_small_values_of_a_logits_gradient(size):
    """Every row of the weights has a part in common, which cancels only if the small values count."""
    rng = np.random.default_rng(0)
    weights = gg.quantize(rng.standard_normal((8192, 64)) + 2, gg.Q8_0)
    rows = rng.dirichlet(np.ones(8192), 4)
    rows[range(4), [0, 100, 5000, 8191]] -= 1
    g = gg.tensor((rows * size).astype(np.float32))
    expected = rows * size @ weights.numpy().astype(np.float64)
    check(passed_back(weights, g, ROUNDED_RULES), expected[None, None], 3e-4)


def test_rounding_keeps_columns_of_very_small_weights():
    weights = gg.quantize(np.random.default_rng(0).standard_normal((64, 256)) * 1e-4, gg.Q4_0)
    g, rows = floats(64, 3)
    check(passed_back(weights, g, ROUNDED_RULES), rows @ weights.numpy(), ROUNDED)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_rounding_does_not_hide_a_gradient_that_is_not_finite(special):
    rows = np.ones((2, 64), np.float32)
    rows[0, 40] = special
    got = passed_back(leaf_of(gg.Q8_0, 32, 64)[0], gg.tensor(rows), ROUNDED_RULES).numpy()
    assert not np.isfinite(got[0]).any()
    assert np.isfinite(got[1]).all()


@pytest.mark.parametrize("addend_rows", [1, 7])
@pytest.mark.parametrize("m", [0, 16, 300])
def test_a_sum_of_gradients_is_taken_with_the_product(m, addend_rows):
    weights, values = floats(40, m)
    g, rows = floats(m, 7)
    addend, others = floats(40, addend_rows)
    check(passed_back(weights, g) + addend, rows @ values + others)


@pytest.mark.parametrize("m", [5, 45])
@pytest.mark.parametrize(
    ("i", "j", "b_type"), [(1, 1, gg.Q8_0), (3, 1, gg.F32), (1, 2, gg.F16), (2, 3, gg.Q8_0), (0, 1, gg.F32)], ids=str
)
def test_a_matrix_gets_the_gradients_of_all_the_heads_that_it_serves(i, j, m, b_type):
    a, matrices = floats(32, m, 2, 2)
    b, inputs = leaf_of(b_type, 32, 7, 2 * i, 2 * j)
    g, outputs = floats(7, m, 2 * i, 2 * j)
    outputs = outputs.swapaxes(2, 3)
    of_a, of_b = RULES["mul_mat"](gg.mul_mat(a, b), g.transpose())
    check(of_a, (outputs.swapaxes(2, 3) @ inputs).reshape(2, j, 2, i, m, 32).sum((1, 3)))
    check(of_b, outputs @ matrices.repeat(j, 0).repeat(i, 1))


@pytest.mark.parametrize("type", [gg.F32, gg.BF16, gg.Q4_K], ids=str)
@pytest.mark.parametrize("n_rows", [1, 2, 4])
@pytest.mark.parametrize("n_tokens", [0, 9, 300])
def test_gradients_reach_the_experts_that_were_chosen_and_their_rows(n_tokens, n_rows, type):
    k = 256 if type.is_quantized else 43
    experts, matrices = leaf_of(type, k, 37, 6)
    b, inputs = floats(k, n_rows, n_tokens)
    g, outputs = floats(37, 4, n_tokens)
    ids = np.random.default_rng(0).choice([0, 2, 2, 2, 5], (n_tokens, 4)).astype(np.int32)
    node = gg.mul_mat_id(experts, b, gg.tensor(ids))

    of_experts = np.einsum("tue,tum,tuk->emk", np.eye(6)[ids], outputs[0], np.tile(inputs[0], (4 // n_rows, 1)))
    of_routes = np.einsum("tum,tumk->tuk", outputs[0], matrices[0][ids])
    of_b = of_routes.reshape(1, n_tokens, 4 // n_rows, n_rows, k).sum(2)
    check(RULES["mul_mat_id"](node, g)[0], of_experts[None])
    check(RULES["mul_mat_id"](node, g)[1], of_b)
    check(ROUNDED_RULES["mul_mat_id"](node, g)[1], of_b, ROUNDED if type.is_quantized else EXACT)


def inner(a, b):
    return np.sum(computed(a).astype(np.float64) * computed(b))


@pytest.mark.parametrize("op", ["mul_mat", "mul_mat_id"])
def test_the_gradients_of_products_have_gradients_too(op):
    """Each is linear in either operand, so an operand times its gradient is the result times the result's."""
    ids = [gg.tensor([[0, 2], [2, 2], [1, 0]])] if op == "mul_mat_id" else []
    node = getattr(gg, op)(floats(9, 5, 3)[0], floats(9, 2, 3)[0], *ids)
    for gradient in RULES[op](node, floats(*node.ne)[0])[:2]:
        g, _ = floats(*gradient.ne)
        for source, part in zip(gradient.src[:2], RULES[gradient.op](gradient, g), strict=False):
            assert inner(source, part) == pytest.approx(inner(gradient, g), rel=1e-4)

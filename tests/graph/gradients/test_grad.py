"""What `grad` takes, gives and refuses. The rules themselves are checked on the op table."""

import sys

import numpy as np
import pytest

import pyggml as gg
from pyggml.cpu import lowering
from pyggml.graph.gradients.rules import RULES
from pyggml.graph.order import depth_first
from pyggml.graph.types import INTEGERS
from tests.cpu.op_table import CASES

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def x():
    return gg.tensor(X.copy(), name="x")


def arena_size(*outputs):
    return gg.Graph(*outputs)._planned(1).arena_size


def test_one_tensor_gives_one_gradient_and_several_a_list(x):
    loss = gg.sum(x * x)
    np.testing.assert_array_equal(gg.grad(loss, x), 2 * X)
    assert [g.shape for g in gg.grad(loss, (t for t in (x, loss, x)))] == [(3, 4), (1,), (3, 4)]
    assert gg.grad(loss, []) == []


@pytest.mark.parametrize("type", [gg.F32, gg.F16, gg.BF16])
def test_a_gradient_is_contiguous_f32_in_its_tensors_shape(type):
    x = gg.tensor(X.astype(type.dtype).T)
    g = gg.grad(gg.sum(x.transpose() * X), x)
    assert (g.type, g.ne, g.is_contiguous) == (gg.F32, x.ne, True)
    np.testing.assert_array_equal(g, X.T)


def test_a_gradient_follows_the_leaves_present_values(x):
    g = gg.grad(gg.sum(gg.sqr(x)), x)
    graph = gg.Graph(g).compute()
    x.set(5)
    assert (graph.compute()[g] == 10).all()


def test_intermediates_and_views_of_them_have_gradients(x):
    h = x * 3
    dx, dh, row = gg.grad(gg.sum(gg.sqr(h)), [x, h, h[1]])
    np.testing.assert_array_equal(dx, 18 * X)
    np.testing.assert_array_equal(dh, 6 * X)
    np.testing.assert_array_equal(row, 6 * X[1])


def test_what_the_loss_does_not_depend_on_has_zeros(x):
    unused = gg.tensor(X)
    empty = x[:0]
    gradients = gg.grad(gg.sum(x[0]) + gg.sum(empty), [unused, x[1:], x * 2, empty, gg.cpy(unused, x)])
    assert [g.shape for g in gradients] == [(3, 4), (2, 4), (3, 4), (0, 4), (3, 4)]
    assert not any(g.numpy().any() for g in gradients)


def test_no_gradient_passes_through_integers(x):
    picked = gg.get_rows(x, gg.argmax(gg.sum_rows(x).transpose()))
    loss = gg.sum(picked) + gg.sum(x.cast(gg.I32).cast(gg.F32)) + gg.sum(gg.top_k(x, 2).cast(gg.F32))
    np.testing.assert_array_equal(gg.grad(loss, x), [[0] * 4, [0] * 4, [1] * 4])


def test_a_gradient_passes_straight_through_a_block_format_and_its_views():
    x = gg.tensor(np.ones((3, 64), np.float32))
    want = np.zeros((3, 64))
    want[1:, 32:] = 1
    np.testing.assert_array_equal(gg.grad(gg.sum(x.cast(gg.Q4_0)[1:, 32:].cast(gg.F32)), x), want)


def test_bad_arguments_are_named(x):
    loss = gg.sum(x)
    with pytest.raises(gg.ShapeError, match=r"one element.*sum or mean.*'x'"):
        gg.grad(x, x)
    with pytest.raises(gg.ShapeError, match=r"cast to F32.*'w' Q8_0"):
        gg.grad(loss, [x, gg.quantize(np.ones(32), gg.Q8_0, name="w")])
    with pytest.raises(gg.ShapeError, match=r"'ids' I32"):
        gg.grad(loss, gg.tensor([1], name="ids"))
    for wrong in (X, None, [X], {"x": x}):
        with pytest.raises(TypeError, match="grad takes tensors"):
            gg.grad(loss, wrong)
    with pytest.raises(TypeError, match="grad takes tensors"):
        gg.grad(1.0, x)


def test_an_op_without_a_rule_matters_only_on_the_path(x, monkeypatch):
    monkeypatch.delitem(RULES, "sin")
    y = gg.tensor(X)
    loss = gg.sum(gg.sin(x) * y)
    np.testing.assert_allclose(gg.grad(loss, y), np.sin(X), atol=1e-6)
    with pytest.raises(gg.Error, match=r"the op sin has no backward rule.*custom op"):
        gg.grad(loss, x)


def test_every_public_op_with_real_results_has_a_rule():
    rewritten = {"view", "cpy", "set_rows", "causal_conv", "delta_rule", "selective_scan"}
    used = set()
    for case in CASES:
        result = case.build(gg, *(gg.new_tensor(input.type, *input.ne) for input in case.inputs))
        used |= {node.op for node in depth_first([result], set()) if node.src and node.type not in INTEGERS}
    assert used - rewritten - {"opt_step_adamw"} <= set(RULES)
    assert set(RULES) - {"reshape", "permute", "transpose"} <= set(lowering._LOWERINGS)


def test_a_graph_may_be_deeper_than_the_recursion_limit(x):
    y = x
    for _ in range(sys.getrecursionlimit()):
        y = (y + y) * 0.5  # and every step doubles the paths
    assert (gg.grad(gg.sum(y), x).numpy() == 1).all()


def test_second_derivatives_pass_through_views_and_copies(x):
    rows = gg.get_rows(x, gg.tensor([0, 0, 2]))[:, 1:]
    first = gg.grad(gg.sum(rows * rows * rows), x)
    counts = np.outer([2, 0, 1], [0, 1, 1, 1])
    np.testing.assert_array_equal(gg.grad(gg.sum(first), x), 6 * X * counts)


def test_slices_cost_their_own_size():
    x = gg.new_tensor(gg.F32, 64, 300)
    g = gg.grad(sum(gg.sum(gg.sqr(row)) for row in x), x)
    assert sum(node.nelements for node in gg.Graph(g).nodes if not node.base) < 10 * x.nelements


def test_the_gradient_of_a_table_takes_no_memory_for_each_index():
    table = gg.new_tensor(gg.F32, 16, 5000)
    g = gg.grad(gg.sum(gg.get_rows(table, gg.tensor(np.arange(500) % 7))), table)
    assert arena_size(g) < 3 * table.nbytes


def test_a_custom_op_brings_its_own_rule(x):
    y = gg.tensor(X[:1].copy())
    z = gg.map_custom2(x, y, lambda a, b: a * b, backward=lambda g, z, a, b: (g * b, (g * a)[0].cast(gg.F16)))
    z = gg.map_custom1(z, np.square, backward=lambda g, result, a: 2 * g * result / a)
    z = gg.custom_4d(gg.F32, 4, 3, 1, 1, [z, gg.tensor([1])], np.add, backward=lambda g, *_: [g, None])
    dx, dy = gg.grad(gg.sum(z[0]), [x, y])
    np.testing.assert_allclose(dx, [2 * X[0] ** 3, [0] * 4, [0] * 4])
    np.testing.assert_allclose(dy, 2 * X[0] ** 3)


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (None, gg.Error, "this map_custom1 has no backward rule.*backward="),
        (lambda g, y, a: None, gg.ShapeError, "one gradient for each of 1 operands, not None"),
        (lambda g, y, a: (g, g), gg.ShapeError, "one gradient for each of 1 operands, not 2"),
        (lambda g, y, a: g[0], gg.ShapeError, "in the shape of 'x'"),
        (lambda g, y, a: g.cast(gg.I32), gg.ShapeError, "must give floats"),
        (lambda g, y, a: X, TypeError, "lazy tensors.*not ndarray"),
        (3, TypeError, "backward is a function"),
    ],
)
def test_a_custom_rule_is_checked(x, backward, error, message):
    with pytest.raises(error, match=message):
        gg.grad(gg.sum(gg.map_custom1(x, np.square, backward=backward)), x)

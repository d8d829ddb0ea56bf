"""Gradients through views and writes. The losses are quadratic, so central differences of whole steps are exact."""

import contextlib

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.tensor import overlaps_itself

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def differences(loss, arrays):
    """The loss's gradient in each of the arrays that its leaves share. They are left as they were."""
    graph = gg.Graph(loss)
    saved = [array.copy() for array in arrays]

    def moved(array, index, step):
        array[index] += step
        value = graph.compute(n_threads=1)[loss].item()
        for each, old in zip(arrays, saved, strict=True):
            each[...] = old
        return value

    slopes = [[(moved(a, index, 1) - moved(a, index, -1)) / 2 for index in np.ndindex(a.shape)] for a in arrays]
    return [np.reshape(each, array.shape) for each, array in zip(slopes, arrays, strict=True)]


def small(rng, shape):
    return rng.integers(-2, 3, shape).astype(np.float32)


def random_view(rng, a):
    """Of any kind, and perhaps reaching outside `a`."""
    while True:
        with contextlib.suppress(gg.ShapeError):
            kind = rng.integers(4)
            if kind == 0:
                return a.permute(*rng.permutation(4).tolist())
            if kind == 1:
                return a[tuple(slice(rng.integers(n), None, rng.integers(1, 3)) for n in a.shape)]
            if kind == 2:
                return a.reshape(a.nelements // a.ne[0], a.ne[0])
            return a.view_3d(*rng.integers(1, 4, 3), *(4 * rng.integers(0, 7, 3)))


def random_write(rng, values, destination):
    if rng.random() < 0.5:
        flat = gg.repeat_4d(values.cont().reshape(values.nelements), values.nelements * destination.nelements)
        return gg.cpy(flat[: destination.nelements], destination)
    n, m, p, q = destination.ne
    flat = gg.repeat_4d(values.cont().reshape(values.nelements), values.nelements * n * 3 * p * q)
    return gg.set_rows(destination, flat[: n * 3 * p * q].reshape(n, 3, p, q), gg.tensor(rng.integers(0, m, 3)))


def random_loss(rng, leaves, writes):
    pool = list(leaves)
    for _ in range(12):
        a, b = (pool[index] for index in rng.integers(len(pool), size=2))
        kind = rng.random()
        if kind < 0.2:
            pool.append(a * 2)
        elif kind < 0.55 and writes and not overlaps_itself(b):
            pool.append(random_write(rng, a, b))
        else:
            pool.append(random_view(rng, a))
    return sum(gg.sum(gg.sqr(pool[index]) * small(rng, pool[index].shape)) for index in rng.permutation(len(pool)))


@pytest.mark.parametrize("writes", [False, True], ids=["views", "writes"])
@pytest.mark.parametrize("seed", range(40))
def test_random_views_and_writes(seed, writes):
    rng = np.random.default_rng(seed)
    arrays = [small(rng, (2, 3, 4)), small(rng, (4, 7))[:, 1:6], small(rng, (3, 4)).T]
    leaves = [gg.tensor(array) for array in arrays]
    everything = [array if array.base is None else array.base for array in arrays]  # a write may land in a leaf's gaps
    loss = random_loss(rng, leaves, writes)
    plain, gapped, transposed = differences(loss, everything)
    want = [plain, gapped[:, 1:6], transposed.T]

    saved = [array.copy() for array in everything]
    gradients = gg.grad(loss, leaves)
    for outputs in (gradients, [loss, *gradients], [gradients[0], loss, *gradients[1:]]):
        graph = gg.Graph(*outputs).compute()
        for gradient, expected in zip(gradients, want, strict=True):
            np.testing.assert_array_equal(graph[gradient], expected)
        for array, old in zip(everything, saved, strict=True):
            array[...] = old
    np.testing.assert_array_equal(gg.grad(loss, leaves[1][1:, ::2]), want[1][1:, ::2])


def test_a_view_of_a_leaf_stands_for_its_memory():
    x = gg.tensor(X)
    row = x[1]
    np.testing.assert_array_equal(gg.grad(gg.sum(row) + gg.sum(gg.sqr(x.transpose()[2])), row), [1, 1, 15, 1])


def test_each_element_of_a_view_that_repeats_has_a_gradient_of_its_own():
    x = gg.tensor(X[0])
    repeated = x.view_2d(4, 3, 0)
    by_element, by_memory = gg.grad(gg.sum(repeated * X), [repeated, x])
    np.testing.assert_array_equal(by_element, X)
    np.testing.assert_array_equal(by_memory, X.sum(0))


def test_a_view_that_another_reaches_past_has_its_gradient():
    row = (gg.tensor(X) * 2)[0]
    np.testing.assert_array_equal(gg.grad(gg.sum(row.view_1d(4, 8)), row), [0, 0, 1, 1])


def test_a_view_between_elements_is_refused_on_the_path_only():
    x = gg.tensor(X)
    y = gg.tensor(X[:2, 0].copy())
    loss = gg.sum(x[1].view_1d(2, 2) * y[:])
    assert gg.grad(loss, y[:1]).shape == (1,)
    with pytest.raises(gg.ShapeError, match="whole elements"):
        gg.grad(loss, x)


def test_a_cache_is_read_through_views_after_its_write():
    cache = gg.tensor(np.ones((5, 4), np.float16))
    k = gg.tensor(X[:2].copy())
    written = gg.set_rows(cache, k * 2, gg.tensor([3, 1]))
    loss = gg.sum(written[4]) + gg.sum(gg.sqr(cache[:4].cast(gg.F32)))
    dk, before, after = (g.numpy() for g in gg.grad(loss, [k, cache, written]))
    assert (cache.numpy() == 1).all()  # gradients write nothing
    np.testing.assert_array_equal(dk, 8 * X[:2])
    np.testing.assert_array_equal(before[:, 0], [2, 0, 2, 0, 1])
    np.testing.assert_array_equal(after[:, 0], [2, 20, 2, 4, 1])


@pytest.mark.parametrize("check_nan", [False, True])
def test_a_recurrent_state_is_kept_for_the_gradient(check_nan):
    rng = np.random.default_rng(0)
    arrays = [small(rng, (4, 2)), small(rng, (2, 3)), small(rng, (2, 4))]
    x, kernel, states = leaves = [gg.tensor(array) for array in arrays]
    slots = gg.tensor([1, -1, -1, -1]), gg.tensor([-1, -1, -1, 1])
    twice = [gg.causal_conv(x, kernel, states, *slots) for _ in range(2)]
    loss = gg.sum(gg.sqr(twice[0])) + gg.sum(gg.sqr(twice[1])) + gg.sum(gg.sqr(states))
    want = differences(loss, arrays)
    gradients = gg.grad(loss, leaves)
    graph = gg.Graph(loss, *gradients).compute(check_nan=check_nan)
    for gradient, expected in zip(gradients, want, strict=True):
        np.testing.assert_array_equal(graph[gradient], expected)


def test_a_loss_and_all_its_gradients_run_before_any_step():
    a = gg.tensor([2.0])
    b = gg.tensor([3.0])
    loss = a * b + gg.sqr(a)
    steps = [gg.cpy(each - gg.grad(loss, each), each) for each in (a, b)]
    graph = gg.Graph(*steps, loss).compute()
    assert (float(a), float(b), graph[loss].item()) == (2 - 7, 3 - 2, 10)


def test_a_graph_may_take_two_steps():
    a = gg.tensor([8.0])
    graph = gg.Graph()
    for _ in range(2):
        graph.expand(gg.cpy(a - gg.grad(gg.sqr(a), a) / 4, a))
    graph.compute()
    assert float(a) == 2


def test_a_write_that_grad_did_not_see_is_refused_where_it_would_matter():
    k = gg.tensor(X.copy())
    cache = gg.new_tensor(gg.F32, 4, 3, name="cache")
    early = gg.sqr(cache)
    loss = gg.sum(early * cache * k)
    dk = gg.grad(loss, k)
    ones = gg.tensor(np.ones_like(X))
    assert (gg.Graph(gg.cpy(ones, cache), dk).compute()[dk] == 1).all()
    for outputs in ([gg.cpy(k * 2, cache)], [early, gg.cpy(ones, cache)]):
        with pytest.raises(gg.Error, match=r"would be wrong.*cpy changes 'cache'"):
            gg.Graph(*outputs, dk).compute()


def test_so_is_one_through_another_leaf_over_the_same_array():
    k = gg.tensor(X.copy())
    array = np.ones((4, 4), np.float32)
    cache = gg.tensor(array[:3], name="cache")
    early = gg.sqr(cache)
    dk = gg.grad(gg.sum(early * cache * k), k)
    beside = gg.cpy(k[0] * 2, gg.tensor(array[3]))
    assert (gg.Graph(early, beside, dk).compute()[dk] == 1).all()
    last_row = gg.tensor(array[2])
    for outputs in ([gg.cpy(k[0] * 2, last_row)], [early, gg.cpy(gg.tensor(X[0]), last_row)]):
        with pytest.raises(gg.Error, match=r"would be wrong.*cpy changes 'cache'"):
            gg.Graph(*outputs, dk).compute()


def test_writes_that_cannot_be_followed_are_refused():
    array = X.copy()
    x = gg.tensor(X[0].copy())
    with pytest.raises(gg.Error, match=r"two leaves over the same memory"):
        gg.grad(gg.sum(gg.cpy(x, gg.tensor(array[1]))) + gg.sum(gg.tensor(array)), x)
    with pytest.raises(gg.Error, match=r"cpy into a view that overlaps itself"):
        gg.grad(gg.sum(gg.cpy(x, gg.tensor(array).view_2d(2, 2, 4))), x)

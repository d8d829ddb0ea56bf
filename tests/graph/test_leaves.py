"""Leaves share the memory of arrays, and nothing that the arrays' owners do takes it away."""

import gc
import mmap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import pyggml as gg

GRID = np.arange(120).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64])
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1, ::2, 1:, ::3],
        lambda x: x[1, 2, 3, 4, ...],
        lambda x: np.broadcast_to(x[0, 0, :, :1], (3, 4, 6)),
    ],
    ids=["whole", "transposed", "sliced", "scalar", "broadcast"],
)
def test_a_leaf_follows_its_array(dtype, cut):
    whole = GRID.astype(dtype)
    leaf = gg.tensor(cut(whole))
    result = leaf.cast(gg.F32)
    graph = gg.Graph(result).compute()
    whole += 1
    np.testing.assert_array_equal(graph.compute()[result], np.atleast_1d(cut(GRID) + 1), strict=False)
    assert leaf.shape == np.atleast_1d(cut(GRID)).shape


def test_writes_reach_the_array_and_spare_its_gaps():
    array = np.zeros(6, np.float32)
    gg.tensor(array[::2]).set([1, 2, 3])
    gg.cpy(gg.tensor([7.0, 8.0]), gg.tensor(array[1:4:2])).numpy()
    assert array.tolist() == [1, 7, 2, 8, 3, 0]


@pytest.mark.parametrize("n_threads", [1, 2])
def test_two_leaves_over_one_array_see_each_others_writes_in_order(n_threads):
    array = np.arange(100_001, dtype=np.float32)
    low, high = gg.tensor(array[:-1]), gg.tensor(array[1:])
    before, after = gg.neg(high), gg.neg(high)
    graph = gg.Graph(before, gg.cpy(low, gg.tensor(array[1:])), after).compute(n_threads=n_threads)
    np.testing.assert_array_equal(graph[before], -np.arange(1, 100_001))
    np.testing.assert_array_equal(graph[after], -np.arange(100_000))


def test_an_array_at_an_odd_address_works():
    array = np.zeros(1 + 4 * 64 * 5, np.uint8)[1:].view(np.float32).reshape(5, 64)
    array[:] = np.arange(5)[:, None]
    leaf = gg.tensor(array)
    np.testing.assert_array_equal(gg.mul_mat(leaf, leaf + leaf).numpy(), 2 * array @ array.T)


def read_only_leaves(folder):
    frozen = np.ones((2, 32), np.float32)
    frozen.flags.writeable = False
    np.save(folder / "mapped.npy", frozen)
    yield gg.tensor(frozen)
    yield gg.tensor(np.load(folder / "mapped.npy", mmap_mode="r"))
    yield gg.tensor(np.frombuffer(frozen.tobytes(), np.float32).reshape(2, 32))
    yield gg.quantize(frozen, gg.F16)
    yield gg.constant(gg.F32, (32, 2), lambda: frozen.copy().view(np.uint8))


def test_read_only_leaves_refuse_every_write(tmp_path):
    row, index = gg.new_tensor(gg.F32, 32), gg.tensor([0])
    writes = (lambda t: t.set(0), lambda t: gg.cpy(row, t.view_1d(32)), lambda t: gg.set_rows(t, row, index))
    for leaf in read_only_leaves(tmp_path):
        for write in writes:
            with pytest.raises(gg.ShapeError, match="read-only"):
                write(leaf)
        with pytest.raises(ValueError, match="read-only"):
            leaf.memory[0] = 0
        assert gg.sum(leaf).numpy().item() == 64


def test_a_graph_keeps_its_arrays_alive_and_then_lets_them_go():
    array = np.ones(1 << 20, np.float32)
    alive, total = weakref.ref(array), gg.sum(gg.tensor(array).view_1d(1000))
    graph = gg.Graph(total).compute()
    del array
    gc.collect()
    assert graph.compute()[total].item() == 1000
    del graph, total
    assert alive() is None


LEAVES = {"tensor": gg.tensor, "constant": lambda array: gg.constant(gg.F32, array.shape, lambda: array.view(np.uint8))}


@pytest.mark.parametrize("make", LEAVES.values(), ids=LEAVES)
def test_an_owner_cannot_shrink_an_array_under_a_graph(make):
    array = np.ones(1 << 20, np.float32)
    total = gg.sum(make(array))
    graph = gg.Graph(total).compute()
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1, refcheck=False)
    assert graph.compute()[total].item() == 1 << 20


@pytest.mark.parametrize("make", LEAVES.values(), ids=LEAVES)
def test_an_owner_cannot_unmap_an_array_under_a_graph(make):
    pages = mmap.mmap(-1, 4096)
    total = gg.sum(make(np.ndarray(1024, np.float32, pages)))
    graph = gg.Graph(total).compute()
    with pytest.raises(BufferError):
        pages.close()
    assert graph.compute()[total].item() == 0


@pytest.mark.parametrize("given", [np.zeros(127, np.uint8), np.zeros(128, np.int8), np.zeros(256, np.uint8)[::2], b""])
def test_a_constant_checks_what_it_is_given(given):
    weights = gg.constant(gg.F32, (32,), lambda: given)
    for result in (gg.sum(weights), gg.mul_mat(weights, gg.new_tensor(gg.F32, 32))):
        with pytest.raises(ValueError, match="must give 128 contiguous uint8"):
            result.numpy()


def test_quantize_takes_a_snapshot():
    array = np.full((2, 32), 127, np.float32)
    leaf = gg.quantize(array, "q8_0")
    array[:] = 0
    assert (leaf.type, leaf.nbytes, leaf.numpy().tolist()) == (gg.Q8_0, 68, [[127] * 32] * 2)


def test_set_converts_to_the_leafs_type():
    leaf = gg.new_tensor(gg.Q8_0, 32, 3)
    leaf.view_1d(32, leaf.nb[1]).set(np.arange(96, 128))
    assert leaf.numpy().tolist() == [[0] * 32, list(range(96, 128)), [0] * 32]


def test_threads_that_read_a_constant_at_once_agree_on_its_memory():
    both_inside = threading.Barrier(2, timeout=60)
    leaf = gg.constant(gg.F32, (4,), lambda: both_inside.wait() * np.ones(16, np.uint8))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: leaf.memory, range(2))
    assert np.shares_memory(first, second)

import subprocess
import sys

import numpy as np
import pytest

import pyggml as gg


def test_nothing_runs_until_asked_and_each_result_is_the_callers_own():
    x = gg.new_tensor(gg.F32, 2)
    y = x + 1
    graph = gg.Graph(y)
    with pytest.raises(gg.Error, match="call compute first"):
        graph[y]
    x.set([1, 2])
    first = graph.compute()[y]
    x.set([3, 4])
    assert graph[y].tolist() == [2, 3]
    assert (graph.compute()[y].tolist(), first.tolist(), np.asarray(y).tolist()) == ([4, 5], [2, 3], [4, 5])


def test_only_outputs_can_be_read_and_expand_adds_them():
    inner = gg.tensor([1.0]) + 1
    graph = gg.Graph(inner * 3).compute()
    with pytest.raises(KeyError, match="add it with expand"):
        graph[inner]
    assert graph.expand(inner).compute()[inner].tolist() == [2]


def test_operators_stay_lazy_and_broadcast_either_side():
    row, column = np.array([1.0, 2.0, 4.0]), np.array([[1.0], [8.0]], np.float32)
    for formula in (lambda x: row + x, lambda x: row - x, lambda x: row * -x, lambda x: row / x, lambda x: 2 / x - 1):
        result = formula(gg.tensor(column))
        assert isinstance(result, gg.Tensor)
        np.testing.assert_array_equal(result, formula(column))


def test_numpy_repeats_the_writes_that_it_depends_on():
    counter = gg.new_tensor(gg.F32, 1)
    step = gg.cpy(counter + 1, counter)
    assert [step.numpy().item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.slow
def test_a_chain_may_be_longer_than_pythons_recursion_limit():
    x, length = gg.tensor([0.0]), 20 * sys.getrecursionlimit()
    for _ in range(length):
        x = x + 1
    assert x.numpy().item() == length


def test_a_graph_without_work_computes():
    x = gg.tensor([[1, 2]]).transpose()
    assert gg.Graph().compute().expand(x).compute()[x].tolist() == [[1], [2]]


def test_a_computed_graph_in_a_cycle_is_collected_in_any_order():
    """The order in which Python clears a cycle depends on when young objects were last collected."""
    script = """
import gc, pyggml as gg
gg.exp(gg.tensor([0.0])).numpy()
gc.freeze()  # which makes each collection quick
for n_objects in range(1, 200):
    gc.set_threshold(n_objects, 10**6)
    cycle = [gg.Graph(gg.exp(gg.tensor([0.0]))).compute()]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import pyggml as gg
from pyggml.cpu import threads


def chain(seed, depth=20):
    """A graph of many short levels, its output, and NumPy's answer."""
    rng = np.random.default_rng(seed)
    w, values = rng.standard_normal((96, 96), np.float32) / 10, rng.standard_normal((5, 96), np.float32)
    x = gg.tensor(values)
    for _ in range(depth):
        x, values = gg.tanh(gg.mul_mat(gg.tensor(w), x)) + x, np.tanh(values @ w.T) + values
    return gg.Graph(x), x, values


@pytest.mark.parametrize("n_threads", [2, 8, 64])
def test_any_number_of_threads_gives_the_same_bits_every_time(n_threads):
    graph, x, want = chain(0)
    alone = graph.compute(n_threads=1)[x]
    np.testing.assert_allclose(alone, want, atol=1e-3)
    for _ in range(50):
        np.testing.assert_array_equal(graph.compute(n_threads=n_threads)[x], alone)
    threads._dismiss_idle_teams()


def test_graphs_run_from_several_threads_at_once():
    def run(seed):
        graph, x, want = chain(seed)
        for _ in range(30):
            np.testing.assert_allclose(graph.compute(n_threads=2)[x], want, atol=1e-3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(8)))


def test_workers_are_reused():
    chain(0)[0].compute(n_threads=3)
    before = threading.active_count()
    for seed in range(20):
        chain(seed, 2)[0].compute(n_threads=3)
    assert threading.active_count() == before


def test_idle_workers_stop_using_the_cpu():
    def workers_cpu_time():
        ours = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("pyggml-")}
        return [t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours]

    chain(0)[0].compute(n_threads=3)
    readings = [workers_cpu_time()]
    while len(readings) < 100 and (len(readings) < 5 or readings[-5] != readings[-1]):
        time.sleep(0.2)
        readings.append(workers_cpu_time())
    assert readings[-1]
    assert readings[-5] == readings[-1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_and_its_parent_both_go_on():
    graph, x, want = chain(0)
    graph.compute(n_threads=2)
    if not (child := os.fork()):
        os._exit(0 if np.allclose(graph.compute(n_threads=2)[x], want, atol=1e-3) else 1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_allclose(graph.compute(n_threads=2)[x], want, atol=1e-3)

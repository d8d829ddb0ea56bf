"""Constant weights are copied into panels once, many at a time."""

import contextlib
import weakref

import numpy as np
import pytest

import pyggml as gg
from pyggml.cpu import compile

N_WEIGHTS = 128


def products(on_read):
    """The sum of many products with constants, and NumPy's answer."""
    arrays = np.random.default_rng(0).standard_normal((N_WEIGHTS, 8, 8), np.float32)
    x = gg.tensor(np.ones(8, np.float32))
    weights = [gg.constant(gg.F32, (8, 8), lambda a=a: on_read(a.view(np.uint8).flatten())) for a in arrays]
    return sum((gg.mul_mat(w, x) for w in weights[1:]), gg.mul_mat(weights[0], x)), arrays.sum((0, 2))


def test_a_few_weights_at_a_time_are_in_memory_twice_and_progress_is_shown(monkeypatch):
    alive, most, reports = weakref.WeakValueDictionary(), [], []

    def on_read(array):
        alive[id(array)] = array
        most.append(len(alive))
        return array

    monkeypatch.setattr(compile, "byte_progress", lambda *_: contextlib.nullcontext(reports.append))
    result, want = products(on_read)
    for _ in range(2):
        np.testing.assert_allclose(result.numpy(), want, atol=1e-4)
    assert (len(most), max(most)) == (N_WEIGHTS, 4)
    assert reports == [4 * 256] * (N_WEIGHTS // 4)


def test_packing_that_fails_can_be_tried_again():
    reads = []

    def on_read(array):
        reads.append(array)
        if len(reads) == 50:
            raise OSError("the disk went away")
        return array

    result, want = products(on_read)
    with pytest.raises(OSError, match="went away"):
        result.numpy()
    np.testing.assert_allclose(result.numpy(), want, atol=1e-4)

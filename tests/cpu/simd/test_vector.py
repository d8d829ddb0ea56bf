"""Shuffles whose pattern depends on the register's width, at every width and not only this CPU's."""

import ctypes

import numpy as np
import pytest

from pyggml.cpu.kernel_cache import kernel
from pyggml.cpu.simd import f32, inline, load, store, totals


@kernel
def row_sums(n_rows, lanes):
    @inline
    def summed(rows):
        return totals(load(rows, f32, n_rows * lanes).split(lanes))

    def run(rows, out):
        store(out, summed(rows))

    return run


@pytest.mark.parametrize(("n_rows", "lanes"), [(8, 4), (8, 8), (16, 16)])
def test_totals_gives_each_vectors_sum_in_order(n_rows, lanes):
    rows, out = np.random.default_rng(0).integers(0, 1000, (n_rows, lanes)).astype("f"), np.zeros(n_rows, "f")
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(row_sums(n_rows, lanes))(rows.ctypes.data, out.ctypes.data)
    np.testing.assert_array_equal(out, rows.sum(axis=1))

"""`concat` against `numpy.concatenate` on F16 keys of 2,048 cells, 4 heads and 256 dimensions, on one thread.

Both write into memory that they have used before, so neither pays for page faults.
"""

import functools
import timeit

import numpy as np

import pyggml as gg

SHAPE = (2048, 4, 256)

for dim in range(3):
    axis = 2 - dim
    for added in (1, SHAPE[axis]):
        arrays = np.ones(SHAPE, np.float16), np.ones((*SHAPE[:axis], added, *SHAPE[axis + 1 :]), np.float16)
        graph = gg.Graph(gg.concat(*map(gg.tensor, arrays), dim))
        ours = functools.partial(graph.compute, n_threads=1)
        numpys = functools.partial(np.concatenate, arrays, axis, np.concatenate(arrays, axis))
        ratios = [timeit.timeit(numpys, number=10) / timeit.timeit(ours, number=10) for _ in range(31)]
        print(f"{added:4} more along dimension {dim}: {np.median(ratios):.2f} times NumPy's speed")

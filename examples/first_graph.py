"""A first graph: a quantized layer, planned once and run twice, whose results also go into a cache."""

import numpy as np

import pyggml as gg

rng = np.random.default_rng(0)

# Leaves hold values. ggml lists sizes innermost first, so an array of shape (4, 64) is a tensor [64, 4].
weights = gg.quantize(rng.standard_normal((4, 64)), gg.Q8_0, name="weights")
x = gg.new_tensor(gg.F32, 64, name="x")
cell = gg.new_tensor(gg.I32, 1, name="cell")
cache = gg.new_tensor(gg.F16, 4, 3, name="cache")

# Ops check shapes and build nodes. Nothing runs yet.
y = gg.set_name(gg.soft_max(gg.mul_mat(weights, x) / 8), "y")
graph = gg.Graph(y, gg.set_rows(cache, y, cell))
print(graph)

for step in range(2):
    x.set(rng.standard_normal(64))
    cell.set(step)
    graph.compute()
    print(f"step {step}: y = {graph[y].round(3)}")

# A view is other sizes and strides over the same bytes. This one is the cache's second column.
column = cache.view_2d(1, 3, cache.nb[1], gg.element_size(cache))
print(column)
print(column.numpy().ravel())

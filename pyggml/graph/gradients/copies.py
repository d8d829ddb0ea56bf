"""Gradients of the ops that move values, or change their type."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pyggml.graph import ops
from pyggml.graph.ops.copies import contiguous_as
from pyggml.graph.ops.windows import Window, get_rows_back, view_back
from pyggml.graph.tensor import Four, Tensor, raw_tensor


def _unchanged(node: Tensor, g: Tensor) -> tuple[Tensor]:
    """Rounding counts as no change, or else nothing could learn through a cast."""
    return (g,)


def _box(g: Tensor, ne: Four, start: Sequence[int]) -> Tensor:
    """The view of `[*ne]` elements from the coordinates `start` on."""
    offset = sum(index * stride for index, stride in zip(start, g.nb, strict=True))
    return raw_tensor(g.type, ne, "view", (g,), (offset,), g.nb, g.base or g, g.offset + offset)


def _concat(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    first, second = node.src
    (dim,) = node.params
    start = [0, 0, 0, 0]
    start[dim] = first.ne[dim]
    return _box(g, first.ne, (0, 0, 0, 0)), _box(g, second.ne, start)


def summed_to(g: Tensor, ne: Four) -> Tensor:
    """The gradient of a tensor of `[*ne]` that was tiled to the shape of `g`. It sums a dimension at a time."""
    for dim in range(4):
        if g.ne[dim] != ne[dim]:
            run = math.prod(ne[: dim + 1])
            outer = g.ne[dim + 1 :]
            copies = contiguous_as(g, run, g.ne[dim] // ne[dim], math.prod(outer))
            if run == 1:
                g = ops.sum_rows(copies.reshape(*copies.ne[1:]))
            else:
                g = view_back((run, copies.ne[2], 1, 1), [copies], [Window(copies.ne, (1, 0, run, 0))])
            g = g.reshape(*ne[: dim + 1], *outer)
    return g


RULES = {
    "cast": _unchanged,
    "cont": _unchanged,
    "gradient": _unchanged,
    "concat": _concat,
    "repeat": lambda node, g: (summed_to(g, node.src[0].ne),),
    "pad": lambda node, g: (_box(g, node.src[0].ne, node.params),),
    "get_rows": lambda node, g: (get_rows_back(g, node.src[1], node.src[0].ne), None),
    "get_rows_back": lambda node, g: (ops.get_rows(g, node.src[1]), None),
}

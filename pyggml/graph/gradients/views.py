"""Gradients through views.

A reshape or a permutation is undone. Any other view is a window on a tensor that holds it, and `backward` adds up all
the windows on one tensor in a single op. For `x` of `[6, 4]`, `x[1:3, 2:]` is sizes `[4, 2]`, strides (1, 6), offset 8.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pyggml.graph import ops
from pyggml.graph.ops.copies import contiguous_as
from pyggml.graph.ops.views import VIEW_OPS
from pyggml.graph.ops.windows import Window, through, view_back
from pyggml.graph.tensor import Tensor

Placed = tuple[Tensor, Window]  # a part of a gradient, and where it belongs


def holder_of(view: Tensor) -> tuple[Tensor, Window | None]:
    """The nearest tensor behind a view that has all its elements, and the window on them as if it were contiguous.

    There is no such window if the view cuts across the gaps of a leaf. The holder is then that leaf.
    """
    window = Window.of(view)
    holder = view.src[0]
    while True:
        inside = _inside(window, holder)
        if inside or holder.op not in VIEW_OPS:
            return holder, inside
        holder = holder.src[0]


def _inside(window: Window, holder: Tensor) -> Window | None:
    outer = Window.of(holder)
    start = window.offset - outer.offset
    if start < 0 or window.end > outer.end:
        return None
    if holder.is_contiguous:
        return window._replace(offset=start)
    first = _coordinates(start, outer)
    if first is None:
        return None
    dense = Window.whole(holder.ne).strides
    last = first
    strides = []
    for count, stride in zip(window.ne, window.strides, strict=True):
        step = _coordinates(stride, outer)
        if step is None:
            return None
        last = [index + (count - 1) * n for index, n in zip(last, step, strict=True)]
        strides.append(_dot(step, dense))
    if any(index >= size for index, size in zip(last, holder.ne, strict=True)):
        return None
    return Window(window.ne, (strides[0], strides[1], strides[2], strides[3]), _dot(first, dense))


def _coordinates(distance: int, window: Window) -> list[int] | None:
    """How many steps along each of the window's dimensions make up the distance, if any do."""
    steps = [0, 0, 0, 0]
    for dim in sorted(range(4), key=window.strides.__getitem__, reverse=True):
        if window.strides[dim]:
            steps[dim] = min(distance // window.strides[dim], window.ne[dim] - 1)
            distance -= steps[dim] * window.strides[dim]
    return None if distance else steps


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def gathered(tensor: Tensor, placed: Sequence[Placed]) -> Tensor:
    """The tensor's gradient, from those of windows on it."""
    parts = [part for part, _ in placed]
    windows = [window for _, window in placed]
    if len(parts) == 1 and parts[0].nelements == tensor.nelements and _is_dense(windows[0]):
        return contiguous_as(parts[0], *tensor.ne)
    return view_back(tensor.ne, parts, windows)


def _is_dense(window: Window) -> bool:
    dims = [dim for dim in range(4) if window.ne[dim] > 1]
    return all(window.strides[dim] == math.prod(window.ne[:dim]) for dim in dims)


def across_gaps(leaf: Tensor, view: Tensor, g: Tensor) -> Tensor:
    """A leaf's gradient from that of a view for which `holder_of` has no window. What falls in gaps is dropped."""
    layout = Window.of(leaf)
    return through(view_back((layout.end, 1, 1, 1), [g], [Window.of(view)]), layout)


def seen_through(view: Tensor, g: Tensor) -> Tensor:
    """The part of its base's gradient `g` that a view covers."""
    base = view.base or view
    if base.is_contiguous:
        return through(contiguous_as(g, *g.ne), Window.of(view))
    window = _inside(Window.of(view), base)
    if window:
        return through(contiguous_as(g, *g.ne), window)
    layout = Window.of(base)
    return through(view_back((layout.end, 1, 1, 1), [g], [layout]), Window.of(view))


def _permute(node: Tensor, g: Tensor) -> tuple[Tensor]:
    return (ops.permute(g, *map(node.params.index, range(4))),)


def _view_back(node: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    g = contiguous_as(g, *g.ne)
    return tuple(through(g, window) for window in node.params)


RULES = {
    "reshape": lambda node, g: (contiguous_as(g, *node.src[0].ne),),
    "permute": _permute,
    "transpose": _permute,
    "view_back": _view_back,
}

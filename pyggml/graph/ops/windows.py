"""Internal ops that gradients are made of: they add or write values into a part of a tensor, and give a new tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pyggml.graph.tensor import Four, Tensor, mismatch, raw_tensor
from pyggml.graph.types import F32


class Window(NamedTuple):
    """A view's layout in elements rather than bytes, so that it fits a tensor and its gradient alike."""

    ne: Four
    strides: Four
    offset: int = 0

    @classmethod
    def whole(cls, ne: Four) -> Window:
        """All of a contiguous tensor."""
        return cls(ne, (1, ne[0], ne[0] * ne[1], ne[0] * ne[1] * ne[2]))

    @classmethod
    def of(cls, tensor: Tensor) -> Window:
        """Where the tensor lies in the memory of its base."""
        size = tensor.type.type_size
        block = tensor.type.block_size
        steps = [stride if count > 1 else 0 for count, stride in zip(tensor.ne, tensor.nb, strict=True)]
        if any(step % size for step in (tensor.offset, *steps)):
            problem = f"a view's offset and strides must be whole elements of {size} bytes to have a gradient"
            raise mismatch("grad", problem, tensor)
        s0, s1, s2, s3 = (step // size * block for step in steps)
        return cls(tensor.ne, (s0 if block == 1 else 1, s1, s2, s3), tensor.offset // size * block)

    @property
    def end(self) -> int:
        """One past the last element."""
        if not math.prod(self.ne):
            return self.offset
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.ne, self.strides, strict=True))


def through(a: Tensor, window: Window) -> Tensor:
    """The view that a window has of the memory from `a` on."""
    size = a.type.type_size
    block = a.type.block_size
    nb0, nb1, nb2, nb3 = (stride // block * size for stride in window.strides)
    if block > 1 or window.ne[0] == 1:
        nb0 = size
    offset = window.offset // block * size
    return raw_tensor(a.type, window.ne, "view", (a,), (offset,), (nb0, nb1, nb2, nb3), a.base or a, a.offset + offset)


def view_back(ne: Four, parts: Sequence[Tensor] = (), windows: Sequence[Window] = ()) -> Tensor:
    """F32 zeros of `[*ne]`, to which each part is added in its window."""
    return raw_tensor(F32, ne, "view_back", tuple(parts), tuple(windows))


def get_rows_back(rows: Tensor, indices: Tensor, ne: Four) -> Tensor:
    """F32 zeros of `[*ne]`, to which each of the rows is added where `get_rows` would find it."""
    return raw_tensor(F32, ne, "get_rows_back", (rows, indices))


def after_cpy(memory: Tensor, window: Window, values: Tensor) -> Tensor:
    """What a contiguous tensor would be after a `cpy` into its window."""
    return raw_tensor(memory.type, memory.ne, "after_cpy", (values, memory), (window,))


def after_set_rows(memory: Tensor, window: Window, rows: Tensor, indices: Tensor) -> Tensor:
    """What a contiguous tensor would be after a `set_rows` into its window."""
    return raw_tensor(memory.type, memory.ne, "after_set_rows", (rows, indices, memory), (window,))

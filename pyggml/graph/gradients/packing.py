"""Several results from one node: it is a flat F32 tensor in which they follow each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pyggml.graph.tensor import Four, Tensor, raw_tensor
from pyggml.graph.types import F32


def packed(op: str, shapes: Sequence[Four], src: tuple[Tensor, ...], params: tuple[Any, ...]) -> Tensor:
    """A node with room for results of these shapes."""
    size = sum(map(math.prod, shapes))
    return raw_tensor(F32, (size, 1, 1, 1), op, src, params)


def unpacked(flat: Tensor, shapes: Sequence[Four]) -> list[Tensor]:
    """A view of each result."""
    views = []
    offset = 0
    for shape in shapes:
        size = math.prod(shape)
        part = flat if size == flat.ne[0] else flat.view_1d(size, offset)
        views.append(part.reshape(*shape))
        offset += size * F32.type_size
    return views

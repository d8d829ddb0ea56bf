"""The backward rule for rope: the gradient turns back by the same angles."""

from __future__ import annotations

import numpy as np

from pyggml.graph import ops
from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.gradients.elementwise import as_f32
from pyggml.graph.leaves import tensor
from pyggml.graph.ops.angles import speeds_of
from pyggml.graph.ops.attention import ROPE_TYPE_NORMAL, Rotation
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32


def _pairs(values: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """The first and the second value of each pair that turns."""
    n_pairs = rotation.n_pairs
    if rotation.mode == ROPE_TYPE_NORMAL:
        return values[..., 0 : 2 * n_pairs : 2], values[..., 1 : 2 * n_pairs : 2]
    return values[..., :n_pairs], values[..., n_pairs : 2 * n_pairs]


def _undivided_angles(positions: Tensor, rotation: Rotation, n_tokens: int) -> Tensor:
    """`[n_pairs, n_tokens]`, as they are before the frequency factors divide them."""
    kinds, frequencies, _ = speeds_of(rotation)
    n_kinds = len(rotation.sections) or 1
    speeds = np.eye(n_kinds)[kinds] * frequencies[:, None]  # a pair turns with one kind of position only
    by_token = positions.cast(F32).reshape(n_tokens, n_kinds).transpose()
    return ops.mul_mat(tensor(speeds.astype(np.float32)), by_token)


def _of_factors(node: Tensor, of_x: Tensor) -> Tensor:
    x, positions, factors = node.src
    rotation: Rotation = node.params[0]
    n_pairs = rotation.n_pairs
    n_tokens = x.ne[2]
    first, second = _pairs(as_f32(x), rotation)
    of_first, of_second = _pairs(of_x, rotation)
    of_angles = summed_to(of_second * first - of_first * second, (n_pairs, 1, n_tokens, 1))
    terms = of_angles.reshape(n_pairs, n_tokens) * _undivided_angles(positions, rotation, n_tokens)
    used = factors.cont().view_1d(n_pairs)
    of_used = -summed_to(terms, used.ne) / used / used
    return ops.pad(of_used, *(whole - part for whole, part in zip(factors.ne, used.ne, strict=True)))


def _rope(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    rotation: Rotation = node.params[0]
    backwards = rotation._replace(direction=-rotation.direction)
    of_x = raw_tensor(F32, g.ne, "rope", (g, *node.src[1:]), (backwards,))
    if len(node.src) == 2:
        return of_x, None
    return of_x, None, _of_factors(node, of_x)


RULES = {"rope": _rope}

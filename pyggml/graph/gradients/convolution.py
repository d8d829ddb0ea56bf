"""Backward rules for convolutions and for resampling. A full convolution is `im2col` and a product."""

from __future__ import annotations

from pyggml.graph import ops
from pyggml.graph.gradients.copies import summed_to
from pyggml.graph.gradients.elementwise import as_f32
from pyggml.graph.ops.copies import contiguous_as
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32


def _conv_dw(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    weights, picture = node.src
    across, down = node.params
    width, height, channels, batch = g.ne
    n_taps = across.size * down.size
    columns = raw_tensor(F32, (n_taps * channels, width, height, batch), "im2col", (picture,), node.params)
    under_taps = columns.reshape(n_taps, channels, width * height, batch)
    by_place = contiguous_as(g, 1, width * height, channels, batch).permute(0, 2, 1, 3)
    of_weights = summed_to(ops.mul(under_taps, by_place), (n_taps, channels, 1, 1))
    taps = contiguous_as(as_f32(weights), n_taps, channels)
    of_columns = ops.mul(ops.repeat(taps, under_taps), by_place).reshape(*columns.ne)
    return of_weights.reshape(*weights.ne), raw_tensor(F32, picture.ne, "col2im", (of_columns,), node.params)


def _resampled(node: Tensor, g: Tensor) -> tuple[Tensor]:
    x = node.src[0]
    return (raw_tensor(F32, x.ne, f"{node.op}_back", (x, g), node.params),)


RULES = {
    "im2col": lambda node, g: (raw_tensor(F32, node.src[0].ne, "col2im", (g,), node.params),),
    "col2im": lambda node, g: (raw_tensor(F32, node.src[0].ne, "im2col", (g,), node.params),),
    "conv_dw": _conv_dw,
    **dict.fromkeys(("pool_1d", "pool_2d", "interpolate", "pad_reflect_1d"), _resampled),
    "roll": lambda node, g: (ops.roll(g, *(-shift for shift in node.params)),),
}

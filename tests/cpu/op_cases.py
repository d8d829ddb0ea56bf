"""What the op table is written in: a case, its inputs, and the ways to draw their values."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

import pyggml as gg
from pyggml import BF16, F16, F32
from pyggml.graph.types import FLOATS

# Limits on the NMSE.
EXACT = 0.0
ROUNDING = 1e-11
ROUNDED_TO = {F32: ROUNDING, F16: 1e-7, BF16: 1e-5}
EIGHT_BIT_ACTIVATIONS = 1e-4


def normal(rng, shape):
    return rng.standard_normal(shape)


def wide(rng, shape):
    """From tiny to far past where exp overflows."""
    return rng.standard_normal(shape) * 10.0 ** rng.integers(-4, 3, shape)


def on_unit(rng, shape):
    return rng.random(shape)


def positive(rng, shape):
    return rng.uniform(0.1, 4, shape)


def on_eight_bits(rng, shape, block=32):
    """Values that survive being rounded to 8 bits in such blocks, so that a quantized product has to be exact."""
    quants = rng.integers(-127, 128, (*shape[:3], shape[3] // block, block))
    quants[..., 0] = 127
    return (rng.permuted(quants, axis=4) * rng.uniform(0.005, 0.03, (*quants.shape[:4], 1))).reshape(shape)


def in_opposed_pairs(rng, shape):
    """The same, for weights of eight bits. Without VNNI, two large neighbours of one sign make their steps coarser."""
    pairs = on_eight_bits(rng, shape).reshape(*shape[:3], -1, 2)
    return np.copysign(pairs, pairs[..., :1] * np.array([1, -1])).reshape(shape)


def in_blocks_of_256(rng, shape):
    return on_eight_bits(rng, shape, 256)


def exact_beside(type):
    if type.name.endswith("_K"):
        return in_blocks_of_256
    return in_opposed_pairs if type.name in ("Q8_0", "IQ4_NL", "IQ4_XS") else on_eight_bits


def below(limit):
    return lambda rng, shape: rng.integers(0, limit, shape)


def distinct_below(limit):
    return lambda rng, shape: rng.permuted(np.broadcast_to(np.arange(limit), (*shape[:3], limit)), axis=3)[
        ..., : shape[3]
    ]


def masks(rng, shape):
    """Scattered holes, and a run of cells that nobody sees. Everybody sees the first."""
    mask = np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape))
    mask[..., shape[3] // 2 : shape[3] * 3 // 4], mask[..., 0] = -np.inf, 0
    return mask


class Input(NamedTuple):
    ne: tuple[int, ...]
    type: gg.Type = F32
    draw: Callable = normal

    def make(self, rng):
        """The stored elements (bytes for a block format) and their values, both 4-D."""
        shape = (1, 1, 1, *self.ne[::-1])[-4:]
        if self.type.is_quantized:
            return random_blocks(rng, self.type, shape)
        stored = np.ascontiguousarray(self.draw(rng, shape)).astype(self.type.dtype)
        return stored, stored.astype(np.float64 if self.type in FLOATS else np.int64)


def dequantize(blocks, type):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.name])


def random_blocks(rng, type, shape):
    """Random bytes, from the blocks whose values come out near 1."""
    candidates = rng.integers(0, 256, (4000, type.type_size), np.uint8)
    sizes = np.abs(dequantize(candidates, type)).max(1)
    blocks = rng.choice(candidates[(sizes > 0.5) & (sizes < 4)], (*shape[:3], shape[3] // type.block_size))
    stored = blocks.reshape(*shape[:3], -1)
    return stored, dequantize(stored, type).astype(np.float64)


def stored_as(values, type):
    """The values after a conversion to the type."""
    return rounded(values, type)  # which the test of gradients replaces, since they pass straight through


def rounded(values, type):
    if type.is_quantized:
        return dequantize(gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[type.name]), type)
    return values.astype(type.dtype).astype(np.float64)


class Case(NamedTuple):
    name: str
    inputs: list[Input]
    build: Callable
    expect: Callable
    limit: float = ROUNDING


def op(name, inputs, expect, *arguments, limit=ROUNDING):
    """The case `g.name(*tensors, *arguments)`, which is `expect(*arrays, *arguments)`."""
    label = "-".join([name, *(f"{i.type}{list(i.ne)}" for i in inputs), *map(str, arguments)]).replace(" ", "")
    return Case(label, inputs, lambda g, *t: getattr(g, name)(*t, *arguments), lambda *a: expect(*a, *arguments), limit)

"""Rotary positions. The sines and cosines are computed once for a graph, and every layer multiplies by them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyggml.cpu import simd
from pyggml.cpu.arguments import Written, arguments, at, row_of, share, share_rows
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import dense
from pyggml.cpu.kernels.values import WIDTH, read, write
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import Vec, f32, f64, fma, i32, inline, peek, store
from pyggml.graph.ops.angles import speeds_of
from pyggml.graph.ops.attention import ROPE_TYPE_NORMAL, Rotation
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32, I32, I64


class Angles(NamedTuple):
    positions: Tensor  # I32 [n_tokens], or four such runs
    runs: Tensor  # I64 [n_dims / 2]: where each pair's positions start
    frequencies: Tensor  # the bits of f64 [n_dims / 2]
    divisors: Tensor  # [n_dims / 2]
    out: Written  # [n_dims, 2, n_tokens]: the factor of each value itself, and that of its partner
    magnitude: float
    neox: int


@inline
def store_turn(own: int, partner: int, angle: Vec, magnitude: float) -> None:
    store(own, simd.cos(angle).to(f32) * magnitude)
    store(partner, simd.sin(angle).to(f32) * magnitude)


@kernel
def rope_factors() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        positions, runs, frequencies, divisors, out, magnitude, neox = arguments(address, Angles)
        n_pairs = out.ne[0] // 2
        first, last = share(out.ne[2], task, n_tasks)
        for token in range(first, last):
            own = at(out, 0, token)
            partner = at(out, 1, token)
            for pair in range(n_pairs):
                position = peek(at(positions) + 4 * (peek(at(runs) + 8 * pair) + token), i32)
                angle = position * peek(at(frequencies) + 8 * pair, f64) / peek(at(divisors) + 4 * pair, f32)
                if neox:
                    i = 4 * pair  # the offsets of the pair's two values
                    j = 4 * (pair + n_pairs)
                else:
                    i = 8 * pair
                    j = 8 * pair + 4
                store_turn(own + j, partner + j, angle, magnitude)
                store(own + i, peek(own + j, f32))
                store(partner + i, -peek(partner + j, f32))

    return run


def _factors(plan: Plan, rotation: Rotation, positions: Tensor, divisors: Tensor | None = None) -> Tensor:
    n_pairs = rotation.n_pairs
    positions_a_token = len(rotation.sections) or 1
    n_tokens = positions.ne[0] // positions_a_token
    kinds, frequencies, magnitude = speeds_of(rotation)
    divisors = dense(plan, divisors) if divisors else table(np.ones(n_pairs, np.float32))
    out = raw_tensor(F32, (2 * n_pairs, 2, n_tokens, 1), "rope")
    tables = table(kinds.astype(np.int64) * n_tokens), table(frequencies.view(I64.dtype)), divisors
    angles = Angles(dense(plan, positions, I32), *tables, out, magnitude, rotation.mode != ROPE_TYPE_NORMAL)
    plan.add_split(rope_factors(), angles, n_tokens, out.nelements * 6)
    return out


class Rope(NamedTuple):
    x: Tensor
    factors: Tensor
    out: Written


@inline
def swap_neighbours(values: Vec) -> Vec:
    return values[[lane ^ 1 for lane in range(values.lanes)]]


@kernel
def rope(neox: bool) -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, factors, out = arguments(address, Rope)
        n_dims = factors.ne[0]
        run_length = n_dims // 2 if neox else n_dims  # with NeoX, each half has its partners in the other
        first, last = share_rows(x, task, n_tasks)
        for row in range(first, last):
            head, token, batch = row_of(x, row)
            values = at(x, head, token, batch)
            results = at(out, head, token, batch)
            for half in range(2 if neox else 1):
                end = (half + 1) * run_length
                for i in range(end - run_length, end, WIDTH):
                    own = read(F32, values, i, end)
                    partner = read(F32, values + (4 - 8 * half) * run_length, i, end) if neox else swap_neighbours(own)
                    turned = partner * read(F32, at(factors, 1, token), i, end)
                    write(F32, results, i, fma(own, read(F32, at(factors, 0, token), i, end), turned), end)
            for i in range(n_dims, x.ne[0], WIDTH):
                write(F32, results, i, read(F32, values, i, x.ne[0]), x.ne[0])

    return run


def _lower(plan: Plan, node: Tensor) -> None:
    x = dense(plan, node.src[0])
    factors = plan.shared(_factors, *node.params, *node.src[1:])
    code = rope(node.params[0].mode != ROPE_TYPE_NORMAL)
    plan.add_split(code, Rope(x, factors, node), x.nelements // x.ne[0], x.nelements * 0.2)


OPS = {"rope": _lower}

"""One kernel resamples a dimension: a result is the weighted sum, or the largest, of a run of neighbouring values.

An op only lists those runs and their weights, for each dimension that it changes. A second kernel takes a gradient
back along the same runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.cpu.arguments import Written, arguments, at, share
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import alias, contiguous
from pyggml.cpu.kernels.rows import LOWEST
from pyggml.cpu.kernels.values import WIDTH, filled, read, write
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import Vec, clear_bytes, f32, fma, helper, inline, maximum, peek, select, store
from pyggml.graph.ops import resampling as ops
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32


class Runs(NamedTuple):
    """For each result along a dimension."""

    dim: int
    starts: NDArray[Any]
    ends: NDArray[Any]
    weights: NDArray[Any]  # (n_results, longest run), or (n_results, 1) if they are equal within each run


class Resampling(NamedTuple):
    x: Tensor  # [inner, n, outer]
    bounds: Tensor  # I64 [2, n_results]
    weights: Tensor
    out: Written  # [inner, n_results, outer]


@kernel
def resample(takes_largest: bool) -> Body:
    nothing = np.float32(LOWEST if takes_largest else -0.0)

    @inline
    def with_value(so_far: Vec, value: Vec, weight: Vec) -> Vec:
        if not takes_largest:
            return fma(value, weight, so_far)
        return select(value.equals(value), maximum(so_far, value), value)

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        x, bounds, weights, out = arguments(address, Resampling)
        inner = x.ne[0]
        step = 4 if weights.ne[0] > 1 else 0
        first, last = share(out.ne[1] * out.ne[2], task, n_tasks)
        index = first % out.ne[1]
        outer = first // out.ne[1]
        for _ in range(first, last):
            start = peek(at(bounds, index))
            end = peek(at(bounds, index) + 8)
            shares = at(weights, index) - start * step
            if inner == 1:
                result: Any = nothing
                for j in range(start, end):
                    result = with_value(result, peek(at(x, j, outer), f32), peek(shares + j * step, f32))
                store(at(out, index, outer), result)
            for i in range(0, inner if inner > 1 else 0, WIDTH):
                results = filled(nothing)  # type: ignore[arg-type]
                for j in range(start, end):
                    results = with_value(results, read(F32, at(x, j, outer), i, inner), peek(shares + j * step, f32))
                write(F32, at(out, index, outer), i, results, inner)
            index += 1
            if index >= out.ne[1]:
                index = 0
                outer += 1

    return run


class Spreading(NamedTuple):
    g: Tensor  # [inner, n_results, outer]
    x: Tensor  # [inner, n, outer]; only the largest of a run needs it
    bounds: Tensor
    weights: Tensor
    out: Written  # [inner, n, outer]
    takes_largest: int


@kernel
def resample_back() -> Body:
    """Runs overlap, so a task has all the results of its part of the outer dimension."""

    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        g, x, bounds, weights, out, takes_largest = arguments(address, Spreading)
        step = 4 if weights.ne[0] > 1 else 0
        first, last = share(out.ne[2], task, n_tasks)
        for outer in range(first, last):
            clear_bytes(at(out, 0, outer), out.nb[2])
            for index in range(g.ne[1]):
                start = peek(at(bounds, index))
                end = peek(at(bounds, index) + 8)
                for i in range(g.ne[0] if start < end else 0):
                    gradient = peek(at(g, index, outer) + 4 * i, f32)
                    if takes_largest:
                        winner = _first_largest(at(x, 0, outer) + 4 * i, x.nb[1], start, end)
                        _add_to(at(out, winner, outer) + 4 * i, gradient)
                    else:
                        for j in range(start, end):
                            weight = peek(at(weights, index) + (j - start) * step, f32)
                            _add_to(at(out, j, outer) + 4 * i, gradient * weight)

    return run


@helper
def _first_largest(values: int, stride: int, start: int, end: int) -> int:
    """As in PyTorch, the first of equals takes the whole gradient, and a NaN beats any number."""
    winner = start
    for j in range(start + 1, end):
        value = peek(values + j * stride, f32)
        if value > peek(values + winner * stride, f32) or value != value:
            winner = j
    return winner


@inline
def _add_to(address: int, value: Vec) -> None:
    store(address, peek(address, f32) + value)


def _picking(dim: int, places: NDArray[Any]) -> Runs:
    return Runs(dim, places, places + 1, np.ones((len(places), 1)))


def _pooling(node: Tensor) -> Iterator[Runs]:
    for dim, (size, stride, padding, _) in enumerate(node.params[1:]):
        length = node.src[0].ne[dim]
        windows = np.arange(node.ne[dim]) * stride - padding
        starts = windows.clip(0, length)
        ends = (windows + size).clip(0, length)
        counts = np.maximum(ends - starts, 1) if node.op == "pool_1d" else np.full(len(starts), size)
        yield Runs(dim, starts, ends, 1 / counts[:, None])


def _cubic(distance: NDArray[Any]) -> NDArray[Any]:
    """Keys' kernel, with the -0.75 of PyTorch and OpenCV."""
    return np.where(distance < 1, np.polyval([1.25, -2.25, 0, 1], distance), np.polyval([-0.75, 3.75, -6, 3], distance))


def _scaling(dim: int, old: int, new: int, flags: int) -> Runs:
    mode = flags & 0xFF
    aligned = bool(flags & ops.SCALE_FLAG_ALIGN_CORNERS)
    # In F32, or a place at the edge of two values could fall on the other side than in ggml.
    if aligned and min(old, new) > 1:
        factor = np.float32(new - 1) / np.float32(old - 1)
    else:
        factor = np.float32(new) / np.float32(old)
    if mode == ops.SCALE_MODE_NEAREST:
        return _picking(dim, np.minimum((np.arange(new, dtype=np.float32) / factor).astype(np.int64), old - 1))
    half = 0.0 if aligned else 0.5
    centres = (np.arange(new)[:, None] + half) / factor - half
    if flags & ops.SCALE_FLAG_ANTIALIAS:  # a triangle as wide as a result, cut off at the edges
        radius = max(1.0, 1 / float(factor))
        starts, ends = np.clip((centres.T + 2 * half + [[-radius], [radius]]).astype(np.int64), 0, old)
        places = starts[:, None] + np.arange(max(1, (ends - starts).max()))
        triangle = np.maximum(1 - abs(places - centres) / radius, 0)
        weights = np.where(places < ends[:, None], triangle, 0.0)
        return Runs(dim, starts, ends, weights / np.maximum(weights.sum(1, keepdims=True), 1e-30))
    is_cubic = mode == ops.SCALE_MODE_BICUBIC
    places = np.floor(centres).astype(np.int64) + (np.arange(-1, 3) if is_cubic else np.arange(2))
    distances = abs(places - centres)
    inside = places.clip(0, old - 1)
    weights = np.zeros(places.shape)
    # The values at the edges stand for those beyond them.
    in_run = inside - inside[:, :1]
    shares = _cubic(distances) if is_cubic else 1 - distances
    np.add.at(weights, (np.arange(new)[:, None], in_run), shares)
    return Runs(dim, inside[:, 0], inside[:, -1] + 1, weights)


def _interpolation(node: Tensor) -> Iterator[Runs]:
    old = node.src[0].ne
    new = node.ne
    # What shrinks goes first, so that no intermediate is larger than both the operand and the result.
    for dim in sorted(range(4), key=lambda dim: new[dim] > old[dim]):
        if old[dim] != new[dim]:
            yield _scaling(dim, old[dim], new[dim], node.params[0] if dim < 2 else ops.SCALE_MODE_NEAREST)


def _mirroring(node: Tensor) -> Iterator[Runs]:
    last = node.src[0].ne[0] - 1
    yield _picking(0, last - abs(last - abs(np.arange(node.ne[0]) - node.params[0])))


def _rolling(node: Tensor) -> Iterator[Runs]:
    return (_picking(dim, np.roll(np.arange(node.ne[dim]), shift)) for dim, shift in enumerate(node.params) if shift)


_RUNS: dict[str, Callable[[Tensor], Iterator[Runs]]] = {
    "pool_1d": _pooling,
    "pool_2d": _pooling,
    "interpolate": _interpolation,
    "pad_reflect_1d": _mirroring,
    "roll": _rolling,
}


def _passes(node: Tensor) -> list[Runs]:
    return list(_RUNS[node.op](node)) or [_picking(3, np.arange(node.ne[3]))]


def _takes_largest(node: Tensor) -> bool:
    return node.op.startswith("pool") and node.params[0]


def _around(tensor: Tensor, dim: int) -> Tensor:
    """A contiguous tensor as `[inner, ne[dim], outer]`."""
    return alias(tensor, (math.prod(tensor.ne[:dim]), tensor.ne[dim], math.prod(tensor.ne[dim + 1 :]), 1))


def _result_of(x: Tensor, runs: Runs) -> Tensor:
    ne0, ne1, ne2, ne3 = (len(runs.starts) if dim == runs.dim else n for dim, n in enumerate(x.ne))
    return raw_tensor(F32, (ne0, ne1, ne2, ne3), "resample")


def _tables(runs: Runs) -> tuple[Tensor, Tensor]:
    bounds = np.stack([runs.starts, runs.ends], axis=1)
    return table(bounds.astype(np.int64)), table(runs.weights.astype(np.float32))


def _resample(plan: Plan, x: Tensor, runs: Runs, out: Tensor, takes_largest: bool) -> None:
    step = Resampling(_around(x, runs.dim), *_tables(runs), _around(out, runs.dim))
    inner, n_results, outer, _ = step.out.ne
    nanoseconds = outer * (runs.ends - runs.starts + 1).sum() * (1 + inner / 8)
    plan.add_split(resample(takes_largest), step, n_results * outer, nanoseconds)


def _lower(plan: Plan, node: Tensor) -> None:
    x = contiguous(plan, node.src[0])
    passes = _passes(node)
    for runs in passes:
        out = node if runs is passes[-1] else _result_of(x, runs)
        _resample(plan, x, runs, out, _takes_largest(node))
        x = out


def _lower_back(plan: Plan, node: Tensor) -> None:
    x, g = node.src
    forward = raw_tensor(F32, g.ne, node.op.removesuffix("_back"), (x,), node.params)
    passes = _passes(forward)
    takes_largest = _takes_largest(forward)
    operands = [contiguous(plan, x) if takes_largest else x]  # of each pass; a weighted sum needs only their shapes
    for runs in passes[:-1]:
        operands.append(_result_of(operands[-1], runs))
        if takes_largest:
            _resample(plan, operands[-2], runs, operands[-1], takes_largest)
    g = contiguous(plan, g)
    for runs, operand in reversed(list(zip(passes, operands, strict=True))):
        out = node if runs is passes[0] else raw_tensor(F32, operand.ne, node.op)
        values = _around(operand if takes_largest else g, runs.dim)
        step = Spreading(_around(g, runs.dim), values, *_tables(runs), _around(out, runs.dim), takes_largest)
        inner, _, outer, _ = step.out.ne
        plan.add_split(resample_back(), step, outer, inner * outer * (runs.ends - runs.starts + 1).sum())
        g = out


OPS = {
    **dict.fromkeys(_RUNS, _lower),
    **dict.fromkeys(("pool_1d_back", "pool_2d_back", "interpolate_back", "pad_reflect_1d_back"), _lower_back),
}

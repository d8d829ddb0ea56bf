"""NumPy's basic indexing, as views."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import SupportsIndex

import numpy as np

from pyggml.errors import ShapeError
from pyggml.graph.tensor import Tensor, describe, raw_tensor

Index = SupportsIndex | slice | EllipsisType | None
Axis = tuple[int, int]  # a size, and a stride in bytes


class _BadIndexError(ShapeError, IndexError):
    """It is also NumPy's kind of error, which ends a `for` loop over a tensor's rows."""


def sliced(a: Tensor, key: Index | tuple[Index, ...]) -> Tensor:
    """The view `a[key]`."""
    axes: list[Axis] = []  # the result's, outermost first
    offset = 0
    block = a.type.block_size
    indices = _one_for_each_dimension(a, key if isinstance(key, tuple) else (key,))
    dim = sum(index is not None for index in indices)
    for index in indices:
        if index is None:
            axes.append((1, a.type.type_size))
            continue
        dim -= 1
        places = _places(a, index, a.ne[dim])
        unit = 1 if dim else block
        if unit > 1 and (indices[-1] is None or places.step != 1 or places.start % unit or len(places) % unit):
            raise _error(a, f"a row of {a.type} is cut only into runs of whole blocks of {unit}, so cast to F32 first")
        offset += places.start // unit * a.nb[dim]
        if isinstance(index, slice):
            axes.append((len(places), places.step * a.nb[dim]))
    if len(axes) > 4:
        raise _error(a, f"the result would have {len(axes)} dimensions, and a tensor has at most 4")
    ne, nb = map(list, zip(*axes[::-1] or [(1, a.type.type_size)], strict=True))
    while len(ne) < 4:
        nb.append(nb[-1] * (ne[-1] if len(ne) > 1 else ne[0] // block))
        ne.append(1)
    sizes = (ne[0], ne[1], ne[2], ne[3])
    strides = (nb[0], nb[1], nb[2], nb[3])
    return raw_tensor(a.type, sizes, "view", (a,), (offset,), strides, a.base or a, a.offset + offset)


def _one_for_each_dimension(a: Tensor, key: tuple[Index, ...]) -> list[Index]:
    """The key with whole slices in place of its `...`, or at its end. Any `None` stays.

    A key that is longer than `shape` begins in the outer sizes of 1, which that drops.
    """
    gaps = [place for place, index in enumerate(key) if index is ...]
    n_given = sum(index is not None for index in key) - len(gaps)
    if len(gaps) > 1:
        raise _error(a, "an index may hold `...` only once")
    if n_given > 4:
        raise _error(a, "there are too many indices; a tensor has at most 4 dimensions")
    n_missing = max(len(a.shape) - n_given, 0)
    gap = gaps[0] if gaps else len(key)
    return [*key[:gap], *[slice(None)] * n_missing, *key[gap + 1 :]]


def _places(a: Tensor, index: Index, size: int) -> range:
    if isinstance(index, slice):
        places = range(size)[index]
        if len(places) < 2:
            return range(places.start, places.start + 1) if places else range(0)
        if places.step < 0:
            raise _error(a, "a view cannot step backwards; get_rows copies rows in any order")
        return places
    if isinstance(index, bool) or not isinstance(index, SupportsIndex) or np.asarray(index).ndim:
        kind = type(index).__name__
        raise TypeError(f"a tensor's indices are integers, slices, `...` and None, not {kind}; get_rows picks any rows")
    place = operator.index(index)
    if not -size <= place < size:
        raise _error(a, f"{place} is outside a dimension of {size}")
    return range(place % size, place % size + 1)


def _error(a: Tensor, problem: str) -> ShapeError:
    return _BadIndexError(f"indexing {describe(a)}, whose shape is {a.shape}: {problem}")

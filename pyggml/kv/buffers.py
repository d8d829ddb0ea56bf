"""One layer's keys and values: the buffers, the ops that write rows into them, and the views that attention reads."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.leaves import constant, tensor
from pyggml.graph.storage import Storage, allocate
from pyggml.graph.tensor import Tensor, raw_tensor, sizes
from pyggml.graph.types import F32, Type, row_size
from pyggml.kv.cells import Integers
from pyggml.kv.layouts import CacheLayout, check_keys_and_values

MAX_ROTATION = 128  # a larger Hadamard matrix costs more time and gains little


class LayerBuffers:
    """K is `[k_dim * n_head_kv, n_cells]`: a row for each cell. V is alike, or transposed, or absent (MLA).

    A quantized buffer holds rotated values (see `hadamard`). The rotation is its own inverse and keeps dot products,
    so attention applies `rotate_k` to queries and keys, and `rotate_v` to values and to its result.
    """

    def __init__(self, layout: CacheLayout, n_cells: int, type_k: Type, type_v: Type, *, v_transposed: bool) -> None:
        self.layout = layout
        self.n_cells = n_cells
        self.v_transposed = v_transposed and not layout.v_in_k
        self.k = _buffer("cache_k", type_k, layout.k_dim * layout.n_head_kv, n_cells)
        self.v: Tensor | None = None
        if layout.v_in_k:
            self._k_rotation = self._v_rotation = _rotation_size(type_k, math.gcd(layout.k_dim, layout.v_dim))
        else:
            if v_transposed and type_v.is_quantized:
                raise ShapeError(f"type_v={type_v} needs flash_attn=True, because blocks cannot be transposed")
            width = layout.v_dim * layout.n_head_kv
            if v_transposed:  # the first token touches every row, and with huge pages that would be all the memory
                self.v = _buffer("cache_v", type_v, n_cells, width, huge_pages=False)
            else:
                self.v = _buffer("cache_v", type_v, width, n_cells)
            self._k_rotation = _rotation_size(type_k, layout.k_dim)
            self._v_rotation = _rotation_size(type_v, layout.v_dim)

    def rotate_k(self, x: Tensor) -> Tensor:
        """Keys or queries, taken into the basis of the K buffer or back."""
        return _rotated(x, self._k_rotation)

    def rotate_v(self, x: Tensor) -> Tensor:
        """Values, taken into the basis of the V buffer or back."""
        return _rotated(x, self._v_rotation)

    def append(self, k: Tensor, v: Tensor | None, cells: Tensor, n_kv: int) -> tuple[Tensor, Tensor]:
        """Writes `k` and `v` `[dim, n_head_kv, n_tokens]` to `cells`; gives K and V as `[dim, n_kv, n_head_kv]`.

        These are views of the results of the writes, so whatever reads them runs afterwards.
        """
        layout = self.layout
        n_tokens = cells.ne[0]
        check_keys_and_values(layout, k, v, n_tokens)

        keys = ops.set_rows(self.k, _reshaped(self.rotate_k(k), self.k.ne[0], n_tokens), cells)
        if v is None or self.v is None:
            return self._views(keys, None, n_kv)
        width = layout.v_dim * layout.n_head_kv
        if self.v_transposed:  # a token is a column, so it is written as `width` rows of one element
            columns = _reshaped(v, 1, width, n_tokens).permute(0, 2, 1)
            values = ops.set_rows(self.v.reshape(1, self.n_cells, width), columns, cells)
        else:
            values = ops.set_rows(self.v, _reshaped(self.rotate_v(v), width, n_tokens), cells)
        return self._views(keys, values, n_kv)

    def views(self, n_kv: int) -> tuple[Tensor, Tensor]:
        """K and V as `append` gives them, for a graph that writes none."""
        return self._views(self.k, self.v, n_kv)

    def _views(self, keys: Tensor, values: Tensor | None, n_kv: int) -> tuple[Tensor, Tensor]:
        layout = self.layout
        k_head = row_size(keys.type, layout.k_dim)
        k_view = keys.view_3d(layout.k_dim, n_kv, layout.n_head_kv, keys.nb[1], k_head)
        if values is None:
            return k_view, keys.view_3d(layout.v_dim, n_kv, layout.n_head_kv, keys.nb[1], k_head)
        if self.v_transposed:
            line = row_size(values.type, self.n_cells)
            return k_view, values.view_3d(n_kv, layout.v_dim, layout.n_head_kv, line, line * layout.v_dim).transpose()
        v_head = row_size(values.type, layout.v_dim)
        return k_view, values.view_3d(layout.v_dim, n_kv, layout.n_head_kv, values.nb[1], v_head)

    def rows(self) -> dict[str, NDArray[Any]]:
        """The stored bits of "k" and, if there is one, of "v": in place, with a row for each cell."""
        rows = {"k": _bits(self.k)}
        if self.v is not None:
            rows["v"] = _bits(self.v).T if self.v_transposed else _bits(self.v)
        return rows

    def read(self, cells: Integers) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The keys and the values in `cells`, each `(len(cells), n_head_kv, dim)`."""
        layout = self.layout
        indices = tensor(cells)
        k = self.rotate_k(ops.get_rows(self.k, indices)).numpy().reshape(len(cells), layout.n_head_kv, layout.k_dim)
        if self.v is None:
            return k, k[..., : layout.v_dim].copy()
        v = self.rotate_v(ops.get_rows(self.v.transpose() if self.v_transposed else self.v, indices))
        return k, v.numpy().reshape(len(cells), layout.n_head_kv, layout.v_dim)

    def shifted(self, cells: Tensor, deltas: Tensor, layout: CacheLayout) -> Tensor:
        """The write that moves the keys in `cells` by `deltas` positions, as `layout` says."""
        n = cells.ne[0]
        assert layout.shift
        k = self.rotate_k(ops.get_rows(self.k, cells)).reshape(layout.k_dim, layout.n_head_kv, n)
        return ops.set_rows(self.k, _reshaped(self.rotate_k(layout.shift(k, deltas)), self.k.ne[0], n), cells)


def _buffer(name: str, type: Type, row_length: int, n_rows: int, *, huge_pages: bool | None = None) -> Tensor:
    """A zeroed leaf that costs memory only where it is written."""
    leaf = raw_tensor(type, sizes(name, type, (row_length, n_rows)))
    memory = allocate(leaf.nbytes, huge_pages=huge_pages, sparse=True)
    leaf.storage = Storage(lambda: memory, memory.size)
    leaf.name = name
    return leaf


def _bits(buffer: Tensor) -> NDArray[Any]:
    unit = 1 if buffer.type.is_quantized else buffer.type.type_size
    return buffer.memory.view(f"<u{unit}").reshape(buffer.ne[1], -1)


def _reshaped(x: Tensor, *ne: int) -> Tensor:
    return (x if x.is_contiguous else x.cont()).reshape(*ne)


def _rotation_size(type: Type, dim: int) -> int:
    return math.gcd(dim, MAX_ROTATION) if type.is_quantized else 0


def _rotated(x: Tensor, size: int) -> Tensor:
    return ops.mul_mat(hadamard(size), _reshaped(x, size, x.nelements // size)).reshape(*x.ne) if size else x


@functools.cache
def hadamard(size: int) -> Tensor:
    """An orthogonal, symmetric matrix that spreads a head's few large values over all, so that they round better."""
    indices = np.arange(size)
    signs = np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1)
    memory = (signs / math.sqrt(size)).astype(np.float32).reshape(-1).view(np.uint8)
    return constant(F32, (size, size), lambda: memory, name="hadamard")

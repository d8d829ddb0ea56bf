"""The lazy tensor: a type, sizes and strides, and the op that will produce its values."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyggml.errors import ShapeError
from pyggml.graph.storage import Bytes, Storage
from pyggml.graph.types import BF16, Type

Four = tuple[int, int, int, int]

MAX_ELEMENTS = 1 << 44  # keeps every size and address far inside 64 bits


class _Fields:
    """A tensor while it is being filled in. Only then may its layout be assigned."""

    __slots__ = ("__weakref__", "base", "name", "nb", "ne", "offset", "op", "params", "src", "storage", "type")

    type: Type
    ne: Four
    nb: Four
    op: str
    src: tuple[Tensor, ...]
    params: tuple[Any, ...]
    base: Tensor | None
    offset: int
    storage: Storage | None
    name: str


class Tensor(_Fields):
    """A node of a graph. Make one with `tensor`, `new_tensor`, `quantize` or an op.

    `ne` holds the four sizes, innermost first, and `nb` the strides in bytes. A view has no memory of its own: it
    lies `offset` bytes into `base`. A leaf's memory is its `storage`; any other tensor gets some from its graph.
    """

    __slots__ = ()
    __array_ufunc__ = None  # makes `array + tensor` call __radd__, so that it stays lazy

    def __new__(cls, *arguments: object, **keywords: object) -> Tensor:
        raise TypeError("make a tensor with pyggml.tensor(array), pyggml.new_tensor(type, *ne) or an op")

    def __setattr__(self, field: str, value: Any) -> None:
        if field == "name":
            value = str(value)
        elif field != "storage" or self.op != "leaf" or self.storage:  # kernels trust what the op has checked
            raise AttributeError(f"a tensor's {field} cannot be assigned; make a view, a reshape or a cast")
        object.__setattr__(self, field, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tensor cannot be copied or pickled; take its values with numpy()")

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes in NumPy's order, without the outer dimensions of size 1."""
        ne0, ne1, ne2, ne3 = self.ne
        if ne3 != 1:
            return ne3, ne2, ne1, ne0
        if ne2 != 1:
            return ne2, ne1, ne0
        if ne1 != 1:
            return ne1, ne0
        return (ne0,)

    @property
    def nelements(self) -> int:
        """The number of values."""
        return math.prod(self.ne)

    @property
    def nbytes(self) -> int:
        """The bytes from the first element to the end of the last, gaps included."""
        ne0, ne1, ne2, ne3 = self.ne
        nb0, nb1, nb2, nb3 = self.nb
        type = self.type
        if not (ne0 and ne1 and ne2 and ne3):
            return 0
        row = type.type_size + (ne0 // type.block_size - 1) * nb0
        return row + (ne1 - 1) * nb1 + (ne2 - 1) * nb2 + (ne3 - 1) * nb3

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements follow each other in memory, in order and without gaps."""
        ne0, ne1, ne2, ne3 = self.ne
        nb0, nb1, nb2, nb3 = self.nb
        type = self.type
        row = ne0 // type.block_size * type.type_size
        return (
            (nb0 == type.type_size or ne0 == type.block_size)
            and (nb1 == row or ne1 == 1)
            and (nb2 == row * ne1 or ne2 == 1)
            and (nb3 == row * ne1 * ne2 or ne3 == 1)
        )

    @property
    def memory(self) -> Bytes:
        """The bytes of a leaf, or of a view of one, in place."""
        storage = (self.base or self).storage
        if storage is None:
            raise ShapeError(f"{describe(self)} is computed by a graph, so it has no memory of its own; use a leaf")
        return storage.hold()[0][self.offset : self.offset + self.nbytes]

    def set(self, values: ArrayLike) -> None:
        """Writes now into a leaf, or a view of one. `values` has this tensor's `shape`, or broadcasts to it."""
        array = np.asarray(values)
        memory = self.memory
        check_writable("set", self)
        try:
            array = np.broadcast_to(array, self.ne[::-1])
        except ValueError:
            raise ShapeError(f"set: an array of shape {array.shape} does not fit {describe(self)}") from None
        kinds = "biu" if self.type.dtype.kind == "i" else "biuf"
        if array.dtype.kind not in kinds and array.dtype != BF16.dtype:
            raise ShapeError(f"set: an array of {array.dtype} does not fit {describe(self)}; convert it with astype")
        if self.type.is_quantized:
            array = leaves.quantize(array, self.type).memory.reshape(elements(self, memory).shape)
        elif not in_range(array, self.type):
            raise ShapeError(f"set: the values are out of range for {describe(self)}")
        elements(self, memory)[...] = array

    def numpy(self) -> NDArray[Any]:
        """Evaluates from the leaves' present values, into a new array. BF16 and block formats come as float32."""
        return graph.Graph(self).compute()[self]

    def raw(self) -> Bytes:
        """Evaluates, and gives the stored bytes, one row of them for each row of values."""
        values = self if self.op == "cast" else ops.cont(self)
        result = graph.Graph(values).compute().memory(values)
        return result.reshape(*self.shape[:-1], values.nb[1]).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor's values always come as a new array")
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        """Evaluates a tensor of one element."""
        if self.nelements != 1:
            raise TypeError(f"float() takes a tensor of one element, not {describe(self)}; index it, or use numpy()")
        return float(self.numpy().item())

    def __repr__(self) -> str:
        return printing.tensor_text(self)

    def __getitem__(self, key: slicing.Index | tuple[slicing.Index, ...]) -> Tensor:
        """A view, indexed as a NumPy array of this `shape` is: by integers, forward slices, `...` and None."""
        return slicing.sliced(self, key)

    def byte_offsets(self) -> NDArray[np.int64]:
        """Where each element, or each block of a block format, lies in the memory of `base`. It has this `shape`."""
        counts = (self.ne[0] // self.type.block_size, *self.ne[1:])
        indices = np.indices(counts[::-1], np.int64, sparse=True)
        offsets = sum(index * stride for index, stride in zip(indices, self.nb[::-1], strict=True))
        return np.asarray(self.offset + offsets, np.int64).reshape(*self.shape[:-1], counts[0])

    def view_1d(self, ne0: int, offset: int = 0) -> Tensor:
        """See `pyggml.view_1d`."""
        return ops.view_1d(self, ne0, offset)

    def view_2d(self, ne0: int, ne1: int, nb1: int, offset: int = 0) -> Tensor:
        """See `pyggml.view_2d`."""
        return ops.view_2d(self, ne0, ne1, nb1, offset)

    def view_3d(self, ne0: int, ne1: int, ne2: int, nb1: int, nb2: int, offset: int = 0) -> Tensor:
        """See `pyggml.view_3d`."""
        return ops.view_3d(self, ne0, ne1, ne2, nb1, nb2, offset)

    def view_4d(self, ne0: int, ne1: int, ne2: int, ne3: int, nb1: int, nb2: int, nb3: int, offset: int = 0) -> Tensor:
        """See `pyggml.view_4d`."""
        return ops.view_4d(self, ne0, ne1, ne2, ne3, nb1, nb2, nb3, offset)

    def reshape(self, *ne: int) -> Tensor:
        """See `pyggml.reshape`."""
        return ops.reshape(self, *ne)

    def permute(self, axis0: int, axis1: int, axis2: int = 2, axis3: int = 3) -> Tensor:
        """See `pyggml.permute`."""
        return ops.permute(self, axis0, axis1, axis2, axis3)

    def transpose(self) -> Tensor:
        """See `pyggml.transpose`."""
        return ops.transpose(self)

    def cont(self) -> Tensor:
        """See `pyggml.cont`."""
        return ops.cont(self)

    def cast(self, type: Type | str) -> Tensor:
        """See `pyggml.cast`."""
        return ops.cast(self, type)

    def __add__(self, other: Tensor | ArrayLike) -> Tensor:
        if isinstance(other, numbers.Real):
            return ops.scale_bias(self, 1.0, float(other))
        return ops.add(*operators.operands(self, other))

    def __sub__(self, other: Tensor | ArrayLike) -> Tensor:
        return ops.sub(*operators.operands(self, other))

    def __mul__(self, other: Tensor | ArrayLike) -> Tensor:
        if isinstance(other, numbers.Real):
            return ops.scale(self, float(other))
        return ops.mul(*operators.operands(self, other))

    def __truediv__(self, other: Tensor | ArrayLike) -> Tensor:
        return ops.div(*operators.operands(self, other))

    def __rsub__(self, other: ArrayLike) -> Tensor:
        return ops.sub(*operators.operands(other, self))

    def __rtruediv__(self, other: ArrayLike) -> Tensor:
        return ops.div(*operators.operands(other, self))

    def __pow__(self, other: Tensor | ArrayLike) -> Tensor:
        return operators.power(self, other)

    def __rpow__(self, other: ArrayLike) -> Tensor:
        return operators.power(other, self)

    def __matmul__(self, other: Tensor | ArrayLike) -> Tensor:
        return operators.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Tensor:
        return operators.matmul(other, self)

    def __neg__(self) -> Tensor:
        return ops.neg(self)

    __radd__ = __add__
    __rmul__ = __mul__


def raw_tensor(
    type: Type,
    ne: Four,
    op: str = "leaf",
    src: tuple[Tensor, ...] = (),
    params: tuple[Any, ...] = (),
    nb: Four | None = None,
    base: Tensor | None = None,
    offset: int = 0,
) -> Tensor:
    """A tensor with these fields, contiguous unless it is given strides. The caller has checked that they fit."""
    if nb is None:
        row = ne[0] // type.block_size * type.type_size
        nb = (type.type_size, row, row * ne[1], row * ne[1] * ne[2])
        if ne[0] * ne[1] * ne[2] * ne[3] > MAX_ELEMENTS:
            raise ShapeError(f"{op}: a result of {list(ne)} is past the limit of {MAX_ELEMENTS:,} elements")
    new = _Fields()
    new.type = type
    new.ne = ne
    new.nb = nb
    new.base = base
    new.offset = offset
    new.op = op
    new.src = src
    new.params = params
    new.storage = None
    new.name = ""
    new.__class__ = Tensor  # only now, because ten calls of __setattr__ would double the time to build a graph
    return new  # type: ignore[return-value]


def describe(tensor: Tensor) -> str:
    """How an error message names a tensor: `'x' F32 [64, 3]`."""
    name = repr(tensor.name) if tensor.name else f"({tensor.op})"
    return f"{name} {tensor.type} {list(tensor.shape[::-1])}"


def mismatch(op: str, problem: str, *operands: Tensor) -> ShapeError:
    """The error for operands that do not fit an op."""
    return ShapeError(f"{op}: {problem}; got {' and '.join(map(describe, operands))}")


def check_types(op: str, allowed: tuple[Type, ...], *operands: Tensor) -> None:
    """Each operand must be a tensor of an allowed type."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{op} takes tensors, not {type(operand).__name__}; wrap an array with pyggml.tensor")
        if operand.type not in allowed:
            raise mismatch(op, f"the type must be one of {', '.join(map(str, allowed))} (see cast)", operand)


def number(value: float) -> float:
    """An op's parameter. `float` alone would evaluate a tensor once, and the graph would not depend on it."""
    if isinstance(value, Tensor):
        raise TypeError(f"this op takes a number, not {describe(value)}; use an operator, or float() for its value now")
    return float(value)


def in_range(values: NDArray[Any], type: Type) -> bool:
    """Whether none of the values would wrap around in an integer type. NumPy's own conversions do not tell."""
    if type.dtype.kind != "i" or not values.size:
        return True
    limits = np.iinfo(type.dtype)
    return limits.min <= int(values.min()) and int(values.max()) <= limits.max


def check_writable(op: str, tensor: Tensor) -> None:
    """The tensor must not lie in a weight or in a read-only array."""
    storage = (tensor.base or tensor).storage
    if storage is not None and not storage.writable:
        raise mismatch(op, "the destination is read-only, so write into a copy from new_tensor", tensor)


def sizes(op: str, type: Type, ne: Iterable[int]) -> Four:
    """One to four sizes from the caller, checked and filled up with ones."""
    given = tuple(map(operator.index, ne))
    if not 1 <= len(given) <= 4 or min(given) < 0:
        raise ShapeError(f"{op}: give one to four sizes, none negative, not {list(given)}")
    ne0, ne1, ne2, ne3 = (*given, 1, 1, 1)[:4]
    if (ne0 or 1) * (ne1 or 1) * (ne2 or 1) * (ne3 or 1) > MAX_ELEMENTS:
        raise ShapeError(f"{op}: {list(given)} is past the limit of {MAX_ELEMENTS:,} elements")
    if ne0 % type.block_size:
        raise ShapeError(f"{op}: a row of {ne0} values is no multiple of {type}'s block of {type.block_size}")
    return ne0, ne1, ne2, ne3


def repeats(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    """Whether whole copies of `small` tile `large`: ggml's broadcasting rule."""
    return small == large or all(m % n == 0 if n else m == 0 for n, m in zip(small, large, strict=True))


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share bytes. Unusual interleavings count as overlapping."""
    counts = (tensor.ne[0] // tensor.type.block_size, *tensor.ne[1:])
    reach = tensor.type.type_size
    for stride, count in sorted(zip(tensor.nb, counts, strict=True)):
        if count > 1:
            if stride < reach:
                return True
            reach += (count - 1) * stride
    return False


def elements(tensor: Tensor, memory: Bytes) -> NDArray[Any]:
    """A 4-D NumPy view of the tensor whose bytes are `memory`. A block format's rows are rows of bytes."""
    ne0, ne1, ne2, ne3 = tensor.ne
    nb0, nb1, nb2, nb3 = tensor.nb
    type = tensor.type
    if type.is_quantized:
        ne0 = ne0 // type.block_size * type.type_size
        nb0 = 1
    if not memory.size:
        return np.empty((ne3, ne2, ne1, ne0), type.dtype)
    return np.ndarray((ne3, ne2, ne1, ne0), type.dtype, memory, 0, (nb3, nb2, nb1, nb0))


# Tensor's methods are shorthands for these modules, which in turn need the class.
from pyggml.graph import graph, leaves, ops, printing, slicing  # noqa: E402
from pyggml.graph.ops import operators  # noqa: E402

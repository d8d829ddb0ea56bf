"""How a kernel gets its arguments.

Each kernel declares them as a NamedTuple of tensors, ints and floats. The planner fills one in, `Program` writes it
out as 64-bit words, and the kernel reads it back with `arguments`. A kernel writes only to the tensors that it
declares as `Written`. In a kernel a tensor has just `ne`, `nb` and, through `at`, its address.
"""

from __future__ import annotations

import functools
import typing
from typing import Annotated, Any, NamedTuple, TypeVar

from pyggml.cpu.simd import f32, f64, inline, minimum, peek
from pyggml.graph.tensor import Four, Tensor

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
Written = Annotated[Tensor, "written"]  # a field that the kernel writes to, and may read too


class Operand(NamedTuple):
    """A tensor inside a kernel."""

    address: int
    ne: Four
    nb: Four


@functools.cache
def field_types(declaration: type) -> dict[str, type]:
    """Tensor, int or float, for each field."""
    return typing.get_type_hints(declaration)


@inline
def arguments(address: int, declaration: type[Arguments]) -> Arguments:
    """The arguments at an address. Floats come as f32."""
    fields: list[Any] = []
    for kind in field_types(declaration).values():
        if kind is Tensor:
            words = [peek(address + 8 * i) for i in range(9)]
            fields.append(Operand(words[0], tuple(words[1:5]), tuple(words[5:])))
        else:
            fields.append(peek(address, f64).to(f32) if kind is float else peek(address))
        address += 72 if kind is Tensor else 8
    return declaration(*fields)


@inline
def at(tensor: Tensor, i1: int = 0, i2: int = 0, i3: int = 0) -> int:
    """The address of a row."""
    address, _, nb = typing.cast(Operand, tensor)
    return address + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]


@inline
def at_repeating(tensor: Tensor, i1: int, i2: int, i3: int) -> int:
    """The address of a row, in a tensor that is repeated to a larger shape."""
    return at(tensor, i1 % tensor.ne[1], i2 % tensor.ne[2], i3 % tensor.ne[3])


@inline
def unravel(index: int, inner: int, middle: int) -> tuple[int, int, int]:
    """The three coordinates, innermost first, of a flat index."""
    rest = index // inner
    return index % inner, rest % middle, rest // middle


@inline
def at_most(number: int, limit: int) -> int:
    """`min`, which an inline function cannot use."""
    return typing.cast(int, minimum(number, limit))


@inline
def share(count: int, task: int, n_tasks: int, unit: int = 1) -> tuple[int, int]:
    """The start and end of one task's part of `count` things, which are dealt out in whole units."""
    units = (count + unit - 1) // unit
    return at_most(units * task // n_tasks * unit, count), at_most(units * (task + 1) // n_tasks * unit, count)


@inline
def share_rows(tensor: Tensor, task: int, n_tasks: int) -> tuple[int, int]:
    """One task's part of a tensor's rows, as flat indices."""
    return share(tensor.ne[1] * tensor.ne[2] * tensor.ne[3], task, n_tasks)


@inline
def row_of(tensor: Tensor, row: int) -> tuple[int, int, int]:
    """The coordinates of a row with a flat index."""
    return unravel(row, tensor.ne[1], tensor.ne[2])

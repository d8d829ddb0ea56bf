"""Ops whose arithmetic is the user's: a NumPy function, a Numba function or a C function."""

from __future__ import annotations

import enum
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pyggml.graph.tensor import Tensor, check_types, mismatch, raw_tensor, sizes
from pyggml.graph.types import ENCODABLE, INTEGERS, TYPES, Type, as_type

CUSTOM_OPS = ("map_custom1", "map_custom2", "map_custom3", "custom")
N_TASKS_MAX = -1
MAX_SOURCES = 10  # as many as a `struct ggml_tensor` has room for

Function = Callable[..., Any]


class Language(enum.Enum):
    NUMPY = enum.auto()
    NUMBA = enum.auto()
    C = enum.auto()


class Custom(NamedTuple):
    """The parameters of a custom node."""

    function: Any
    language: Language
    n_tasks: int
    userdata: Any
    backward: Function | None


def _language(op: str, fun: Any, n_c_parameters: int, userdata: Any) -> Language:
    """Whoever has made a Numba or cffi object has imported that library, so this need not."""
    numba = sys.modules.get("numba")
    cffi = sys.modules.get("_cffi_backend")
    if numba and isinstance(fun, numba.core.dispatcher.Dispatcher):
        if not (userdata is None or isinstance(userdata, numbers.Real)):
            raise TypeError(f"{op}: a Numba function's userdata is an int or a float; give it arrays as operands")
        return Language.NUMBA
    if hasattr(fun, "native_name"):  # a numba.cfunc
        parameters = fun.ctypes.argtypes
    elif cffi and isinstance(fun, cffi.FFI.CData):
        parameters = cffi.typeof(fun).args if fun and cffi.typeof(fun).kind == "function" else ()
    elif callable(fun) and not hasattr(fun, "argtypes"):  # which a ctypes function has
        return Language.NUMPY
    else:
        raise TypeError(f"{op} takes a NumPy, Numba or cffi function, not {type(fun).__name__}")
    if len(parameters) != n_c_parameters:
        raise TypeError(f"{op} takes a C function of {n_c_parameters} parameters, as in ggml, not {fun!r}")
    if not (userdata is None or (cffi and isinstance(userdata, cffi.FFI.CData))):
        raise TypeError(f"{op}: a C function's userdata is a cffi pointer, not {type(userdata).__name__}")
    return Language.C


def _custom(
    op: str,
    like: Tensor,
    sources: tuple[Tensor, ...],
    fun: Function,
    n_tasks: int,
    userdata: Any,
    backward: Function | None,
) -> Tensor:
    check_types(op, TYPES, *sources)
    n_passed = 0 if op == "custom" else len(sources)  # to a C function, besides dst, ith, nth and userdata
    language = _language(op, fun, 4 + n_passed, userdata)
    if language is not Language.C and like.type not in ENCODABLE + INTEGERS:
        raise mismatch(op, f"the result would be {like.type}, which can only be read, so cast to F32 first", like)
    n_tasks = operator.index(n_tasks)
    if n_tasks < 1 and n_tasks != N_TASKS_MAX:
        raise ValueError(f"{op}: n_tasks must be positive or N_TASKS_MAX, not {n_tasks}")
    if not (backward is None or callable(backward)):
        raise TypeError(f"{op}: backward is a function that builds the operands' gradients, not {backward!r:.40}")
    return raw_tensor(like.type, like.ne, op, sources, Custom(fun, language, n_tasks, userdata, backward))


def map_custom1(
    a: Tensor, fun: Function, n_tasks: int = N_TASKS_MAX, userdata: Any = None, *, backward: Function | None = None
) -> Tensor:
    """`fun` applied to `a`; same shape and type.

    A plain function `fun(a)` takes an array and returns one. A Numba function `fun(dst, a, ith, nth)` takes 4-D
    arrays and fills part `ith` of `nth` of `dst`, on the graph's threads. Either gets any `userdata` as one more
    argument. A cffi function pointer has ggml's signature. `nth` is the number of threads, or `n_tasks` if less.

    For `grad`, `backward(g, result, a)` gets the result's gradient, the result and the operands as lazy tensors. It
    returns each operand's gradient, or None for one that has none.
    """
    return _custom("map_custom1", a, (a,), fun, n_tasks, userdata, backward)


def map_custom2(
    a: Tensor,
    b: Tensor,
    fun: Function,
    n_tasks: int = N_TASKS_MAX,
    userdata: Any = None,
    *,
    backward: Function | None = None,
) -> Tensor:
    """As `map_custom1`, with `fun(a, b)` or `fun(dst, a, b, ith, nth)`; the shape and type of `a`."""
    return _custom("map_custom2", a, (a, b), fun, n_tasks, userdata, backward)


def map_custom3(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    fun: Function,
    n_tasks: int = N_TASKS_MAX,
    userdata: Any = None,
    *,
    backward: Function | None = None,
) -> Tensor:
    """As `map_custom1`, with `fun(a, b, c)` or `fun(dst, a, b, c, ith, nth)`; the shape and type of `a`."""
    return _custom("map_custom3", a, (a, b, c), fun, n_tasks, userdata, backward)


def custom_4d(
    type: Type | str,
    ne0: int,
    ne1: int,
    ne2: int,
    ne3: int,
    args: Sequence[Tensor],
    fun: Function,
    n_tasks: int = N_TASKS_MAX,
    userdata: Any = None,
    *,
    backward: Function | None = None,
) -> Tensor:
    """As `map_custom1`, with `fun(*args)` or `fun(dst, *args, ith, nth)`, for a result of `[ne0, ne1, ne2, ne3]`.

    `args` holds up to 10 tensors. A C function finds them in `dst->src`.
    """
    type = as_type(type)
    sources = tuple(args)
    if len(sources) > MAX_SOURCES:
        raise ValueError(f"custom_4d takes up to {MAX_SOURCES} tensors, not {len(sources)}")
    like = raw_tensor(type, sizes("custom_4d", type, (ne0, ne1, ne2, ne3)))
    return _custom("custom", like, sources, fun, n_tasks, userdata, backward)

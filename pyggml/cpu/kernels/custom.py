"""Custom ops. A NumPy function runs between two levels; Numba and C functions are kernels like any other."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import cffi
import numpy as np

from pyggml.cpu.arguments import Written, arguments, at
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.copies import contiguous, copy
from pyggml.cpu.plan import Memory, Plan, table
from pyggml.cpu.simd import call_address, copy_bytes, peek, store
from pyggml.errors import ShapeError
from pyggml.graph.ops.custom import CUSTOM_OPS, N_TASKS_MAX, Custom, Language
from pyggml.graph.tensor import Tensor, describe, elements, in_range, raw_tensor
from pyggml.graph.types import F32, INTEGERS, Type

_ffi: Any = cffi.FFI()
_ffi.cdef("""
    struct ggml_tensor {
        int type;
        void *buffer;
        int64_t ne[4];
        size_t nb[4];
        int op;
        int32_t op_params[16], flags;
        struct ggml_tensor *src[10], *view_src;
        size_t view_offs;
        void *data;
        char name[64];
        void *extra;
        char padding[8];
    };
""")
_STRUCT = _ffi.sizeof("struct ggml_tensor")
_SRC, _DATA = (_ffi.offsetof("struct ggml_tensor", field) for field in ("src", "data"))
OPERAND = 72  # the bytes of a tensor among a kernel's arguments, of which the first 8 are its address


@functools.cache
def _declaration(n_tensors: int) -> Any:
    return NamedTuple("Operands", [("out", Written), *((f"source{i}", Tensor) for i in range(n_tensors))])


def operands(out: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """A kernel's arguments, for any number of tensors that it reads."""
    return _declaration(len(tensors))(out, *tensors)  # type: ignore[no-any-return]


def _n_tasks(plan: Plan, node: Tensor) -> int:
    wanted = Custom(*node.params).n_tasks
    return plan.n_threads if wanted == N_TASKS_MAX else min(wanted, plan.n_threads)


def _nanoseconds(node: Tensor) -> float:
    return 2.0 * sum(tensor.nelements for tensor in (node, *node.src))  # a guess, which only spaces the pauses


def _call_numpy(node: Tensor, out: Tensor, sources: list[Tensor], memory: Memory) -> None:
    """The function gets copies, which it may keep or change."""
    function, _, _, userdata, _ = node.params
    arrays = [elements(source, memory(source)).reshape(source.shape).copy() for source in sources]
    returned = function(*arrays) if userdata is None else function(*arrays, userdata)
    result = np.asarray(returned)
    dtype = out.type.dtype
    squeezed = tuple(n for n in out.shape if n != 1)
    if not np.can_cast(result.dtype, dtype, "same_kind") or result.squeeze().shape != squeezed:
        got = "None" if returned is None else f"{result.dtype} of shape {result.shape}"
        raise ShapeError(f"{describe(node)}: the function must return {dtype} of shape {out.shape}, not {got}")
    if not in_range(result, out.type):
        raise ShapeError(f"{describe(node)}: the function returned integers that are out of range for {out.type}")
    elements(out, memory(out))[...] = result.reshape(out.ne[::-1])


def _add_numba(plan: Plan, node: Tensor, out: Tensor, sources: list[Tensor]) -> None:
    from pyggml.cpu.simd.user_functions import numba_kernel

    function, _, _, userdata, _ = node.params
    number = np.array([userdata or 0], np.int64 if isinstance(userdata, int | np.integer) else np.float64)
    dtypes = tuple(tensor.type.dtype for tensor in (out, *sources))
    code = numba_kernel(function, OPERAND, dtypes, None if userdata is None else number.dtype)
    n_tasks = _n_tasks(plan, node)
    failure = plan.failure(lambda address: code.error(address, n_tasks, describe(node)))
    extras = table(number.view(np.int64)), table(np.array([failure], np.int64)), plan.status
    plan.add(code.address, operands(out, *sources, *extras), n_tasks, _nanoseconds(node))


def _array_type(tensor: Tensor) -> Type:
    return tensor.type if tensor.type in INTEGERS else F32


def _lower_for_arrays(plan: Plan, node: Tensor) -> None:
    """NumPy and Numba functions see contiguous float32 or integers, whatever the operands' types and strides."""
    sources = [contiguous(plan, source, _array_type(source)) for source in node.src]
    out = node if node.type is _array_type(node) else raw_tensor(F32, node.ne, node.op)
    if Custom(*node.params).language is Language.NUMBA:
        _add_numba(plan, node, out, sources)
    else:
        plan.add(functools.partial(_call_numpy, node, out, sources), operands(out, *sources), 1, 0)
    if out is not node:
        copy(plan, out, node)


class CCall(NamedTuple):
    """The first of the arguments. The node's sources follow."""

    out: Written
    call: Tensor  # I64: the function, its userdata, and how many of the sources it takes as parameters
    structs: Tensor  # a `struct ggml_tensor` in each row, for the result and then the sources; addresses are missing


@kernel
def c_caller() -> Body:
    def run(address: int, task: int, n_tasks: int, dst: int) -> None:
        out, call, structs = arguments(address, CCall)
        copy_bytes(dst, at(structs), structs.ne[1] * _STRUCT)
        store(dst + _DATA, at(out))
        for i in range(structs.ne[1] - 1):
            source = dst + (i + 1) * _STRUCT
            store(source + _DATA, peek(address + (3 + i) * OPERAND))
            store(dst + _SRC + 8 * i, source)
        function = peek(at(call))
        userdata = peek(at(call) + 8)
        n_passed = peek(at(call) + 16)
        a = dst + _STRUCT
        b = dst + 2 * _STRUCT
        c = dst + 3 * _STRUCT
        if n_passed == 0:
            call_address(function, dst, task, n_tasks, userdata)
        elif n_passed == 1:
            call_address(function, dst, a, task, n_tasks, userdata)
        elif n_passed == 2:
            call_address(function, dst, a, b, task, n_tasks, userdata)
        else:
            call_address(function, dst, a, b, c, task, n_tasks, userdata)

    return run


def _lower_for_c(plan: Plan, node: Tensor) -> None:
    """A C function sees the operands in place, as it would in ggml."""
    function, _, _, userdata, _ = node.params
    fields = [
        {"type": t.type.value, "ne": t.ne, "nb": t.nb, "name": t.name.encode(errors="replace")[:63]}
        for t in (node, *node.src)
    ]
    structs = np.frombuffer(_ffi.buffer(_ffi.new("struct ggml_tensor[]", fields)), np.int64).reshape(len(fields), -1)
    code = getattr(function, "address", function)  # a numba.cfunc's, or a cffi pointer
    pointers = [int(_ffi.cast("intptr_t", pointer or 0)) for pointer in (code, userdata)]
    call = np.array([*pointers, 0 if node.op == "custom" else len(node.src)], np.int64)
    given = operands(node, table(call), table(structs), *node.src)
    plan.add(c_caller(), given, _n_tasks(plan, node), _nanoseconds(node), scratch=structs.nbytes)


def _lower(plan: Plan, node: Tensor) -> None:
    if Custom(*node.params).language is Language.C:
        _lower_for_c(plan, node)
    else:
        _lower_for_arrays(plan, node)


OPS = dict.fromkeys(CUSTOM_OPS, _lower)

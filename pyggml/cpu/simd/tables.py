"""Looking up many indices at once in a table that is too large for a register."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from pyggml.cpu.simd.memory import load, peek, store
from pyggml.cpu.simd.staging import builder
from pyggml.cpu.simd.vector import Vec, as_vec, i8, i64, join, u32, u64

_AT_ONCE = 16  # look-ups in one round of the loop


def _embedded(data: bytes) -> Any:
    """The address of constant bytes, which become part of the kernel's code."""
    module, name = builder().module, f"table_{hashlib.sha256(data).hexdigest()[:16]}"
    if name not in module.globals:
        content = ir.Constant(ir.ArrayType(i8.llvm(), len(data)), bytearray(data))
        variable = ir.GlobalVariable(module, content.type, name)
        variable.initializer, variable.global_constant, variable.linkage, variable.align = content, True, "internal", 64
    return Vec(builder().ptrtoint(module.globals[name], i64.llvm()), i64)


def _on_the_stack(size: int) -> Any:
    with builder().goto_entry_block():
        space = builder().alloca(ir.ArrayType(i8.llvm(), size))
        space.align = 64
    return Vec(builder().ptrtoint(space, i64.llvm()), i64)


def gather(table: NDArray[np.uint8], indices: Vec) -> Vec:
    """The table's rows of 4 or 8 bytes, as u32 or u64, at 32-bit indices that must be in range.

    It moves scalars through the stack, at about a cycle each. x86's gather instruction takes three times as long on
    AMD's CPUs, and on Intel's with the microcode against Downfall.
    """
    size, emit = table.shape[1], builder()
    element, entries = u32 if size == 4 else u64, _embedded(table.tobytes())
    if indices.lanes <= _AT_ONCE:
        return join([peek(entries + index.to(i64) * size, element) for index in indices.split(1)])
    wanted, found = _on_the_stack(4 * indices.lanes), _on_the_stack(size * indices.lanes)
    store(wanted, indices)
    before, loop, after = emit.block, emit.append_basic_block(), emit.append_basic_block()
    emit.branch(loop)
    emit.position_at_end(loop)
    first = Vec(emit.phi(i64.llvm()), i64)
    for lane in (first + n for n in range(_AT_ONCE)):
        store(found + lane * size, peek(entries + peek(wanted + lane * 4, u32).to(i64) * size, element))
    following = first + _AT_ONCE
    first.value.add_incoming(as_vec(0).value, before)
    first.value.add_incoming(following.value, loop)
    emit.cbranch((following < indices.lanes).value, loop, after)
    emit.position_at_end(after)
    return load(found, element, indices.lanes)

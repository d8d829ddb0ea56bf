"""Stores for what will not be read again while it could still be in a cache."""

from __future__ import annotations

from pyggml.cpu.simd.memory import CACHE_LINE, _pointer
from pyggml.cpu.simd.staging import builder, inline
from pyggml.cpu.simd.vector import Vec, i32


@inline
def store_past_caches(address: int, values: Vec) -> None:
    """Writes whole cache lines, from the start of one, straight to memory. A plain store would first read them.

    Other threads see them after this one's next atomic write, such as the one that ends a level.
    """
    emit = builder()
    instruction = emit.store(values.value, _pointer(address, values.value.type), align=CACHE_LINE)
    instruction.set_metadata("nontemporal", emit.module.add_metadata([i32.llvm()(1)]))

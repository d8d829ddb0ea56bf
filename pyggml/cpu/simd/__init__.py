"""SIMD values for Numba kernels. This is the only code that knows LLVM or an instruction set."""

from pyggml.cpu.simd.floats import (
    cos,
    erf,
    exp,
    from_bf16,
    from_f16,
    log,
    nearest,
    saturate,
    sigmoid,
    sin,
    sqrt,
    tanh,
    to_bf16,
    to_f16,
)
from pyggml.cpu.simd.integers import BIAS, LARGEST_PAIR, TOKENS_AT_ONCE, bit_field, dot, dot_quads, look_up, moved_bits
from pyggml.cpu.simd.memory import (
    CACHE_LINE,
    L2_LEAD,
    atomic_add,
    atomic_load,
    atomic_store,
    call_address,
    clear_bytes,
    compare_and_swap,
    copy_bytes,
    fetch_ahead,
    lanes_below,
    load,
    opaque,
    pause,
    peek,
    prefetch,
    prefetch_far,
    store,
    stream,
)
from pyggml.cpu.simd.staging import helper, inline
from pyggml.cpu.simd.tables import by_cases, gather
from pyggml.cpu.simd.target import HAS_FMA, LANES, REGISTERS
from pyggml.cpu.simd.vector import (
    Element,
    Vec,
    as_vec,
    constant,
    f32,
    f64,
    fma,
    fold,
    i8,
    i32,
    i64,
    join,
    largest,
    maximum,
    minimum,
    pinned,
    select,
    splat,
    total,
    totals,
    u8,
    u16,
    u32,
    u64,
)

__all__ = [
    "BIAS", "CACHE_LINE", "HAS_FMA", "L2_LEAD", "LANES", "LARGEST_PAIR", "REGISTERS", "TOKENS_AT_ONCE", "Element",
    "Vec", "as_vec", "atomic_add", "atomic_load", "atomic_store", "bit_field", "by_cases", "call_address",
    "clear_bytes", "compare_and_swap", "constant", "copy_bytes", "cos", "dot", "dot_quads", "erf", "exp", "f32", "f64",
    "fetch_ahead", "fma", "fold", "from_bf16", "from_f16", "gather", "helper", "i8", "i32", "i64", "inline", "join",
    "lanes_below", "largest", "load", "log", "look_up", "maximum", "minimum", "moved_bits", "nearest", "opaque",
    "pause", "peek", "pinned", "prefetch", "prefetch_far", "saturate", "select", "sigmoid", "sin", "splat", "sqrt",
    "store", "stream", "tanh", "to_bf16", "to_f16", "total", "totals", "u8", "u16", "u32", "u64",
]  # fmt: skip

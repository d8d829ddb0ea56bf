"""Arithmetic that has no instruction everywhere: 16-bit floats, rounding, and the elementary functions."""

from __future__ import annotations

import math

from llvmlite import ir

from pyggml.cpu.simd.staging import builder, inline
from pyggml.cpu.simd.target import IS_ARM, LANES, TARGET
from pyggml.cpu.simd.vector import (
    Element,
    Vec,
    as_vec,
    call,
    f16,
    f32,
    fma,
    i32,
    intrinsic,
    join,
    maximum,
    minimum,
    select,
    splat,
    suffix,
    u16,
    u32,
)

_HAS_HALVES = IS_ARM or "f16c" in TARGET.features
HAS_BF16_DOT = "avx512bf16" in TARGET.features

# A float32 near this has no bits for a fraction, so adding it rounds, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000


def from_f16(bits: Vec) -> Vec:
    """The u16 bits of halves, as f32."""
    if _HAS_HALVES:
        return bits.view(f16).to(f32)
    wide = bits.to(u32)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.view(f32) * 2.0**112).view(u32)  # corrects the exponent's bias, for subnormals too
    return (select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite) | (wide & 0x8000) << 16).view(f32)


def to_f16(values: Vec) -> Vec:
    """The u16 bits of the nearest halves."""
    if _HAS_HALVES:
        return values.to(f16).view(u16)
    size = abs(values)
    bits = size.view(u32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).view(u32) - 0x3F000000  # beside 0.5, a float32's last bit is a half's smallest step
    half = select(size < 2.0**-14, subnormal, minimum(normal, 0x7C00))
    return (select(size.equals(size), half, 0x7E00) | values.view(u32) >> 16 & 0x8000).to(u16)


def from_bf16(bits: Vec) -> Vec:
    """The u16 bits of bfloat16s, as f32."""
    return (bits.to(u32) << 16).view(f32)


def to_bf16(values: Vec) -> Vec:
    """The u16 bits of the nearest bfloat16s."""
    bits = values.view(u32)
    return select(values.equals(values), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, bits >> 16 | 0x40).to(u16)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16_REGISTER = ir.VectorType(_BFloat(), 2 * LANES)


def dot_bf16(sums: Vec, pairs: Vec, factors: Vec) -> Vec:
    """Adds to each f32 the products of a u32's two bfloat16s with the two of `factors`. It needs `HAS_BF16_DOT`.

    Subnormal numbers count as zero.
    """
    second = builder().bitcast(splat(factors, LANES).value, _BF16_REGISTER)
    results = []
    for so_far, register in zip(sums.split(LANES), pairs.split(LANES), strict=True):
        first = builder().bitcast(register.value, _BF16_REGISTER)
        result = call("llvm.x86.avx512bf16.dpbf16ps.512", so_far.value.type, so_far.value, first, second)
        results.append(Vec(result, f32))
    return join(results)


def nearest(values: Vec, factor: Vec | None = None) -> Vec:
    """The nearest i32, the even one of two, for values or their products with a factor under four million."""
    return (values + _ROUNDER if factor is None else fma(values, factor, _ROUNDER)).view(i32) - _ROUNDER_BITS


def saturate(values: Vec, element: Element) -> Vec:
    """Floats as integers, rounded towards zero and held within the integers' range. NaN gives 0."""
    name = f"llvm.fptosi.sat.{suffix(element, values.lanes)}.{suffix(values.element, values.lanes)}"
    return Vec(call(name, element.llvm(values.lanes), values.value), element)


def polynomial(x: Vec, *coefficients: float) -> Vec:
    """The coefficients start at the highest power."""
    result = as_vec(coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


@inline
def exp(x: Vec) -> Vec:
    """`e ** x` within 3e-7 of its size. A result under 2e-38 is 0."""
    # e**x = 2**n * e**r, with |r| <= ln(2) / 2. It is taken as 2**(n - 1) * (2 * e**r), since 2**128 is no float32.
    x = minimum(maximum(x, -87.5), 89.0)
    rounded = fma(x, 1 / math.log(2), _ROUNDER + 126)
    n = rounded - (_ROUNDER + 126)
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # ln(2) in two parts, the first with an exact product
    twice = polynomial(r, *(2 / math.factorial(power) for power in range(6, -1, -1)))
    return twice * (rounded.view(i32) << 23).view(f32)


def sigmoid(x: Vec) -> Vec:
    """`1 / (1 + exp(-x))`."""
    return 1.0 / (1.0 + exp(-x))


@inline
def tanh(x: Vec) -> Vec:
    """The hyperbolic tangent. Near zero it takes the series, as the subtraction would lose every digit."""
    series = x * polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
    return select(abs(x) < 0.3, series, 1.0 - 2.0 / (exp(x + x) + 1.0))


@inline
def erf(x: Vec) -> Vec:
    """The error function, as tanh of an odd polynomial that was fitted to it. From 4 on it is 1 in a float32."""
    x = minimum(maximum(x, -4.0), 4.0)
    fitted = (1.42001536e-7, -5.67049346e-6, 8.76467225e-5, -6.19803026e-4, -1.91816142e-4, 0.102769052, 1.12837927)
    return tanh(x * polynomial(x * x, *fitted))


@inline
def sqrt(x: Vec) -> Vec:
    """The square root."""
    return intrinsic("llvm.sqrt", x)


def log(x: Vec) -> Vec:
    """The natural logarithm, from the C library."""
    return intrinsic("llvm.log", x)


def power(x: Vec, y: Vec) -> Vec:
    """`x ** y`, from the C library."""
    return intrinsic("llvm.pow", x, y)


def sin(x: Vec) -> Vec:
    """The sine, from the C library."""
    return intrinsic("llvm.sin", x)


def cos(x: Vec) -> Vec:
    """The cosine, from the C library."""
    return intrinsic("llvm.cos", x)

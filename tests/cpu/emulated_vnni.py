"""Runs tests on a VNNI target where the CPU lacks VNNI. Its two instructions are done as Intel's manual says.

PYGGML_ISA=avx512-vnni python -m tests.cpu.emulated_vnni [PYTEST'S ARGUMENTS]
"""

import os
import sys

import llvmlite.binding as llvm
import pytest


def emulate():
    stated, real = llvm.get_host_cpu_features(), llvm.get_host_cpu_features
    llvm.get_host_cpu_features = lambda: {**stated, "avx512vnni": True, "avxvnni": True}
    from pyggml.cpu.simd import Vec, i8, i32, integers, target, u8
    from pyggml.cpu.simd.vector import i16

    llvm.get_host_cpu_features, call = real, integers.call
    assert os.environ.pop("PYGGML_ISA").endswith("-vnni")  # child processes take the CPU as it is
    assert "pyggml.cpu.kernel_cache" not in sys.modules
    target.TARGET = target.TARGET._replace(name=f"emulated-{target.TARGET.name}")  # which names the kernel cache
    target.FEATURES = ",".join(feature for feature in target.FEATURES.split(",") if "vnni" not in feature)

    def emulated_call(name, result, *operands):
        if "vpdpwssd" in name:
            sums, first, second = (Vec(operands[0], i32), *(Vec(pairs, i16).to(i32) for pairs in operands[1:]))
            return (sums + (first * second)[0::2] + (first * second)[1::2]).value
        if "vpdpbusd" not in name:
            return call(name, result, *operands)
        sums, unsigned, signed = map(Vec, operands, (i32, u8, i8))
        for byte in range(4):
            first = (unsigned.view(i32) >> 8 * byte) & 255
            sums += first * (signed.view(i32) << 24 - 8 * byte >> 24)
        return sums.value

    integers.call = emulated_call


if __name__ == "__main__":
    emulate()
    sys.exit(pytest.main(sys.argv[1:]))

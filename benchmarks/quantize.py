"""The error and the speed of `gg.quantize` beside libggml's, on one thread each. Needs the peer extra.

python benchmarks/quantize.py [TYPE ...]
"""

import ctypes
import statistics
import sys
import time

import gguf
import llama_cpp
import numpy as np

import pyggml as gg

TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "Q4_1", "Q5_0", "Q5_1"]


def with_ggml(values, type):
    quantize = llama_cpp.llama_cpp._lib.ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    blocks = np.empty(gg.row_size(type, values.size), np.uint8)
    quantize(type.value, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None)
    return blocks


def with_pyggml(values, type):
    cast = gg.tensor(values).cast(type)
    return gg.Graph(cast).compute(n_threads=1).memory(cast)


def main():
    values = np.random.default_rng(0).standard_t(6, (512, 2048)).astype(np.float32) * 0.02  # tails as in real weights
    print("type    error / ggml's  same blocks  M values/s  ggml's  ratio")
    for type in (gg.Type[name.upper()] for name in sys.argv[1:] or TYPES):
        blocks, rounds = [encode(values, type).reshape(-1, type.type_size) for encode in (with_pyggml, with_ggml)], []
        for _ in range(5):
            times = [time.perf_counter()]
            for encode in (with_pyggml, with_ggml):
                encode(values, type)
                times.append(time.perf_counter())
            rounds.append(values.size / np.diff(times) / 1e6)
        decoded = [gguf.dequantize(b, gguf.GGMLQuantizationType(type.value)).reshape(values.shape) for b in blocks]
        ours, theirs = (np.mean((d - values) ** 2) for d in decoded)
        same, speeds = (blocks[0] == blocks[1]).all(1).mean(), np.median(rounds, 0)
        ratio = statistics.median(a / b for a, b in rounds)
        print(f"{type!s:7} {ours / theirs:14.4f} {same:12.1%} {speeds[0]:11.0f} {speeds[1]:7.0f} {ratio:6.1f}")


if __name__ == "__main__":
    main()

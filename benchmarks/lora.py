"""The speed of a model with a random adapter on every projection, over its speed without one.

python benchmarks/lora.py MODEL.gguf [--rank 16] [--rounds 7]
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import pyggml as gg

PROJECTION = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down))\.weight")


def write_adapter(model, path, rank):
    writer, random = gguf.GGUFWriter(path, model.metadata["general.architecture"]), np.random.default_rng(0)
    writer.add_type("adapter")
    for name, weight in model.weights.items():
        if PROJECTION.fullmatch(name):
            for side, shape in (("a", (rank, weight.ne[0])), ("b", (weight.ne[1], rank))):
                writer.add_tensor(f"{name}.lora_{side}", (0.02 * random.standard_normal(shape)).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def seconds(context, tokens):
    start = time.perf_counter()
    context.decode(tokens)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prompt", type=int, default=256)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        plain = gg.load(options.model)
        adapted = gg.load(options.model, lora=write_adapter(plain, Path(folder, "adapter.gguf"), options.rank))
    contexts = [model.context(n_ctx=options.prompt + 16) for model in (plain, adapted)]
    prompt = np.random.default_rng(0).integers(0, plain.n_vocab, options.prompt)
    ratios = {"prompt": [], "decoding": []}
    for is_timed in [False] + [True] * options.rounds:  # the two take turns, since a machine's speed drifts
        for context in contexts:
            context.cache.clear()
        for phase, tokens in [("prompt", prompt)] + [("decoding", [1])] * 8:
            without, with_adapter = (seconds(context, tokens) for context in contexts)
            if is_timed:
                ratios[phase].append(without / with_adapter)
    for phase, values in ratios.items():
        print(f"{phase}: {statistics.median(values):.3f} of the speed without an adapter")


if __name__ == "__main__":
    main()

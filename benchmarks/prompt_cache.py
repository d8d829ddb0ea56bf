"""The time to the first token of a long prompt: computed, and in a new LLM that finds it on disk.

    python benchmarks/prompt_cache.py MODEL.gguf [--tokens N]

"Cold" first asks the system to drop the cache's files from its memory, which only Linux does.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import pyggml as gg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("--tokens", type=int, default=4096)
args = parser.parse_args()
model = gg.load(args.model)
prompt = np.random.default_rng(0).integers(10, 30000, args.tokens).tolist()


def first_token_seconds(folder):
    with gg.LLM(model, n_ctx=2 * args.tokens, prompt_cache=folder) as llm:
        llm.generate(prompt[:-20:-1], max_tokens=2)  # compiles and packs, as a server does when it starts
        start = time.perf_counter()
        llm.generate(prompt, max_tokens=1)
        return time.perf_counter() - start


def cold_seconds(folder):
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return first_token_seconds(folder)


with tempfile.TemporaryDirectory() as folder:
    computed = first_token_seconds(None)
    print(f"computed: {computed:.2f} s; while writing: {first_token_seconds(folder):.2f} s")
    print(f"on disk: {sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6:.0f} MB")
    ways = {"restored": first_token_seconds} | ({"cold": cold_seconds} if hasattr(os, "posix_fadvise") else {})
    for name, seconds_of in ways.items():
        seconds = statistics.median(seconds_of(folder) for _ in range(5))
        print(f"{name}: {seconds:.3f} s, {computed / seconds:.0f} times as fast")

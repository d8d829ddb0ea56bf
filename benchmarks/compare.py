"""Times pyggml and llama.cpp in turn on the same files. Needs the `peer` extra, and an idle machine.

    python benchmarks/compare.py FOLDER [CASE ...] [--chart docs/speed.svg]

The files, 12 GB for all cases, are written to FOLDER once. A CASE is a number from the printed table. Each round
times a 512-token prompt and 32 decoding steps in both engines, and a plain read of as many bytes as a step needs.
"""

import argparse
import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
from shapes import file_for

import pyggml as gg
from pyggml.cpu.kernel_cache import kernel
from pyggml.cpu.kernels.values import filled, read
from pyggml.cpu.simd import prefetch, store
from pyggml.cpu.simd.target import TARGET
from pyggml.formats import open_model
from pyggml.graph.cores import default_threads
from pyggml.graph.storage import address, allocate

N_PROMPT, N_STEPS = 512, 32


class Case(NamedTuple):
    shape: str
    type: str
    depth: int = 0  # tokens that are already in the cache
    n_seq: int = 1

    def __str__(self):
        extra = f", depth {self.depth:,}" * bool(self.depth) + f", {self.n_seq} sequences" * (self.n_seq > 1)
        return f"{self.shape} {self.type}{extra}"


CASES = [
    *(Case("llama-1b", type) for type in ("Q4_0", "Q8_0", "Q4_K_M")),
    *(Case("llama-135m", type) for type in ("Q4_0", "Q8_0", "Q4_K_M", "F16")),
    Case("gemma3-1b", "Q4_0"),
    Case("llama-135m", "Q4_0", depth=4096),
    Case("mla-4layer", "Q4_0", depth=4096),
    Case("llama-135m", "Q4_0", n_seq=8),
]


class LlamaCpp:
    """The part of a pyggml context that is timed, with flash attention and a small window cache as in llama-bench."""

    def __init__(self, path, n_ctx, n_threads, n_seq_max):
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_seq_max = n_ctx, n_ctx, n_seq_max
        params.n_threads, params.n_threads_batch = n_threads, n_threads
        params.flash_attn_type, params.swa_full = 1, False
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        self.memory, self.batch = llama_cpp.llama_get_memory(self.context), llama_cpp.llama_batch_init(n_ctx, 0, 1)
        self.n_vocab, self.cache = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model)), self

    def seq_rm(self, seq, p0):
        llama_cpp.llama_memory_seq_rm(self.memory, seq, p0, -1)

    def decode_batch(self, tokens_by_seq):
        batch, last_rows = self.batch, {}
        batch.n_tokens = 0
        for seq, tokens in tokens_by_seq.items():
            for position, token in enumerate(tokens, llama_cpp.llama_memory_seq_pos_max(self.memory, seq) + 1):
                row = last_rows[seq] = batch.n_tokens
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0], batch.n_tokens = 1, seq, row + 1
            batch.logits[row] = True
        if llama_cpp.llama_decode(self.context, batch):
            raise SystemExit("llama.cpp could not decode")
        rows = {seq: llama_cpp.llama_get_logits_ith(self.context, row) for seq, row in last_rows.items()}
        return {seq: np.ctypeslib.as_array(row, (1, self.n_vocab)).copy() for seq, row in rows.items()}

    def close(self):
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)


@kernel
def streaming_read():
    def run(start, end, n_passes):
        sums = filled(0.0)
        for _ in range(n_passes):
            for line in range(start, end, 128):
                prefetch(line + 4096)
                prefetch(line + 4160)
                sums += read(gg.F32, line, 0)
        store(start, sums)

    return run


def reads_a_second(memory, n_threads):
    """How often the threads together can read the bytes: what decoding would reach if it did nothing else."""
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(streaming_read())
    part, start = len(memory) // n_threads // 128 * 128, time.perf_counter()
    with ThreadPoolExecutor(n_threads) as pool:
        for thread in range(n_threads):
            pool.submit(run, address(memory) + thread * part, address(memory) + (thread + 1) * part, N_STEPS)
    return N_STEPS / (time.perf_counter() - start)


def work_of(path, case):
    """The bytes that a decoding step must read, and the operations in a prompt token's products with the weights."""
    files, n_bytes, n_operations = open_model(path), 0, 0
    keys = {key.partition(".")[2]: value for key, value in files.metadata.items()}
    for name, stored in files.tensors.items():
        used = keys["expert_used_count"] / keys["expert_count"] if "_exps" in name else 1
        n_bytes += used * stored.nbytes  # the embedding is also the output layer
        is_pruned = not name.startswith("blk.") or name.startswith(f"blk.{keys['block_count'] - 1}.")
        n_operations += 0 if is_pruned else 2 * used * np.prod(stored.ne)
    n_cells = case.n_seq * (case.depth + N_STEPS // 2) + N_PROMPT
    return int(n_bytes) + sum(gg.Model(files).cache_bytes(n_ctx=n_cells)), n_operations


def one_round(engine, case, seed):
    """Tokens a second for the prompt and for decoding, and the last logits."""
    rng, speeds = np.random.default_rng(seed), []
    for seq in range(case.n_seq):
        engine.cache.seq_rm(seq, case.depth)
    time.sleep(0.3)  # the other engine's threads stop spinning
    for n_calls, n_tokens in [(1, N_PROMPT // case.n_seq), (N_STEPS, 1)]:
        batches = [dict(enumerate(rows)) for rows in rng.integers(10, 300, (n_calls, case.n_seq, n_tokens)).tolist()]
        start = time.perf_counter()
        for batch in batches:
            logits = engine.decode_batch(batch)
        speeds.append(n_calls * case.n_seq * n_tokens / (time.perf_counter() - start))
    return speeds, logits[0][0]


def compare(case, folder, n_threads, n_rounds):
    """Prints the case's row, and gives the median ratios for the prompt and for decoding."""
    path = file_for(folder, case.shape, case.type)
    options = {"n_ctx": case.n_seq * (case.depth + 800), "n_threads": n_threads, "n_seq_max": case.n_seq}
    engines = gg.load(path).context(**options), LlamaCpp(path, **options)
    n_bytes, n_operations = work_of(path, case)
    memory = allocate(n_bytes, huge_pages=True)
    memory[:] = np.random.default_rng(0).integers(48, 64, n_bytes, np.uint8)  # as floats, nothing special
    for engine in engines:
        if case.depth:
            engine.decode_batch({seq: [10 + i % 290 for i in range(case.depth)] for seq in range(case.n_seq)})
    rounds = []
    for seed in range(1 + n_rounds):  # the first warms up
        ours, our_logits = one_round(engines[0], case, seed)
        ceiling = case.n_seq * reads_a_second(memory, n_threads)
        theirs, their_logits = one_round(engines[1], case, seed)
        if np.corrcoef(our_logits, their_logits)[0, 1] < 0.99:
            raise SystemExit(f"{case}: the engines' logits differ")
        rounds.append([*ours, *theirs, *np.divide(ours, theirs), ours[1] / ceiling, ceiling / theirs[1]])
    for engine in engines:
        engine.close()
    prompt, decoding, their_prompt, their_decoding, *ratios, of_ceiling, bound = np.median(rounds[1:], axis=0)
    cells = [
        f"{prompt:,.0f} / {their_prompt:,.0f} = **{ratios[0]:.2f}**",
        f"{prompt * n_operations / 1e9:.0f}",
        f"{decoding:,.1f} / {their_decoding:,.1f} = **{ratios[1]:.2f}**",
        f"{decoding / case.n_seq * n_bytes / 1e9:.1f} ({of_ceiling:.0%})",
        f"{bound:.2f}",
    ]
    print(f"| {CASES.index(case) + 1} | {case} | {' | '.join(cells)} |", flush=True)
    return ratios


def draw(ratios, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pyggml"})
    figure, axes = plt.subplots(1, 2, sharex=True, sharey=True, figsize=(8, 3.6), layout="constrained")
    for column, (axis, title) in enumerate(zip(axes, ("512-token prompt", "decoding"), strict=True)):
        bars = axis.barh(list(map(str, ratios)), [pair[column] for pair in ratios.values()], color="#3b75af")
        axis.bar_label(bars, fmt="%.1f", padding=3)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(title=title, xlabel="times llama.cpp's speed", xmargin=0.12)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", type=int, default=range(1, len(CASES) + 1))
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-r", "--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="needs the plot extra")
    args = parser.parse_intermixed_args()

    quiet = llama_cpp.llama_log_callback(lambda level, text, data: None)
    llama_cpp.llama_log_set(quiet, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    print(f"{TARGET.name}, {args.threads} of {os.cpu_count()} CPUs; tokens a second, pyggml / llama.cpp\n")
    print("| | case | prompt | Gop/s | decoding | GB/s (of a plain read) | ceiling |\n" + "|---" * 7 + "|")
    ratios = {CASES[i - 1]: compare(CASES[i - 1], args.folder, args.threads, args.rounds) for i in args.cases}
    if args.chart:
        draw(ratios, args.chart)


if __name__ == "__main__":
    main()

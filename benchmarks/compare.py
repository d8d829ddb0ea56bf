"""Times pyggml beside llama.cpp, ik_llama.cpp and the hardware's limits. Needs the `peer` extra, and an idle machine.

    python benchmarks/compare.py FOLDER [CASE ...] [--ik LLAMA_BENCH] [--chart SVG] [--page MARKDOWN]

The files, 10 GB for all cases, are written to FOLDER once. A CASE is a number from the printed table. Each round times
a prompt and 32 decoding steps in each engine, a plain read of as many bytes as a step needs, and the int8 peak.
"""

import argparse
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from limits import filled_memory, int8_peak, read_speed
from peers import LlamaCpp, ik_speeds
from shapes import file_for

import pyggml as gg
from pyggml.cpu.simd.target import TARGET
from pyggml.formats import open_model
from pyggml.system.cores import default_threads

N_STEPS = 32
HEADER = "| | case | prompt | llama.cpp | ik | of the int8 peak | decoding | llama.cpp | ik | of a plain read |"


class Case(NamedTuple):
    shape: str
    type: str
    depth: int = 0  # tokens that are already in the cache
    n_seq: int = 1
    repack: bool = True  # in pyggml; the peers keep their defaults

    def __str__(self):
        extras = f", depth {self.depth:,}" * bool(self.depth) + f", {self.n_seq} sequences" * (self.n_seq > 1)
        return f"{self.shape} {self.type}{extras}{'' if self.repack else ', no repacking'}"


CASES = [
    *(Case("llama-1b", type) for type in ("Q4_K_M", "Q4_0", "Q8_0")),
    Case("gemma3-1b", "Q4_0"),
    *(Case("llama-135m", type) for type in ("Q4_0", "Q8_0", "F16")),
    Case("qwen3.5-0.8b", "Q4_K_M"),
    Case("qwen3-moe-3layer", "Q4_K_M"),
    Case("gpt-oss-2layer", "MXFP4_MOE"),
    Case("qwen3-moe-3layer", "IQ2_XXS"),
    Case("qwen3-moe-3layer", "Q4_K_M", repack=False),
    Case("llama-135m", "Q4_0", depth=4096),
    Case("mla-4layer", "Q4_0", depth=4096),
    Case("llama-135m", "Q4_0", n_seq=8),
    Case("llama-135m", "BF16"),
    Case("granite-4.0-h-1b", "Q4_K_M"),
    Case("granite-4.0-h-350m", "Q4_K_M"),
]


class Result(NamedTuple):
    """Each field has a figure for the prompt and one for decoding. The last three are medians of ratios."""

    speed: np.ndarray  # tokens a second
    over_llama: np.ndarray
    over_ik: np.ndarray  # NaN where it was not run
    of_limit: np.ndarray


def work_of(path, case, n_prompt):
    """The operations in a prompt token's products with the weights, and the bytes that a decoded token must read."""
    files, n_bytes, n_operations = open_model(path), 0, 0
    keys = {key.partition(".")[2]: value for key, value in files.metadata.items()}
    for name, stored in files.tensors.items():
        used = keys["expert_used_count"] / keys["expert_count"] if "_exps" in name else 1
        is_looked_up = name == "token_embd.weight" and "output.weight" in files.tensors
        n_bytes += 0 if is_looked_up else used * stored.nbytes
        is_pruned = not name.startswith("blk.") or name.startswith(f"blk.{keys['block_count'] - 1}.")
        n_operations += 0 if is_pruned else 2 * used * np.prod(stored.ne)
    n_cells = case.n_seq * (case.depth + N_STEPS // 2) + n_prompt
    return n_operations, (n_bytes + sum(gg.Model(files).cache_bytes(n_ctx=n_cells))) / case.n_seq


def one_round(engine, case, n_prompt, n_steps, seed):
    """Tokens a second for the prompt and for decoding, and the prompt's last logits."""
    rng, speeds, logits = np.random.default_rng(seed), [], []
    for seq in range(case.n_seq):
        engine.cache.seq_rm(seq, case.depth)
    time.sleep(0.1)  # the other engine's threads stop spinning
    for n_calls, n_tokens in [(1, n_prompt // case.n_seq), (n_steps, 1)]:
        batches = [dict(enumerate(rows)) for rows in rng.integers(10, 300, (n_calls, case.n_seq, n_tokens)).tolist()]
        start = time.perf_counter()
        for batch in batches:
            last = engine.decode_batch(batch)
        speeds.append(n_calls * case.n_seq * n_tokens / (time.perf_counter() - start))
        logits.append(last[0][0].copy())
    return np.array(speeds), logits


def measure(case, args, faults):
    path = file_for(args.folder, case.shape, case.type)
    n_ctx = case.n_seq * (case.depth + args.prompt + 288)
    options = {"n_ctx": n_ctx, "n_threads": args.threads, "n_seq_max": case.n_seq}
    engines = gg.load(path, repack=case.repack).context(**options), LlamaCpp(path, **options)
    n_operations, n_bytes = work_of(path, case, args.prompt)
    memory = filled_memory(int(n_bytes * case.n_seq))
    for engine in engines:
        if case.depth:
            engine.decode_batch({seq: [10 + i % 290 for i in range(case.depth)] for seq in range(case.n_seq)})
        one_round(engine, case, 16, 2, seed=0)  # warms up
    rounds, agreements, start = [], [], time.perf_counter()
    while len(rounds) < args.rounds or time.perf_counter() - start < args.seconds:
        limits = int8_peak(args.threads) / n_operations, read_speed(memory, args.threads) / n_bytes
        (ours, our_logits), (theirs, their_logits) = (
            one_round(engine, case, args.prompt, N_STEPS, seed=len(rounds)) for engine in engines
        )
        ik = np.full(2, np.nan)
        if args.ik and not case.depth and case.n_seq == 1:
            ik = np.fmax(*(ik_speeds(args.ik, path, args.prompt, N_STEPS, args.threads, rtr) for rtr in (False, True)))
        agreements += [np.corrcoef(pair)[0, 1] for pair in zip(our_logits, their_logits, strict=True)]
        rounds.append([ours, ours / theirs, ours / ik, ours / limits])
    for engine in engines:
        engine.close()
    if not np.median(agreements) > 0.99:  # the median, since rounding may pick another expert
        faults.append(f"{case}: the engines' logits correlate only {np.median(agreements):.3f}")
    return Result(*np.median(rounds, axis=0))


def row_of(case, result):
    cells = [CASES.index(case) + 1, case]
    for digits, (speed, over_llama, over_ik, of_limit) in enumerate(zip(*result, strict=True)):
        ik = "" if np.isnan(over_ik) else f"**{over_ik:.2f}**"
        cells += [f"{speed:,.{digits}f}", f"**{over_llama:.2f}**", ik, f"{of_limit:.0%}"]
    return f"| {' | '.join(map(str, cells))} |"


def draw(results, path, n_prompt, n_threads):
    """Everything is a multiple of llama.cpp's speed."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pyggml"})
    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(9, 1.4 + 0.27 * len(results)), layout="constrained")
    names, titles = list(map(str, results)), (f"{n_prompt}-token prompt", "decoding")
    for column, (axis, title) in enumerate(zip(axes, titles, strict=True)):
        _, ours, over_ik, of_limit = np.array(list(results.values()))[:, :, column].T
        axis.barh(names, ours / of_limit, color="#e2e2e2", label="int8 peak or plain read (cut at the edge)")
        axis.bar_label(axis.barh(names, ours, color="#3b75af", label="pyggml"), fmt="%.1f", padding=3)
        if not np.isnan(over_ik).all():
            axis.plot(ours / over_ik, names, "D", color="#ef8636", markersize=5, label="ik_llama.cpp")
        axis.axvline(1, color="black", linewidth=1, label="llama.cpp")
        axis.set(title=title, xlabel="times llama.cpp's speed", xlim=(0, 1.25 * ours.max()))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle(f"On {n_threads} cores, with the {TARGET.name} kernels")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", type=int, default=range(1, len(CASES) + 1))
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-p", "--prompt", type=int, default=512, help="tokens")
    parser.add_argument("-r", "--rounds", type=int, default=5, help="at least so many for each case")
    parser.add_argument("--seconds", type=float, default=20, help="a quick case gets more rounds, for so long")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-bench")
    parser.add_argument("--chart", type=Path, help="needs the plot extra")
    parser.add_argument("--page", type=Path, help="a Markdown file, whose copy of the table is replaced")
    args = parser.parse_intermixed_args()

    print(f"{TARGET.name}, {args.threads} of {os.cpu_count()} CPUs; pyggml's tokens a second, over the others'\n")
    lines, results, faults = [HEADER, "|---" * (HEADER.count("|") - 1) + "|"], {}, []
    print(*lines, sep="\n")
    for case in (CASES[number - 1] for number in args.cases):
        results[case] = measure(case, args, faults)
        lines.append(row_of(case, results[case]))
        print(lines[-1], flush=True)
    if args.chart:
        draw(results, args.chart, args.prompt, args.threads)
    if args.page:
        old, table = args.page.read_text("utf-8"), "\n".join(lines)
        args.page.write_text(re.sub(rf"{re.escape(HEADER)}(\n\|.*)*", table, old, count=1), "utf-8")
    raise SystemExit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

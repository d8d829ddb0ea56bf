"""A simulation of one decoding step on many cores. Nothing here runs on more than one.

    python benchmarks/many_cores.py [--cores 2,8,16,32,64] [--barrier 2.0] [--depth 512] [--layers 32]

The model has the shape of Llama 3 8B in Q4_K_M, and takes 5 GB. For each number of cores the step is planned for so
many threads, each of its tasks is timed alone, and the times are replayed under the interpreter's rules: a core runs
its slice of a level, then takes tasks from the others, and the level's tail runs on one core. A barrier after each
level and a cost for each task taken from another are added. The limit of the memory's bandwidth is left out.
Efficiency is the time on one core, divided by the number of cores and by the simulated time.
"""

import argparse
import heapq
import itertools
from collections import deque

import numpy as np

import pyggml as gg
from pyggml.cpu import program
from pyggml.cpu.watch import timed_tasks
from pyggml.formats.mixes import as_mix
from pyggml.formats.stored import ModelFiles, StoredTensor
from pyggml.graph.storage import address, allocate

WIDTH, HIDDEN, N_HEAD, N_HEAD_KV, N_VOCAB = 4096, 14336, 32, 8, 128256


def llama_8b(n_layers):
    """No kernel's time depends on the values, so every byte of a matrix is the same."""
    kv = WIDTH // N_HEAD * N_HEAD_KV
    block = {"attn_q": (WIDTH, WIDTH), "attn_k": (WIDTH, kv), "attn_v": (WIDTH, kv), "attn_output": (WIDTH, WIDTH)}
    block |= {"ffn_gate": (WIDTH, HIDDEN), "ffn_up": (WIDTH, HIDDEN), "ffn_down": (HIDDEN, WIDTH)}
    block |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"token_embd": (WIDTH, N_VOCAB), "output": (WIDTH, N_VOCAB), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{i}.{name}": ne for i in range(n_layers) for name, ne in block.items()}
    settings = {"block_count": n_layers, "embedding_length": WIDTH, "feed_forward_length": HIDDEN}
    settings |= {"attention.head_count": N_HEAD, "attention.head_count_kv": N_HEAD_KV, "context_length": 131072}
    settings |= {"attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in settings.items()}
    tensors = {f"{name}.weight": StoredTensor(gg.F32, ne, None) for name, ne in shapes.items()}

    def filled(t):
        if t.type is gg.F32:
            return StoredTensor(t.type, t.ne, np.ones(t.ne, np.float32).view(np.uint8).copy)
        return StoredTensor(t.type, t.ne, lambda: np.full(t.nbytes, 5, np.uint8))

    typed = as_mix("q4_k_m").applied(ModelFiles("8B", metadata, tensors)).tensors
    return gg.Model(ModelFiles("8B", metadata, {name: filled(t) for name, t in typed.items()}), repack=True)


def planned_step(model, n_threads, depth):
    """The program of a decoding step after `depth` tokens, ready to run again."""
    programs, run, context = [], program.Program.run, model.context(n_ctx=depth + 256, n_threads=n_threads)
    try:
        program.Program.run = lambda self: None if self.plan.to_pack else run(self)  # only packing runs
        context.decode([1] * depth, n_logits=0)
        program.Program.run = lambda self: (programs.append(self), run(self))
        context.decode([1])
    finally:
        program.Program.run = run
    return programs[-1]


def task_times(step):
    """Runs the tasks in order on this thread, and gives their microseconds."""
    scratch, tasks = allocate(step.scratch_size), []
    for node, following in itertools.pairwise(step.table):
        n_tasks = following.first_task - node.first_task
        tasks += [(node.kernel, node.arguments, task, n_tasks, address(scratch)) for task in range(n_tasks)]
    return 1e6 * timed_tasks(np.array(tasks, np.int64))


def levels_of(step, times):
    """For each level, the times of its tasks, and that of its tail."""
    for index, node in enumerate(step.table):
        if node.level_size:
            tail, end = (step.table[index + node.level_size + n].first_task for n in (0, node.tail_size))
            yield times[node.first_task : tail].tolist(), times[tail:end].sum()


def replay(tasks, n_cores, steal):
    """When the last task of a level ends."""
    starts = [-(-len(tasks) * core // n_cores) for core in range(n_cores + 1)]
    slices = [deque(tasks[starts[core] : starts[core + 1]]) for core in range(n_cores)]
    free = [(0.0, core) for core in range(n_cores)]
    for _ in tasks:
        now, core = heapq.heappop(free)
        while not slices[core] and not now and free[0][0] == 0:  # a core without a slice gives the owners a head start
            now, core = heapq.heappushpop(free, (1e-9, core))
        owner = next(other % n_cores for other in range(core, core + n_cores) if slices[other % n_cores])
        heapq.heappush(free, (now + slices[owner].popleft() + steal * (owner != core), core))
    return max(free)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cores", default="2,8,16,32,64")
    parser.add_argument("--barrier", type=float, default=2.0, help="microseconds after each level")
    parser.add_argument("--steal", type=float, default=0.5, help="microseconds for a task of another core's")
    parser.add_argument("--depth", type=int, default=512)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    model = llama_8b(args.layers)
    steps = {n: planned_step(model, n, args.depth) for n in (1, *map(int, args.cores.split(",")))}
    rounds = [{n: task_times(step) for n, step in steps.items()} for _ in range(args.runs)]
    measured = {n: np.median([round[n] for round in rounds], axis=0) for n in steps}
    alone = measured.pop(1).sum()
    print(f"one core: {alone / 1e3:.1f} ms a token; simulated with a barrier of {args.barrier} us")
    print("cores  levels  of one task  all tasks, ms  serial, us  step, ms  efficiency")
    for n_cores, durations in measured.items():
        levels = list(levels_of(steps[n_cores], durations))
        work, serial = sum(sum(tasks) + tail for tasks, tail in levels), sum(tail for _, tail in levels)
        step = serial + sum(replay(tasks, n_cores, args.steal) + args.barrier for tasks, _ in levels)
        n_single, efficiency = sum(len(tasks) == 1 for tasks, _ in levels), min(alone, work) / n_cores / step
        times = f"{work / 1e3:14.1f} {serial:11.0f} {step / 1e3:9.2f}"
        print(f"{n_cores:5} {len(levels):7} {n_single:12} {times} {efficiency:11.0%}")


if __name__ == "__main__":
    main()

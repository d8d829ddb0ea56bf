"""What a draft head costs, and what it would gain if it were right at a given rate.

    python benchmarks/draft_heads.py MODEL.gguf [--rounds N]

The answers are a simulation, for files with random weights. All the arithmetic is real, but the answer is a script that
never repeats itself, and each guess is replaced by one that is right with the given chance. The head that is never
right claims to be sure, which is the worst case. The two answers take turns step by step, so that drift hits both.
"""

import argparse
import itertools
import time
from collections import defaultdict

import numpy as np

import pyggml as gg
from pyggml.runtime.engine.sampling import Sampler
from pyggml.runtime.speculate.draft_head import HeadDrafter
from pyggml.runtime.speculate.guessing import Guess

N_PROMPT = 512
N_TOKENS = 128

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()
model = gg.load(args.model)
random = np.random.default_rng(0)
engines = {"plain": gg.LLM(model, n_ctx=1024, draft=False), "head": gg.LLM(model, n_ctx=1024)}
real_pick = Sampler.pick
real_ask = HeadDrafter._ask
guess_seconds = []


def timed_answers(acceptance):
    """For each engine, the seconds of each step: the prompt's, and then the answer's."""
    script = (10 + random.permutation(30000)).tolist()
    options = {"max_tokens": N_TOKENS, "temperature": 0, "ignore_eos": True}
    streams = {name: llm.stream(script[:N_PROMPT], **options) for name, llm in engines.items()}
    n_tokens = dict.fromkeys(engines, 0)
    seconds = {name: [] for name in engines}

    def pick(sampler, candidates):
        real_pick(sampler, candidates)
        n_tokens[behind] += 1
        return script[N_PROMPT + n_tokens[behind] - 1]

    def ask(drafter, tokens, limit):
        start = time.perf_counter()
        for position, _ in zip(itertools.count(len(tokens)), real_ask(drafter, tokens, limit)):
            guess_seconds.append(time.perf_counter() - start)
            yield Guess(script[position] if random.random() < acceptance else 0, acceptance or 0.95)
            start = time.perf_counter()

    Sampler.pick = pick
    HeadDrafter._ask = ask
    guess_seconds.clear()
    while not all(stream.completion for stream in streams.values()):
        behind = min(n_tokens, key=n_tokens.get)
        start = time.perf_counter()
        engines[behind]._open()._step()
        seconds[behind].append(time.perf_counter() - start)
    for llm in engines.values():
        llm.forget()
    return seconds["plain"], seconds["head"]


timed_answers(0.8)  # compiles and packs
ratios = defaultdict(list)
for _ in range(args.rounds):
    for acceptance in (0, 0.6, 0.8):
        (plain_prompt, *plain), (prompt, *steps) = timed_answers(acceptance)
        ratios["the prompt's time, with the head over without"].append(prompt / plain_prompt)
        ratios["a guess's time, over a plain step's"].append(np.median(guess_seconds) / np.median(plain))
        ratios[f"the answer's speed at {acceptance:.0%} right, over plain"].append(sum(plain) / sum(steps))
for name, values in ratios.items():
    print(f"{name}: {np.median(values):.3f} ({min(values):.2f} to {max(values):.2f})")

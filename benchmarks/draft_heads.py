"""What a draft head costs, and what it would gain if it were right at a given rate.

    python benchmarks/draft_heads.py MODEL.gguf [--rounds N]

The answers are a simulation, for files with random weights. All the arithmetic is real, but the answer is a script that
never repeats itself, and each guess is replaced by one that is right with the given chance. The head that is never
right claims to be sure, which is the worst case.
"""

import argparse
import itertools
import statistics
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


def timed_answer(llm, acceptance):
    """The seconds for the prompt, and for each token of the answer."""
    script = (10 + random.permutation(30000)).tolist()
    answer = iter(script[N_PROMPT:])

    def pick(sampler, candidates):
        real_pick(sampler, candidates)
        return next(answer)

    def ask(drafter, tokens, limit):
        start = time.perf_counter()
        for position, _ in zip(itertools.count(len(tokens)), real_ask(drafter, tokens, limit)):
            guess_seconds.append(time.perf_counter() - start)
            yield Guess(script[position] if random.random() < acceptance else 0, acceptance or 0.95)
            start = time.perf_counter()

    Sampler.pick = pick
    HeadDrafter._ask = ask
    done = llm.generate(script[:N_PROMPT], max_tokens=N_TOKENS, temperature=0, ignore_eos=True)
    llm.forget()
    return done.prompt_seconds, done.generation_seconds / (N_TOKENS - 1)


timed_answer(engines["plain"], 0)
timed_answer(engines["head"], 0.8)
ratios = defaultdict(list)
for _ in range(args.rounds):
    for acceptance in (0, 0.6, 0.8):
        plain_prompt, plain_token = timed_answer(engines["plain"], 0)
        guess_seconds.clear()
        prompt, token = timed_answer(engines["head"], acceptance)
        ratios["the prompt's time, with the head over without"].append(prompt / plain_prompt)
        ratios["a guess's time, over a plain step's"].append(statistics.median(guess_seconds) / plain_token)
        ratios[f"the answer's speed at {acceptance:.0%} right, over plain"].append(plain_token / token)
for name, values in ratios.items():
    print(f"{name}: {statistics.median(values):.3f} ({min(values):.2f} to {max(values):.2f})")

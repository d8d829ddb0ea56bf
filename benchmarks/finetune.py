"""The speed and the peak memory of LoRA fine-tuning, beside PEFT's if a Python that has it is given.

    python benchmarks/finetune.py [MODEL] [-q q8_0] [--tokens 500] [--rows 16] [--peft PYTHON]

Both train rank 16 on every projection with AdamW, a row a step, and count the second half of each row. The first two
steps are not timed. PEFT runs the checkpoint in float32.
"""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np

N_UNTIMED = 2

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("-q", "--quantize")
parser.add_argument("--tokens", type=int, default=500)
parser.add_argument("--rows", type=int, default=16)
parser.add_argument("--peft", metavar="PYTHON")
parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
args = parser.parse_args()
rows = np.random.default_rng(0).integers(10, 30000, (N_UNTIMED + args.rows, args.tokens))
counted = np.arange(args.tokens) >= args.tokens // 2


def our_steps():
    import pyggml as gg
    from pyggml.train.adapter import Adapter
    from pyggml.train.examples import Example
    from pyggml.train.loop import Loop
    from pyggml.train.plan import Options, Plan

    options = Options(16, 32, epochs=1, batch_size=1, learning_rate=2e-4, weight_decay=0.01, max_grad_norm=1, seed=0)
    adapter = Adapter(gg.load(args.model, quantize=args.quantize), rank=16, alpha=32, seed=0)
    loop = Loop(adapter, Plan([[Example(ids, counted)] for ids in rows], [], options), None)
    for _ in rows:
        yield loop.step()


def their_steps():
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-4)
    for ids in rows:
        labels = np.where(counted, ids, -100)
        model(torch.tensor(ids[None]), labels=torch.tensor(labels[None]), use_cache=False).loss.backward()
        optimizer.step()
        yield optimizer.zero_grad()


if args.peft and not args.as_peer:
    subprocess.run([args.peft, *sys.argv, "--as-peer"], check=True)
times = [time.perf_counter() for _ in (their_steps() if args.as_peer else our_steps())]
speed = args.rows * args.tokens / (times[-1] - times[N_UNTIMED - 1])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{'PEFT' if args.as_peer else 'pyggml'}: {speed:.0f} tokens a second, {peak / 1e9:.2f} GB")

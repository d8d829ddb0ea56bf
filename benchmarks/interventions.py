"""Run the patching and ablation examples beside the same experiments with PyTorch hooks, and time reading a layer.

    python benchmarks/interventions.py      # needs torch and transformers

Prints the largest difference between the two maps and each side's best time of three, with the same batches.
"""

import runpy
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import pyggml as gg

EXAMPLES = Path(__file__).parents[1] / "examples"
torch.set_grad_enabled(False)
peer = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
blocks = peer.transformer.h
patching, ablation = (runpy.run_path(str(EXAMPLES / name)) for name in ("patching.py", "head_ablation.py"))
clean, corrupt, mary, john = (patching[name] for name in ("clean", "corrupt", "mary", "john"))


def peer_preferences(prompts):
    logits = peer(torch.tensor(prompts), logits_to_keep=1, use_cache=False).logits[:, -1]
    return (logits[:, mary] - logits[:, john]).numpy()


def peer_states():
    states = []
    handles = [block.register_forward_hook(lambda _, __, out: states.append(out[0])) for block in blocks]
    peer_preferences([clean])
    for handle in handles:
        handle.remove()
    return states


STATES = peer_states()


def peer_patching(layer):
    def patch(module, inputs, out):
        each = torch.arange(len(clean))
        out[each, each] = STATES[layer]

    with blocks[layer].register_forward_hook(patch):
        return peer_preferences([corrupt] * len(clean))


def peer_ablation(layer):
    def silence(module, inputs):
        each = torch.arange(12)
        inputs[0].view(12, len(clean), 12, -1)[each, :, each] = 0

    with blocks[layer].attn.c_proj.register_forward_pre_hook(silence):
        return peer_preferences([clean] * 12)


def own_patching(layer):
    with patching["context"].intervene({f"l_out-{layer}": patching["patch"]}):
        return patching["preferences"]([corrupt] * len(clean))


def own_ablation(layer):
    with ablation["context"].intervene({f"kqv_out-{layer}": ablation["silence"]}):
        return ablation["preferences"](12)


def timed(experiment):
    start = time.perf_counter()
    values = np.array([experiment(layer) for layer in range(len(blocks))])
    return time.perf_counter() - start, values


for name, pair in {"patching": (own_patching, peer_patching), "ablation": (own_ablation, peer_ablation)}.items():
    own, theirs = zip(*([timed(experiment) for experiment in pair] for _ in range(3)), strict=True)
    difference = np.abs(own[0][1] - theirs[0][1]).max()
    seconds = [min(seconds for seconds, _ in side) for side in (own, theirs)]
    print(f"{name}: pyggml {seconds[0]:.1f} s, PyTorch {seconds[1]:.1f} s, largest difference {difference:.4f} logits")


def step_seconds(context):
    start = time.perf_counter()
    context.decode([100])
    return time.perf_counter() - start


context, ratios = gg.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0").context(), []
for _ in range(120):
    plain = step_seconds(context)
    with context.intervene({"l_out-12": lambda values, rows: None}):
        ratios.append(step_seconds(context) / plain)
print(f"reading one layer of SmolLM2-135M Q8_0 makes a step {statistics.median(ratios) - 1:.1%} longer")

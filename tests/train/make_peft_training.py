"""Writes tests/data/peft_training.npz. It needs torch, transformers and peft.

python -m tests.train.make_peft_training
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.train import peft_cases as cases

IN_A_BLOCK = re.compile(r"(model(\.language_model|\.text_model)?\.layers|transformer\.h)\.\d+\.")
LEFT_OUT = ("kv_b_proj", "shared_expert_gate", "mixer.out_proj")  # PEFT itself refuses the last


def adapted(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    base = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    targets = [name for name in linear if IN_A_BLOCK.match(name) and not name.endswith(LEFT_OUT)]
    lora = peft.LoraConfig(
        r=cases.RANK, lora_alpha=cases.ALPHA, target_modules=targets, fan_in_fan_out=config.model_type == "gpt2"
    )
    model = peft.get_peft_model(base, lora).eval()
    factors = {name.replace(".default", ""): value for name, value in model.named_parameters() if value.requires_grad}
    for name, value in factors.items():
        value.data.copy_(torch.from_numpy(cases.factor(name, value.shape)))
    return model, dict(sorted(factors.items()))


def summed_loss(model, ids, counted):
    ids = torch.from_numpy(ids).long()
    logits = model(input_ids=ids[None], use_cache=False).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
    return losses[torch.from_numpy(counted[1:])].sum()


def ten_steps(model, factors):
    """Each step's loss, and its gradient's norm before clipping."""
    optimizer = torch.optim.AdamW(factors, lr=cases.LEARNING_RATE, weight_decay=cases.WEIGHT_DECAY)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, cases.N_STEPS // 20, cases.N_STEPS + 1)
    losses = []
    norms = []
    for step in range(10):
        schedule.step()  # first, which leaves out the step whose rate is zero
        optimizer.zero_grad()
        rows = cases.batch(step)
        loss = sum(summed_loss(model, *row) for row in rows) / sum(int(counted.sum()) for _, counted in rows)
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(factors, cases.MAX_GRAD_NORM)))
        optimizer.step()
        losses.append(loss.item())
    return {"steps": losses, "norms": norms}


def main(scratch):
    index = {}
    sketches = {}
    for name in cases.FAMILIES:
        model, factors = adapted(cases.checkpoint(name, scratch))
        loss = summed_loss(model, *cases.row(1))
        loss.backward()
        index[name] = {"names": list(factors), "loss": loss.item()}
        sketches[name] = np.stack([cases.sketch(key, value.grad.numpy()) for key, value in factors.items()])
        if name in cases.TRAINED:
            index[name] |= ten_steps(model, list(factors.values()))
    np.savez_compressed(cases.DATA, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **sketches)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

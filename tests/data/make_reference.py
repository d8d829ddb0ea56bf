"""Writes a reference model's expected.npz, and optionally its weights and GGUF file. Needs torch, transformers, peft.

python tests/data/make_reference.py FOLDER [--new-weights] [--llama-cpp SOURCE_TREE]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM


def write_weights(folder):
    """Far larger than a model's initial ones, so that a wrong scale, window or rotation shows in the logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        noise = torch.randn(weight.shape)
        weight.copy_(weight + 0.2 * noise if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)


def write_expected(folder, base):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    path = folder / "expected.npz"
    tokens = np.load(path)["tokens"] if path.exists() else np.random.RandomState(0).randint(3, 384, 80)
    model = model if base == folder else peft.PeftModel.from_pretrained(model, folder)
    logits = model.eval()(torch.tensor(tokens).long().reshape(1, -1), use_cache=False).logits[0]
    np.savez_compressed(path, tokens=tokens, logits=logits.numpy())


def write_gguf(folder, base, llama_cpp):
    if base == folder:
        script, options = "convert_hf_to_gguf.py", ["--outfile", folder / "model.gguf"]
    else:
        script, options = "convert_lora_to_gguf.py", ["--outfile", folder / "adapter.gguf", "--base", base]
    subprocess.run([sys.executable, llama_cpp / script, folder, "--outtype", "f16", *options], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has config.json and a tokenizer, or is an adapter beside its base")
    parser.add_argument("--new-weights", action="store_true", help="draw a float model's weights anew")
    parser.add_argument("--llama-cpp", type=Path, help="its source tree, whose converter then writes the GGUF file")
    options = parser.parse_args()
    folder = base = options.folder
    if (adapter := folder / "adapter_config.json").exists():
        base = folder.parent / Path(json.loads(adapter.read_bytes())["base_model_name_or_path"]).name
    with torch.no_grad():
        if options.new_weights:
            write_weights(folder)
        write_expected(folder, base)
    if options.llama_cpp:
        write_gguf(folder, base, options.llama_cpp)


if __name__ == "__main__":
    main()

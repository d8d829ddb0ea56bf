"""Writes tests/data/variants.npz. It needs torch, transformers and peft: `python -m tests.models.make_variants`."""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import safetensors.numpy
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models.variants import ADAPTERS, CONFIGS, DATA, TOKENS, write


def shapes_in(path):
    return {name: array.shape for name, array in safetensors.numpy.load_file(path).items()}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def main(work):
    index, logits = {}, {}
    for name, config in CONFIGS.items():
        saved = config | {"tie_word_embeddings": False} if name == "llama-untied-head" else config
        folder = write(work / name, "config.json", saved, "model.safetensors", {})
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(work / "saved" / name)
        index[name] = shapes_in(work / "saved" / name / "model.safetensors")
        logits[name] = logits_of(load(write(folder, "config.json", config, "model.safetensors", index[name])))

    for name, (base, arguments) in ADAPTERS.items():
        folder, config = work / name, peft.LoraConfig(r=4, lora_alpha=6, **arguments)
        peft.get_peft_model(load(work / base), config).save_pretrained(folder, save_embedding_layers=False)
        settings = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": base}
        settings |= {key: value for key, value in arguments.items() if key.endswith("_pattern")}  # saving sorts them
        index[name] = settings, shapes_in(folder / "adapter_model.safetensors")
        write(folder, "adapter_config.json", settings, "adapter_model.safetensors", index[name][1])
        logits[name] = logits_of(peft.PeftModel.from_pretrained(load(work / base), folder))

    np.savez_compressed(DATA, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""A checkpoint's draft head, as the last block that GGUF makes of it.

Qwen keeps it under `mtp.`, and DeepSeek and GLM as the layer after the last. Only a head's first layer is ever run.
"""

from __future__ import annotations

import logging
import re

from pyggml.errors import ModelError
from pyggml.formats.draft_heads import with_head
from pyggml.formats.hf.checkpoint import Checkpoint
from pyggml.formats.hf.safetensors_reader import read_safetensors
from pyggml.formats.stored import ModelFiles, StoredTensor

# What a head has beside its block: GGUF's name after `nextn.`, by Qwen's name and then by DeepSeek's.
_AROUND_THE_BLOCK = {
    "fc.weight": "eh_proj",
    "pre_fc_norm_embedding.weight": "enorm",
    "pre_fc_norm_hidden.weight": "hnorm",
    "norm.weight": "shared_head_norm",
    "eh_proj.weight": "eh_proj",
    "enorm.weight": "enorm",
    "hnorm.weight": "hnorm",
    "shared_head.norm.weight": "shared_head_norm",
    "shared_head.head.weight": "shared_head_head",
    "embed_tokens.weight": "embed_tokens",
}


def with_checkpoint_head(files: ModelFiles, checkpoint: Checkpoint) -> ModelFiles:
    """The model that `checkpoint` read, with its head. The weights decide, since fine-tunes drop it and say nothing."""
    try:
        head = _translated(files, checkpoint)
    except ModelError as error:  # the model itself does not need it
        logging.getLogger("pyggml").info("The draft head is left out: %s", error)
        return files
    return with_head(files, head) if "nextn.eh_proj.weight" in head else files


def _translated(files: ModelFiles, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The head's weights under GGUF's names, without `blk.N.`."""
    qwen = r"mtp\.layers\.0|mtp(?!\.layers\.)"
    deepseek = rf"layers\.{checkpoint.n_layer}"
    prefix = re.compile(rf"(?:(?:language_model|model)\.)*(?:{qwen}|{deepseek})\.")

    def is_skipped(name: str) -> bool:
        return not prefix.match(name) or name.endswith(".inv_freq")

    # The family translates it as it would its first block.
    named = {}
    block = {}
    for name, stored in read_safetensors(*files.paths, skip=is_skipped).items():
        module = prefix.sub("", name, count=1)
        if module in _AROUND_THE_BLOCK:
            named[f"blk.0.nextn.{_AROUND_THE_BLOCK[module]}.weight"] = stored
        else:
            block[f"model.layers.0.{module}"] = stored
    tensors: dict[str, StoredTensor] = {}
    for name, stored in (named | checkpoint.renamed(block)).items():
        tensors |= checkpoint.convert(name, stored)
    return {name.removeprefix("blk.0."): stored for name, stored in tensors.items()}

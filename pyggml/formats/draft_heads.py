"""The draft head that a model may carry as its last block. `block_count` and each list by block include it."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from pyggml.formats.stored import ModelFiles, StoredTensor

COUNT = "nextn_predict_layers"

_BLOCK = re.compile(r"blk\.(\d{1,10})\.")


def with_head(files: ModelFiles, head: dict[str, StoredTensor]) -> ModelFiles:
    """The model with one more block, which has these weights, named without `blk.N.`. It attends to everything."""
    n_layer = files.settings.size("block_count")
    settings: dict[str, Any] = {"block_count": n_layer + 1, COUNT: 1}
    for key, values in _lists_by_block(files).items():
        own = False if key == "attention.recurrent_layers" else values[-1]
        settings[key] = [*values, own]
    tensors = {f"blk.{n_layer}.{name}": stored for name, stored in head.items()}
    return files.changed(settings, files.tensors | tensors)


def without_head(files: ModelFiles) -> ModelFiles:
    """The model as if it had never had a head. One that declares none is given back itself."""
    if COUNT not in files.settings:
        return files
    n_layer = files.settings.size("block_count") - files.settings.get(COUNT, int)
    settings: dict[str, Any] = {"block_count": n_layer, COUNT: None}
    settings |= {key: values[:n_layer] for key, values in _lists_by_block(files).items()}

    def is_in_head(name: str) -> bool:
        block = _BLOCK.match(name)
        return block is not None and int(block[1]) >= n_layer

    tensors = {name: stored for name, stored in files.tensors.items() if not is_in_head(name)}
    return files.changed(settings, tensors)


def _lists_by_block(files: ModelFiles) -> dict[str, Any]:
    """The settings with a value for each block. Rope's sections are as many only by chance."""
    n_blocks = files.settings.size("block_count")
    lists = {key: value for key, value in files.settings.values.items() if isinstance(value, list | np.ndarray)}
    return {key: values for key, values in lists.items() if len(values) == n_blocks and "section" not in key}

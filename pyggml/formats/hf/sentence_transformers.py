"""What sentence-transformers keeps beside a checkpoint, as metadata and tensors that a GGUF file can hold too.

GGUF itself has only `pooling_type`. The rest is under `sentence_transformers.`:

    version         1
    max_length      tokens in a text
    n_dims          how many of an embedding's values are kept
    lowercase, truncate_left, include_prompt
    prompt.NAME, default_prompt
    pooling         the kinds of pooling, whose results are joined
    stages          what follows, in order: "normalize", or "dense.ACTIVATION" with the weights `dense_<2 + index>`
"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyggml.errors import ModelError
from pyggml.formats.hf.safetensors_reader import SINGLE, read_safetensors
from pyggml.formats.hf.text_options import text_keys
from pyggml.formats.settings import Settings, read_small_file
from pyggml.formats.stored import ModelFiles, StoredTensor

PREFIX = "sentence_transformers."
POOLING_TYPES = {1: "mean", 2: "cls", 3: "lasttoken"}  # GGUF's numbers; 0 is none, and 4 is a cross-encoder's head

_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def has_modules(folder: Path) -> bool:
    """Whether sentence-transformers saved the checkpoint."""
    return (folder / "modules.json").exists()


def with_modules(files: ModelFiles) -> ModelFiles:
    """A checkpoint with its pooling and later stages, or with the usual ones if it states none. GGUF has its own."""
    if files.folder:
        files = _with_saved_modules(files, files.folder)
    sizes: dict[str, int] = {}  # by which llama.cpp finds the dense layers
    for name in ("dense_2", "dense_3"):
        if weight := files.tensors.get(f"{name}.weight"):
            sizes |= {f"{name}_feat_in": weight.ne[0], f"{name}_feat_out": weight.ne[-1]}
    return files.changed(sizes)


def _with_saved_modules(files: ModelFiles, folder: Path) -> ModelFiles:
    keys: dict[str, Any] = {"version": 1, "stages": []} | text_keys(folder) | _prompt_keys(folder)
    tensors = dict(files.tensors)
    for kind, path in modules(folder):
        if kind == "Pooling" and "pooling" not in keys:
            keys |= _pooling_keys(Settings.read(path / "config.json"))
        elif kind == "Normalize" and "pooling" in keys:
            _require_the_embedding(Settings.read(path / "config.json", optional=True))
            keys["stages"].append("normalize")
        elif kind == "Dense" and "pooling" in keys:
            stage, weights = _dense(path)
            tensors |= {f"dense_{2 + len(keys['stages'])}.{name}": tensor for name, tensor in weights.items()}
            keys["stages"].append(stage)
        elif kind != "Dropout" and (kind, path) != ("Transformer", folder):
            raise ModelError(f"{folder / 'modules.json'}: the module {kind!r:.60} is not supported in that place")

    if "pooling" not in keys and "pooling_type" not in files.settings:
        names = Settings.read(folder / "config.json").get("architectures", list, [])
        is_decoder = names and str(names[0]).endswith("ForCausalLM")
        keys["pooling"] = ["lasttoken" if is_decoder else "mean"]
    if "pooling" in keys:
        number = next((number for number, name in POOLING_TYPES.items() if [name] == keys["pooling"]), 0)
        files = files.changed({"pooling_type": number})
    return replace(files, metadata=files.metadata | {PREFIX + key: v for key, v in keys.items()}, tensors=tensors)


def modules(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each module that modules.json lists."""
    if not has_modules(folder):
        return []
    try:
        listed = json.loads(read_small_file(folder / "modules.json"))
        found = [(entry["type"].rpartition(".")[2], folder / entry["path"]) for entry in listed]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{folder / 'modules.json'} should list modules, each with a type and a path") from error
    if any(folder not in (path, path.parent) or path.name == ".." for _, path in found):
        raise ModelError(f"{folder / 'modules.json'} should name folders in the same folder")
    return found


def _prompt_keys(folder: Path) -> dict[str, Any]:
    model = Settings.read(folder / "config_sentence_transformers.json", optional=True)
    prompts = model.section("prompts")
    keys: dict[str, Any] = {f"prompt.{name}": prompts.get(name, str, "") for name in prompts.values}
    if "default_prompt_name" in model:
        keys["default_prompt"] = prompts.get(model.get("default_prompt_name", str), str)
    if "truncate_dim" in model:
        keys["n_dims"] = model.size("truncate_dim")
    return keys


def _pooling_keys(config: Settings) -> dict[str, Any]:
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(f"pooling_mode_{flag}", bool, False)]
    given = config.values.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, given)) if isinstance(given, list) else [str(given)]
    return {"pooling": modes, "include_prompt": config.get("include_prompt", bool, True)}


def _require_the_embedding(config: Settings) -> None:
    """A stage may be set to read or to write something else than the text's vector."""
    config.require("module_input_name", "sentence_embedding")
    config.require("module_output_name", "sentence_embedding")


def _dense(folder: Path) -> tuple[str, dict[str, StoredTensor]]:
    config = Settings.read(folder / "config.json")
    config.require("use_residual", False)
    _require_the_embedding(config)
    activation = config.get("activation_function", str, "Tanh").rpartition(".")[2].lower()
    weights = {name.removeprefix("linear."): tensor for name, tensor in read_safetensors(folder / SINGLE).items()}
    return f"dense.{activation}", weights

"""Put a LoRA adapter on a model: from a PEFT folder or a GGUF file, on a checkpoint or a GGUF base.

The adapter joins the model's own tensors. For a weight W `[n_in, n_out]` it has `W.lora_a` `[n_in, r]` and `W.lora_b`
`[r, n_out]`, which already holds the scale, in the order of W's rows and columns. `nn.Weights` gives them to layers.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ModelError
from pyggml.formats import families
from pyggml.formats.checkpoint import Checkpoint
from pyggml.formats.checkpoint_names import EXPERT
from pyggml.formats.gguf_reader import read_gguf
from pyggml.formats.locate import Source, locate_adapter
from pyggml.formats.safetensors_reader import read_safetensors
from pyggml.formats.settings import Settings
from pyggml.formats.stored import ModelFiles, StoredTensor
from pyggml.graph.types import F16, F32

Floats = NDArray[np.float32]
Pairs = dict[str, tuple[Floats, Floats]]  # by the weight's name: A (..., r, n_in), and B (..., n_out, r) with the scale
Whole = dict[str, StoredTensor]  # weights that were trained whole

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(?:\.default)?(?:\.weight)?")
_NOT_IMPLEMENTED = re.compile(
    r"use_(?!rslora$).*|(arrow|kasa|monteclora|velora)_config|lora_bias|alora_invocation_tokens|layer_replication"
    r"|trainable_token_indices|target_parameters"
)


def with_adapter(files: ModelFiles, source: Source) -> ModelFiles:
    """The model with the adapter's weights beside its own."""
    path = locate_adapter(source)
    pairs, whole = _read_peft(path, files) if path.is_dir() else _read_gguf(path, files)
    if not pairs:
        raise ModelError(f"{path} holds no LoRA weights for a text model")
    tensors = dict(files.tensors)
    for name, tensor in whole.items():
        base = tensors.get("token_embd.weight" if name == "output.weight" and name not in tensors else name)
        if base is None or base.ne != tensor.ne:
            has = f"has {list(base.ne)}" if base else "lacks it"
            raise ModelError(f"{path} does not fit {files.name}: it replaces {name} {list(tensor.ne)}; the model {has}")
        tensors[name] = tensor

    # The factors are read at every step, so they are no more precise than a model needs.
    type = F32 if all(tensor.type is F32 for tensor in files.tensors.values()) else F16
    for name, (a, b) in pairs.items():
        if not (np.all(np.abs(a) < 65504) and np.all(np.abs(b) < 65504)):
            raise ModelError(f"{path} is damaged: its weights for {name} are not finite, or are huge")
        factors = StoredTensor.of(a, type), StoredTensor.of(b, type)
        # An upgrade may have cut the base's weight up. It then does the same to the change.
        change = {name: StoredTensor.product(*factors)}
        parts = change if name in tensors else families.upgraded(replace(files, tensors=change)).tensors
        if name in parts:
            tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = factors
        elif all(part in tensors and tensors[part].ne == delta.ne for part, delta in parts.items()):
            tensors |= {part: tensors[part].plus(delta) for part, delta in parts.items()}
        else:
            raise ModelError(f"{path} does not fit {files.name}, which has no {name} of its sizes")
    adapted = frozenset(name for name, tensor in tensors.items() if files.tensors.get(name) is not tensor)
    return replace(files, tensors=tensors, adapted=adapted)


def _checked(name: str, a: Floats | None, b: Floats | None, origin: object) -> tuple[Floats, Floats]:
    if a is None or b is None:
        raise ModelError(f"{origin} is damaged: it has only one of the two factors of {name}")
    if min(a.ndim, b.ndim) < 2 or max(a.ndim, b.ndim) > 3 or a.shape[-2] != b.shape[-1] or not (a.size and b.size):
        raise ModelError(f"{origin} is damaged: the factors of {name} have the shapes {a.shape} and {b.shape}")
    n_a, n_b = (len(x) if x.ndim == 3 else 1 for x in (a, b))  # heads or experts, which may share one factor
    if n_a != n_b and min(n_a, n_b) > 1:
        raise ModelError(f"{origin} is damaged: the factors of {name} have the shapes {a.shape} and {b.shape}")
    if max(a.ndim, b.ndim) == 3:
        a, b = (np.broadcast_to(x, (max(n_a, n_b), *x.shape[-2:])) for x in (a, b))
    return a, b


def _read_gguf(path: Path, base: ModelFiles) -> tuple[Pairs, Whole]:
    adapter = read_gguf(path)
    settings = Settings(adapter.metadata, path)
    if settings.get("general.type", str, "model") != "adapter":
        raise settings.error("this is a model, not a LoRA adapter")
    settings.require("adapter.type", "lora")
    settings.require("adapter.alora.invocation_tokens")
    if (made_for := settings.get("general.architecture", str)) != (ours := base.metadata.get("general.architecture")):
        raise settings.error(f"the adapter does not fit: it is for {made_for!r:.60}, and {base.name} is {ours!r:.60}")

    alpha, pairs, whole = settings.get("adapter.lora.alpha", float, 0.0), {}, {}
    for key, tensor in adapter.tensors.items():
        name, _, side = key.rpartition(".")
        if side not in ("lora_a", "lora_b"):
            whole[key] = tensor
        elif name not in pairs:
            a, b = (t.floats() if (t := adapter.tensors.get(f"{name}.lora_{x}")) else None for x in "ab")
            if name == "token_embd.weight" and a is not None and b is not None:  # A has a row for each token
                a, b = b.T, a
            a, b = _checked(name, a, b, path)
            pairs[name] = a, b * np.float32(alpha / b.shape[-1] if alpha else 1)
    return pairs, whole


def _read_peft(folder: Path, base: ModelFiles) -> tuple[Pairs, Whole]:
    config, translation = _PeftConfig(Settings.read(folder / "adapter_config.json")), families.translation_of(base)
    path = folder / "adapter_model.safetensors"
    if not path.exists() and (folder / "adapter_model.bin").exists():
        raise ModelError(f"{folder} holds a PyTorch pickle, which can run code and is not read; get it as safetensors")

    def gguf_name(name: str) -> str:
        try:
            return translation.gguf_name(name)
        except ModelError:
            raise ModelError(f"{folder} does not fit {base.name}, which has no {name!r:.100}") from None

    factors: dict[str, dict[str, Floats]] = defaultdict(dict)
    tables: set[str] = set()
    whole: Whole = {}
    for key, tensor in read_safetensors(path, skip=re.compile(translation.skipped).search).items():
        key = key.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(key):
            factors[match["module"]][match["side"]] = tensor.floats()
            tables |= {match["module"]} if match["embedding"] else set()
            continue
        name = gguf_name(key.replace(".base_layer.", "."))
        whole |= translation.convert(name, tensor)
        if name == "token_embd.weight" and ".base_layer." not in key and "output.weight" not in base.tensors:
            whole.setdefault("output.weight", base.tensors[name])  # a trained copy is no longer tied

    by_expert: dict[str, dict[int | None, tuple[Floats, Floats]]] = defaultdict(dict)
    for module, sides in factors.items():
        if config.targets(module):
            a, b = _checked(module, sides.get("A"), sides.get("B"), path)
            b = b * np.float32(config.scale(module, b.shape[-1]))
            name, expert = gguf_name(f"{module}.weight"), EXPERT.search(module)
            a, b = (b.T, a.T) if module in tables else (a, b)  # a table's rows are its inputs
            by_expert[name][int(expert[1]) if expert else None] = _reordered(translation, name, a, b)
    if {"token_embd.weight", "output.weight"} & {*by_expert, *whole}:
        config.settings.require("ensure_weight_tying", False)
    return {name: _stacked(name, parts, folder) for name, parts in by_expert.items()}, whole


def _reordered(translation: Checkpoint, name: str, a: Floats, b: Floats) -> tuple[Floats, Floats]:
    try:
        rows, columns = translation.row_order(name, b.shape[-2]), translation.column_order(name, a.shape[-1])
    except ModelError as error:
        raise ModelError(f"the adapter does not fit {error}") from None
    return a if columns is None else a[..., columns], b if rows is None else b[..., rows, :]


def _stacked(name: str, parts: dict[int | None, tuple[Floats, Floats]], origin: Path) -> tuple[Floats, Floats]:
    if list(parts) == [None]:
        return parts[None]
    if set(parts) != set(range(len(parts))) or len({(a.shape, b.shape) for a, b in parts.values()}) > 1:
        raise ModelError(f"{origin}: adapting only some experts of {name}, or with different ranks, is not supported")
    a, b = zip(*(parts[i] for i in range(len(parts))), strict=True)
    return np.stack(a), np.stack(b)


class _PeftConfig:
    """What adapter_config.json says of a module, by PEFT's rules."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.require("peft_type", "LORA")
        settings.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # others change the base
        for key, value in settings.values.items():
            if value and _NOT_IMPLEMENTED.fullmatch(key):
                settings.require(key)
        self._ranks, self._alphas = (
            [(self._compiled(key, rf"(.*\.)?({pattern})"), pattern) for pattern in settings.section(key).values]
            for key in ("rank_pattern", "alpha_pattern")
        )

    def targets(self, module: str) -> bool:
        """Whether the module is adapted. Weights for any other are left out."""
        values = self.settings.values
        if self._names("exclude_modules", module):
            return False
        if values.get("target_modules") in (None, "all-linear"):
            return True
        layers, index = values.get("layers_to_transform"), re.search(r"\.(\d{1,9})\.", module)
        if layers not in (None, []) and not isinstance(values["target_modules"], str):
            is_listed = index and int(index[1]) in (layers if isinstance(layers, list) else [layers])
            if not is_listed and module not in self.settings.get("target_modules", list):
                return False
        return self._names("target_modules", module)

    def scale(self, module: str, rank: int) -> float:
        """What B times A is multiplied by."""
        settings = self.settings
        if rank != (stated := self._for(module, self._ranks, "rank_pattern", int, settings.size("r", 8))):
            raise settings.error(f"r and rank_pattern give {module} a rank of {stated}, but its weights have {rank}")
        alpha = self._for(module, self._alphas, "alpha_pattern", float, settings.get("lora_alpha", float, 8.0))
        return float(alpha / (math.sqrt(rank) if settings.get("use_rslora", bool, False) else rank))

    def _for(self, module: str, patterns: list[tuple[re.Pattern[str], str]], key: str, kind: type, usual: Any) -> Any:
        first = next((pattern for compiled, pattern in patterns if compiled.fullmatch(module)), None)
        return usual if first is None else self.settings.section(key).get(first, kind)

    def _names(self, key: str, module: str) -> bool:
        """A string is a regular expression for the whole name, and a list holds dotted tails."""
        if isinstance(pattern := self.settings.values.get(key), str):
            return bool(self._compiled(key, pattern).fullmatch(module))
        return any(f".{module}".endswith(f".{tail}") for tail in self.settings.get(key, list, []))

    def _compiled(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise self.settings.error(f"{key} holds a broken regular expression: {error}") from None

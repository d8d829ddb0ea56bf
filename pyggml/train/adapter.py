"""LoRA factors that can be trained, on a model whose own weights stay as they are."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ModelError
from pyggml.formats import ModelFiles, families
from pyggml.formats.stores.hub import ADAPTER_FILES
from pyggml.formats.stores.hub_cache import repo_of
from pyggml.graph import ops
from pyggml.graph.leaves import tensor
from pyggml.graph.tensor import Tensor
from pyggml.nn.transformer import Transformer
from pyggml.nn.weights import with_factors
from pyggml.runtime.arguments import count, real
from pyggml.runtime.loaded import LoadedModel, files_of, weights_of
from pyggml.train.adapter_modules import Module, Rows, chosen, modules_of

CONFIG, WEIGHTS = ADAPTER_FILES
MAX_RANK = 4096


class Adapter:
    """For each chosen projection, an A `(rank, n_in)` and a B `(n_out, rank)`, which add `alpha / rank * B @ A` to it.

    As in PEFT, A starts uniform within `1 / sqrt(n_in)` and B at zero, so that a new adapter changes nothing.
    `targets` are transformers' names of projections, such as "q_proj". By default, all that the blocks have are chosen.

    `values` holds all factors, in the checkpoint's order of rows and columns. Under PEFT's names, `slices` says where
    each is, and `parameters` has a leaf that shares that memory. `network` is the model's, with the same packed
    weights, and with layers that read those leaves.
    """

    def __init__(
        self,
        model: LoadedModel,
        rank: int = 16,
        alpha: float = 32,
        seed: int = 0,
        targets: str | Sequence[str] | None = None,
    ) -> None:
        files = files_of(model)
        if "adapter_digest" in files.settings:
            raise ModelError(f"{model.name} already has an adapter; load it without lora= or --lora to train one")
        self.model = model
        self.rank = count("rank", rank, 1, MAX_RANK)
        self.alpha = real("alpha", alpha, 1e-6, 1e6)
        random = np.random.default_rng(count("seed", seed, 0, 1 << 64))
        self.modules = chosen(modules_of(model), targets, model.name)
        self._config = self._peft_config(files)

        self._shapes: dict[str, tuple[int, int]] = {}
        for module in self.modules:
            self._shapes[_key(module, "A")] = (self.rank, module.n_in)
            self._shapes[_key(module, "B")] = (module.n_out, self.rank)
        self.slices: dict[str, slice] = {}
        n_values = 0
        for name, shape in self._shapes.items():
            self.slices[name] = slice(n_values, n_values + math.prod(shape))
            n_values += math.prod(shape)
        self.values = np.zeros(n_values, np.float32)
        for module in self.modules:
            a = self._array(_key(module, "A"))
            bound = 1 / math.sqrt(module.n_in)
            a[:] = random.uniform(-bound, bound, a.shape)

        self.parameters = {name: tensor(self._array(name), name=name) for name in self.slices}
        factors: dict[str, tuple[Tensor, Tensor]] = {}
        for module in self.modules:
            factors |= self._factors(module)
        self.network: Transformer = families.architecture_of(files)(with_factors(weights_of(model), factors))

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Writes adapter_config.json and adapter_model.safetensors, as PEFT does, into a folder that exists."""
        from safetensors.numpy import save

        arrays = {name: self._array(name) for name in self.slices}
        Path(folder, WEIGHTS).write_bytes(save(arrays, {"format": "pt"}))
        Path(folder, CONFIG).write_text(json.dumps(self._config, indent=2) + "\n", "utf-8")

    def _array(self, name: str) -> NDArray[np.float32]:
        return self.values[self.slices[name]].reshape(self._shapes[name])

    def _factors(self, module: Module) -> dict[str, tuple[Tensor, Tensor]]:
        """A `[n_in, rank]` and the scaled B `[rank, n_out]` of each of the module's layers, in the layer's order."""
        a = self.parameters[_key(module, "A")]
        if module.columns is not None:
            by_column = ops.cont(ops.transpose(a))
            a = ops.cont(ops.transpose(_rows(by_column, module.columns)))
        b = ops.scale(self.parameters[_key(module, "B")], self.alpha / self.rank)
        return {name: (a, _rows(b, rows)) for name, rows in module.layers.items()}

    def _peft_config(self, files: ModelFiles) -> dict[str, Any]:
        repo = repo_of(files.paths[0]) if files.paths else None
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": repo or files.name,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha.is_integer() else self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": families.translation_of(files).transposed,
            "inference_mode": True,
            # In full, since a tail such as q_proj would also name a tower's, and up_proj the experts'.
            "target_modules": [module.name for module in self.modules],
        }


def _key(module: Module, side: str) -> str:
    return f"base_model.model.{module.name}.lora_{side}.weight"


def _rows(matrix: Tensor, rows: Rows) -> Tensor:
    if np.array_equal(rows, np.arange(matrix.ne[1])):
        return matrix
    return ops.get_rows(matrix, tensor(rows.astype(np.int32)))

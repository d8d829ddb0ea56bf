"""LoRA factors that can be trained, on a model whose own weights stay as they are."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pyggml.errors import ModelError
from pyggml.graph import ops
from pyggml.graph.leaves import tensor
from pyggml.graph.tensor import Tensor
from pyggml.nn.transformer import Transformer
from pyggml.runtime.arguments import count, real
from pyggml.runtime.loaded import LoadedModel, files_of, weights_of
from pyggml.train.adapter_modules import Module, Order, modules_of

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MAX_RANK = 4096


class Adapter:
    """For each chosen projection, an A `(rank, n_in)` and a B `(n_out, rank)`, which add `alpha / rank * B @ A` to it.

    As in PEFT, A starts uniform within `1 / sqrt(n_in)` and B at zero, so that a new adapter changes nothing.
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
        self.alpha = real("alpha", alpha, 0, 1e6)
        self.modules = modules_of(files)

        shapes: dict[str, tuple[int, int]] = {}
        for module in self.modules:
            shapes[_key(module, "A")] = (self.rank, module.n_in)
            shapes[_key(module, "B")] = (module.n_out, self.rank)
        self.values = np.zeros(sum(map(math.prod, shapes.values())), np.float32)
        self.slices: dict[str, slice] = {}
        self.parameters: dict[str, Tensor] = {}
        self._shapes = shapes
        start = 0
        for name, shape in shapes.items():
            self.slices[name] = slice(start, start + math.prod(shape))
            self.parameters[name] = tensor(self.values[self.slices[name]].reshape(shape), name=name)
            start = self.slices[name].stop

        random = np.random.default_rng(count("seed", seed, 0, 1 << 64))
        for module in self.modules:
            a = self.values[self.slices[_key(module, "A")]]
            bound = 1 / math.sqrt(module.n_in)
            a[:] = random.uniform(-bound, bound, a.size)

        self.network: Transformer = type(model.network)(weights_of(model).with_factors(self._factors()))

    def _factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        factors = {}
        for module in self.modules:
            a = self.parameters[_key(module, "A")]
            b = self.parameters[_key(module, "B")]
            if module.columns is not None:
                a = ops.cont(ops.transpose(_rows(ops.cont(ops.transpose(a)), module.columns)))
            for name, rows in module.layers.items():
                factors[name] = a, ops.scale(_rows(b, rows), self.alpha / self.rank)
        return factors

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Writes PEFT's two files into a folder that exists."""
        from safetensors.numpy import save

        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": [module.name for module in self.modules],
        }
        arrays = {name: self.values[self.slices[name]].reshape(shape) for name, shape in self._shapes.items()}
        Path(folder, WEIGHTS).write_bytes(save(arrays, {"format": "pt"}))
        Path(folder, CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _key(module: Module, side: str) -> str:
    return f"base_model.model.{module.name}.lora_{side}.weight"


def _rows(matrix: Tensor, order: Order) -> Tensor:
    return matrix if order is None else ops.get_rows(matrix, tensor(order.astype(np.int32)))

"""Find the checkpoint's projections in a network."""

from __future__ import annotations

from dataclasses import dataclass

from pyggml.formats import ModelFiles, families
from pyggml.formats.hf.checkpoint import Order as Order


@dataclass(frozen=True)
class Module:
    """One of the checkpoint's projections."""

    name: str
    n_in: int
    n_out: int
    columns: Order
    layers: dict[str, Order]


def modules_of(files: ModelFiles) -> list[Module]:
    """The projections of the blocks."""
    translation = families.translation_of(files)
    tails = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    modules = []
    for index in range(files.settings.size("block_count")):
        for tail in tails:
            name = f"model.layers.{index}.{tail}"
            weight = translation.gguf_name(f"{name}.weight")
            n_in, n_out = files.tensors[weight].ne
            layers = {weight: translation.row_order(weight, n_out)}
            modules.append(Module(name, n_in, n_out, translation.column_order(weight, n_in), layers))
    return modules

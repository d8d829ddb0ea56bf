"""Granite 4.0-H: Granite with Mamba-2 in about nine blocks of ten, and no rope in the others."""

from pathlib import Path
from typing import Any

from pyggml import nn

from . import granite, mamba2, register


class GraniteHybrid(granite.Granite):
    """GGUF's `granitehybrid`. A block with no key and value heads has Mamba-2."""

    def mixer(self, weights: nn.Weights, index: int) -> nn.Layer:
        if weights.setting("attention.head_count_kv", int):
            return super().mixer(weights, index)
        weights.ignore("attention.scale")  # which a model states even if it has no attention
        return mamba2.Mamba2(weights, index, self.n_embd)


class Checkpoint(granite.MoeCheckpoint):
    """All of Granite 4.0 has this `model_type`, with or without experts, and with or without Mamba-2."""

    defaults = granite.MoeCheckpoint.defaults | dict(
        shared_intermediate_size=1024, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256, mamba_d_conv=4,
        mamba_expand=2,
    )  # fmt: skip
    names = granite.Checkpoint.names | mamba2.names("mamba")

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        config = self.config
        config.require("position_embedding_type", "rope", "nope")
        keys["rope.scaling.finetuned"] = config.values.get("position_embedding_type") == "rope"
        attends = self.attending_layers()
        if all(attends):
            return keys
        mamba2.refuse_limited_steps(config)
        return keys | {
            "attention.head_count_kv": [keys["attention.head_count_kv"] if flag else 0 for flag in attends],
            "ssm.conv_kernel": config.size("mamba_d_conv"),
            "ssm.state_size": config.size("mamba_d_state"),
            "ssm.group_count": config.size("mamba_n_groups"),
            "ssm.inner_size": config.size("mamba_expand") * config.size("hidden_size"),
            "ssm.time_step_rank": config.size("mamba_n_heads"),
        }

    def attending_layers(self) -> list[bool]:
        """The list has two names, and each kind has two."""
        key = "layer_types" if "layer_types" in self.config else "layers_block_type"
        kinds = self.config.get(key, list, [])
        if "mamba" in kinds or "attention" in kinds:
            listed = self.layers_of("attention", "mamba", key)
        else:
            listed = self.layers_of("full_attention", "linear_attention", key)
        return listed or [False] * self.n_layer

    def convert(self, name: str, tensor: nn.StoredTensor) -> dict[str, nn.StoredTensor]:
        return super().convert(name, mamba2.converted(name, tensor, self.settings))

    def read(self, folder: Path, name: str) -> nn.ModelFiles:
        files = super().read(folder, name)
        if "ssm.inner_size" in self.settings:
            return files.changed({}, mamba2.with_conv_biases(files.tensors))
        return files.renamed("granitemoe" if "expert_count" in self.settings else "granite")  # as llama.cpp names it


register("granitehybrid", GraniteHybrid, checkpoints={"granitemoehybrid": Checkpoint}, upgrade=granite.cut_in_halves)

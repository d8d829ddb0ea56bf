"""Phi-3, Phi-3.5 mini and Phi-4: Llama with NeoX's rope pairs, fused matrices, and longrope.

Longrope has two sets of frequencies. A sequence that is longer than those in training has the long ones at all its
positions, so they are a second network, `long`.
"""

import copy
import dataclasses
import math
from typing import Any

from pyggml import nn

from . import llama, register


def magnitude(factor: float, trained: int) -> float:
    """What longrope multiplies cosines and sines by, unless the model says."""
    return math.sqrt(1 + math.log(factor) / math.log(trained)) if factor > 1 and trained > 1 else 1.0


class Phi3(llama.Llama):
    """GGUF's `phi3`."""

    rope_factors = "rope_factors_short.weight"  # the weight that divides longrope's frequencies

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        if "rope_factors_long.weight" in weights:
            long = copy.copy(self)
            long.rope_factors = "rope_factors_long.weight"
            long.blocks = [long.block(weights.block(i), i) for i in range(len(self.blocks))]
            self.long = long
            self.short_length = weights.size("rope.scaling.original_context_length")

    def attention(self, weights: nn.Weights, index: int) -> nn.SelfAttention:
        window = weights.window(index)
        if window and window >= weights.size("context_length", window + 1):
            window = None  # it would hide nothing
        return nn.SelfAttention(weights, index, rope=self.rope(weights), window=window)

    def feed_forward(self, weights: nn.Weights) -> nn.FeedForward:
        n_hidden = weights.size("feed_forward_length")
        weights.split("ffn_up", ffn_gate=n_hidden, ffn_up=n_hidden)  # one matrix holds both
        return nn.FeedForward(weights, self.n_embd, n_hidden)

    def rope(self, weights: nn.Weights) -> nn.Rope:
        """The file's own rotation, with longrope's factors and magnitude if it has them."""
        rope = nn.Rope.read(weights, llama.head_dim(weights), neox=True)
        if "rope_factors_long.weight" not in weights:
            return rope
        trained = weights.size("rope.scaling.original_context_length")
        usual = magnitude(weights.size("context_length") / trained, trained)
        return dataclasses.replace(
            rope,
            divisors=weights.tensor(self.rope_factors, rope.n_dims // 2),
            magnitude=weights.setting("rope.scaling.attn_factor", float, usual),
        )


class Checkpoint(nn.Checkpoint):
    """Older configs call longrope "su" or "yarn"."""

    defaults = llama.Checkpoint.defaults | dict(
        vocab_size=32064, hidden_size=3072, intermediate_size=8192, max_position_embeddings=4096,
        original_max_position_embeddings=4096, rms_norm_eps=1e-5,
    )  # fmt: skip
    names = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    rope_types = ("default", "longrope")
    partial_rope = True

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        super().__init__(architecture, config)
        if self.rope.values["rope_type"] in ("su", "yarn"):
            self.rope = nn.Settings({**self.rope.values, "rope_type": "longrope"}, config.origin)

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        rope = self.rope
        trained = self.config.size("original_max_position_embeddings")
        keys["rope.scaling.original_context_length"] = trained
        keys["attention.sliding_window"] = self.config.get("sliding_window", int, 0)
        if rope.values["rope_type"] == "longrope":
            usual = magnitude(rope.positive("factor", keys["context_length"] / trained), trained)
            keys["rope.scaling.attn_factor"] = rope.positive("attention_factor", usual)
        return keys

    def tensors(self, stored: dict[str, nn.StoredTensor]) -> dict[str, nn.StoredTensor]:
        tensors = super().tensors(stored)
        if self.rope.values["rope_type"] != "longrope":
            return tensors
        for kind in ("long", "short"):
            factors = self.rope.get(f"{kind}_factor", list)
            if not all(type(factor) in (int, float) and 0 < factor < 1e38 for factor in factors):
                raise self.rope.error(f"{kind}_factor should hold numbers above zero")
            tensors[f"rope_factors_{kind}.weight"] = nn.StoredTensor.of(factors)
        return tensors


def upgrade(files: nn.ModelFiles) -> nn.ModelFiles:
    """Some converters name the scaling, although its factors say it all."""
    is_named = files.settings.values.get("rope.scaling.type") == "longrope"
    if is_named and "rope_factors_long.weight" in files.tensors:
        return files.changed({"rope.scaling.type": None, "rope.scaling.factor": None})
    return files


register("phi3", Phi3, checkpoints={"phi3": Checkpoint}, upgrade=upgrade)

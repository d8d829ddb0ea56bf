"""Llama 2 and 3, Mistral, Mixtral and SmolLM: the plain transformer that the other files vary."""

import re
from typing import Any

import numpy as np
from pyggml import nn

from . import register


def head_dim(weights: nn.Weights) -> int:
    """The length of one head's query and key."""
    usual = weights.size("embedding_length") // weights.size("attention.head_count")
    return weights.size("attention.key_length", usual)


class Llama(nn.Transformer):
    """GGUF's `llama`."""

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        return nn.Block(weights, index, self.attention(weights, index), self.feed_forward(weights))

    def attention(self, weights: nn.Weights, index: int) -> nn.SelfAttention:
        """Grouped-query attention with rotary positions. The first Mistral has a window in every block."""
        return nn.SelfAttention(weights, index, rope="adjacent", window=weights.window(index))

    def feed_forward(self, weights: nn.Weights) -> nn.FeedForward | nn.Experts:
        """A gated layer, or in Mixtral a mixture of them."""
        n_hidden = weights.size("feed_forward_length")
        if weights.setting("expert_count", int, 0):
            return nn.Experts(weights, self.n_embd, n_hidden, normalize=True)
        return nn.FeedForward(weights, self.n_embd, n_hidden)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return super().assumed_by_llama_cpp(keys) | {"attention.sliding_window": 0}


class Checkpoint(nn.Checkpoint):
    """A checkpoint's rope pairs the halves of a head, and GGUF's `llama` pairs neighbours."""

    defaults = dict(
        vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32,
        max_position_embeddings=2048, rms_norm_eps=1e-6, rope_theta=1e4,
    )  # fmt: skip

    def keys(self) -> dict[str, Any]:
        return super().keys() | {"vocab_size": self.config.size("vocab_size"), "rope.dimension_count": self.head_size}

    def row_order(self, name: str, n: int) -> nn.Order:
        if ".attn_q." not in name and ".attn_k." not in name:
            return None
        n_head = self.settings.size("attention.head_count")
        size = self.settings.size("attention.key_length", self.settings.size("embedding_length") // n_head)
        if isinstance(self.settings.values.get("attention.head_count_kv"), list | np.ndarray):
            n_head = n // size  # a count for each block, which the model checks
        elif ".attn_k." in name:
            n_head = self.settings.size("attention.head_count_kv", n_head)
        if n != n_head * size or size % 2:
            raise self.settings.error(f"{name} has {n} rows, which is not {n_head} heads of an even size {size}")
        return np.arange(n).reshape(n_head, 2, size // 2).swapaxes(1, 2).reshape(n)


class MistralCheckpoint(Checkpoint):
    """May have a window, in every block."""

    defaults = Checkpoint.defaults | dict(
        intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        config = self.config
        window = config.get("sliding_window", int, 0)
        if 0 < window < keys["context_length"]:
            keys["attention.sliding_window"] = window
            if any(kind != "sliding_attention" for kind in config.get("layer_types", list, [])):
                config.require("layer_types")
        return keys


class MixtralCheckpoint(MistralCheckpoint):
    """Has experts."""

    defaults = MistralCheckpoint.defaults | dict(
        sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2
    )

    def keys(self) -> dict[str, Any]:
        return super().keys() | self.expert_keys("num_experts", "num_local_experts")


def stack_experts(files: nn.ModelFiles) -> nn.ModelFiles:
    """The first Mixtral files hold each expert by itself, as `ffn_gate.0.weight` and so on."""
    tensors = dict(files.tensors)
    for name in files.tensors:
        if not re.fullmatch(r"blk\.\d+\.ffn_\w+\.0\.weight", name):
            continue
        layer = name.removesuffix(".0.weight")
        experts: list[nn.StoredTensor] = []
        while expert := tensors.pop(f"{layer}.{len(experts)}.weight", None):
            experts.append(expert)
        if len({(expert.type, expert.ne) for expert in experts}) > 1:
            raise files.settings.error(f"the experts of {layer} differ in shape or type")
        tensors[f"{layer}_exps.weight"] = nn.StoredTensor.stacked(experts)
    return files.changed({}, tensors)


register(
    "llama",
    Llama,
    checkpoints={"llama": Checkpoint, "mistral": MistralCheckpoint, "mixtral": MixtralCheckpoint},
    upgrade=stack_experts,
)

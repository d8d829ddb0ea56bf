"""Gemma 2: Llama with norms after both sublayers too, a window in every other block, and capped scores and logits.

GGUF's norm weights already hold Gemma's `+ 1`.
"""

import math
from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import llama, register


class Block(nn.Block):
    """Every Gemma's block: GELU in the feed-forward layer, and a norm after each sublayer too."""

    def __init__(self, weights: nn.Weights, index: int, attention: nn.SelfAttention) -> None:
        n_embd = weights.size("embedding_length")
        ffn = nn.FeedForward(weights, n_embd, weights.size("feed_forward_length"), activation=gg.gelu)
        super().__init__(weights, index, attention, ffn, post_norms=True)


class Gemma2(nn.Transformer):
    """GGUF's `gemma2`."""

    default_softcap = 30.0
    depth_of_27b = 46

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        self.softcap = weights.setting("final_logit_softcapping", float, self.default_softcap)

    def block(self, weights: nn.Weights, index: int) -> Block:
        attention = nn.SelfAttention(
            weights,
            index,
            rope="neox",
            window=weights.window(index, period=2, default=4096),
            scale=self.attention_scale(weights),
            softcap=weights.setting("attn_logit_softcapping", float, 50.0),
        )
        return Block(weights, index, attention)

    def attention_scale(self, weights: nn.Weights) -> float:
        """The 27B models scale by the width for each head, and a GGUF file shows that only by its depth."""
        if weights.size("block_count") == self.depth_of_27b:
            return 1 / math.sqrt(self.n_embd / weights.size("attention.head_count"))
        return 1 / math.sqrt(llama.head_dim(weights))

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * math.sqrt(self.n_embd)

    def logits(self, x: Tensor) -> Tensor:
        return nn.softcap(super().logits(x), self.softcap)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        n = keys["embedding_length"] // keys["attention.head_count"]
        if keys["block_count"] != cls.depth_of_27b:
            n = keys.get("attention.key_length", n)
        return super().assumed_by_llama_cpp(keys) | {"attention.scale": n**-0.5}


class GemmaCheckpoint(nn.Checkpoint):
    """What the checkpoints of Gemma 2 and Gemma 3 have in common. One layer in each `period` sees everything."""

    defaults = llama.Checkpoint.defaults | dict(
        hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, num_attention_heads=8, num_key_value_heads=4,
        head_dim=256, query_pre_attn_scalar=256, sliding_window=4096, tie_word_embeddings=True,
    )  # fmt: skip
    names = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    period: int

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | self.window_keys(self.period)
        config = self.config
        stated = config.size("sliding_window_pattern", self.period)
        if stated != self.period and not config.get("layer_types", list, []):
            keys["attention.sliding_window_pattern"] = stated
        return keys | {"attention.scale": config.size("query_pre_attn_scalar") ** -0.5}

    def check_activation(self) -> None:
        self.config.require("hidden_activation", "gelu_pytorch_tanh")

    def offset(self, name: str) -> float:
        return 1.0 if name.endswith("norm.weight") else 0.0


class Checkpoint(GemmaCheckpoint):
    """States both caps."""

    defaults = GemmaCheckpoint.defaults | dict(
        vocab_size=256000, max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    period = 2

    def keys(self) -> dict[str, Any]:
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        return super().keys() | {name: self.config.get(name, float, 0.0) for name in caps}


register("gemma2", Gemma2, checkpoints={"gemma2": Checkpoint})

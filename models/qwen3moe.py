"""Qwen3-MoE: Qwen 3 with experts, in all blocks or in some."""

from typing import Any

from pyggml import nn

from . import qwen2, register


class Qwen3Moe(nn.Transformer):
    """GGUF's `qwen3moe`. llama.cpp's files do not say that the shares are normalized, but published models' are."""

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        attention = nn.SelfAttention(weights, index, rope="neox", qk_norm=True, window=weights.window(index))
        ffn: nn.FeedForward | nn.Experts
        if "ffn_up.weight" in weights:
            ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        else:
            ffn = nn.Experts(weights, self.n_embd, weights.size("expert_feed_forward_length"), normalize=True)
        return nn.Block(weights, index, attention, ffn)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return super().assumed_by_llama_cpp(keys) | {"expert_weights_norm": True, "attention.sliding_window": 0}


class Checkpoint(nn.Checkpoint):
    """The weights show which blocks `mlp_only_layers` and `decoder_sparse_step` leave dense."""

    defaults = qwen2.Checkpoint.defaults | dict(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4, sliding_window=4096,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8,
    )  # fmt: skip

    def keys(self) -> dict[str, Any]:
        config = self.config
        config.require("dual_chunk_attention_config")
        keys = super().keys() | self.expert_keys("num_local_experts", "num_experts")
        keys["expert_feed_forward_length"] = config.size("moe_intermediate_size")
        keys["expert_weights_norm"] = config.get("norm_topk_prob", bool, False)
        if config.get("use_sliding_window", bool, False):
            keys["attention.sliding_window"] = config.get("sliding_window", int, 0)
        return keys


register("qwen3moe", Qwen3Moe, checkpoints={"qwen3_moe": Checkpoint})

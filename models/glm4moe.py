"""GLM-4.5, 4.6 and 4.7: rope on half of each head, and DeepSeek V3's experts after a few dense blocks."""

from typing import Any

from pyggml import nn

from . import deepseek2, register


class Glm4Moe(nn.Transformer):
    """GGUF's `glm4moe`. The full sizes normalize each head's query and key, and Air does not."""

    has_next_block = True

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        attention = nn.SelfAttention(weights, index, rope="neox", qk_norm="attn_q_norm.weight" in weights)
        ffn: nn.FeedForward | nn.Mixture
        if "ffn_up.weight" in weights:
            ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        else:
            ffn = nn.Mixture(weights, self.n_embd, sigmoid=True)
        return nn.Block(weights, index, attention, ffn, ffn_norm="post_attention_norm")


class Checkpoint(nn.Checkpoint):
    """The weights show whether Q, K and V have biases, and whether the heads have norms."""

    defaults = dict(
        vocab_size=151552, hidden_size=4096, intermediate_size=10944, num_hidden_layers=46, num_attention_heads=96,
        num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e4,
        partial_rotary_factor=0.5, first_k_dense_replace=1, n_routed_experts=128, n_shared_experts=1,
        num_experts_per_tok=8, moe_intermediate_size=1408, routed_scaling_factor=1.0, norm_topk_prob=True,
        num_nextn_predict_layers=1,
    )  # fmt: skip
    names = {"post_attention_layernorm": "post_attention_norm"}
    partial_rope = True

    def keys(self) -> dict[str, Any]:
        config = self.config
        keys = super().keys() | self.expert_keys("num_local_experts", "n_routed_experts")
        return keys | {
            "leading_dense_block_count": config.get("first_k_dense_replace", int),
            "expert_feed_forward_length": config.size("moe_intermediate_size"),
            "expert_shared_count": config.get("n_shared_experts", int, 0),
            "expert_gating_func": deepseek2.SIGMOID,
            "expert_group_count": config.size("n_group", 1),
            "expert_group_used_count": config.size("topk_group", 1),
            "expert_weights_norm": config.get("norm_topk_prob", bool, False),
            "expert_weights_scale": config.positive("routed_scaling_factor"),
        }


register("glm4moe", Glm4Moe, checkpoints={"glm4_moe": Checkpoint})

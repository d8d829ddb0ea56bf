"""LFM2-MoE: LFM2 with experts after a few dense blocks. Each is scored by a sigmoid, and a bias helps to choose."""

from typing import Any

import numpy as np
from pyggml import nn

from . import deepseek2, lfm2, register


class Lfm2Moe(lfm2.Lfm2):
    """GGUF's `lfm2moe`. llama.cpp's files do not say that the shares are normalized, but published models' are."""

    def feed_forward(self, weights: nn.Weights) -> nn.FeedForward | nn.Experts:
        if "ffn_up.weight" in weights:
            return super().feed_forward(weights)
        n_hidden = weights.size("expert_feed_forward_length")
        return nn.Experts(weights, self.n_embd, n_hidden, normalize=True, sigmoid=True)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return super().assumed_by_llama_cpp(keys) | {"expert_weights_norm": True, "expert_weights_scale": 1.0}


class Checkpoint(lfm2.Checkpoint):
    """Its widths are meant as they are written."""

    defaults = lfm2.Checkpoint.defaults | dict(
        hidden_size=2048, intermediate_size=7168, block_auto_adjust_ff_dim=False, num_dense_layers=2, num_experts=32,
        num_experts_per_tok=4, moe_intermediate_size=1792, norm_topk_prob=True, routed_scaling_factor=1.0,
    )  # fmt: skip
    names = lfm2.Checkpoint.names | {
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert": "exp_probs_b",
        "feed_forward.experts.w1": "ffn_gate_exps",
        "feed_forward.experts.w2": "ffn_down_exps",
        "feed_forward.experts.w3": "ffn_up_exps",
        "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "feed_forward.experts.down_proj": "ffn_down_exps.weight",
    }

    def keys(self) -> dict[str, Any]:
        config = self.config
        keys = super().keys() | self.expert_keys("num_local_experts", "num_experts")
        return keys | {
            "leading_dense_block_count": config.get("num_dense_layers", int),
            "expert_feed_forward_length": config.size("moe_intermediate_size"),
            "expert_gating_func": deepseek2.SIGMOID,
            "expert_weights_norm": config.get("norm_topk_prob", bool, False),
            "expert_weights_scale": config.positive("routed_scaling_factor"),
        }

    def tensors(self, stored: dict[str, nn.StoredTensor]) -> dict[str, nn.StoredTensor]:
        """llama.cpp needs a bias beside each router, so a model that uses none gets zeros."""
        tensors = super().tensors(stored)
        if not self.config.get("use_expert_bias", bool, True):
            for name in [name for name in tensors if name.endswith(".ffn_gate_inp.weight")]:
                zeros = np.zeros(tensors[name].ne[-1])
                tensors[name.replace("ffn_gate_inp.weight", "exp_probs_b.bias")] = nn.StoredTensor.of(zeros)
        return tensors


register("lfm2moe", Lfm2Moe, checkpoints={"lfm2_moe": Checkpoint})

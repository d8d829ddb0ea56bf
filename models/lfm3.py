"""LFM3: LFM2 with norms after both sublayers too, a gate on each head, and a window in some attention layers.

Full layers turn only the first pairs of a head. Window layers turn all of them, from a base of their own.
"""

from typing import Any

from pyggml import nn

from . import lfm2, llama, register


class Lfm3(nn.Transformer):
    """GGUF's `lfm3`. A block with no key and value heads has a convolution."""

    def __init__(self, weights: nn.Weights) -> None:
        weights.ignore("rope_freqs.weight")  # which serves only full layers, if there are any
        super().__init__(weights)

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        mixer: nn.SelfAttention | lfm2.ShortConvolution
        if weights.setting("attention.head_count_kv", int):
            mixer = self.attention(weights, index)
        else:
            mixer = lfm2.ShortConvolution(weights, index, self.n_embd)
        ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        return nn.Block(weights, index, mixer, ffn, post_norms="post_ffw_norm.weight" in weights)

    def attention(self, weights: nn.Weights, index: int) -> nn.SelfAttention:
        window = weights.window(index)
        read_rope = nn.Rope.read_local if window else nn.Rope.read
        rope = read_rope(weights, llama.head_dim(weights), neox=True)
        has_gates = "attn_gate.weight" in weights
        return nn.SelfAttention(weights, index, rope=rope, window=window, qk_norm=True, head_gates=has_gates)


class Checkpoint(nn.Checkpoint):
    """The weights show whether there are gates, and norms after the sublayers."""

    defaults = dict(
        vocab_size=128000, hidden_size=2048, intermediate_size=7680, num_hidden_layers=24, num_attention_heads=16,
        num_key_value_heads=4, head_dim=128, max_position_embeddings=128000, norm_eps=1e-5, rope_theta=1e6,
        conv_L_cache=7, sliding_window=256, tie_word_embeddings=True,
        rope_parameters=dict(
            sliding_attention=dict(rope_theta=1e4),
            full_attention=dict(rope_type="proportional", partial_rotary_factor=0.5),
        ),
    )  # fmt: skip
    names = lfm2.Checkpoint.names | {
        "self_attn.o_proj": "attn_output",
        "embedding_norm": "output_norm",
        "operator_norm": "attn_norm",
        "post_operator_norm": "post_attention_norm",
        "post_ffn_norm": "post_ffw_norm",
        "self_attn.gate_proj": "attn_gate",
        "self_attn.g_proj": "attn_gate",
    }
    rope_types = ("default", "proportional", "linear", "yarn")
    partial_rope = True

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        super().__init__(architecture, config)
        values = self.config.values
        self.config = nn.Settings({"rms_norm_eps": values["norm_eps"], **values}, config.origin)

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        if self.rope.values["rope_type"] in ("linear", "yarn"):
            self.rope.require("partial_rotary_factor", 1)
        kinds = self.layer_kinds()
        n_head_kv = keys["attention.head_count_kv"]
        return keys | {
            "attention.head_count_kv": [0 if kind == "conv" else n_head_kv for kind in kinds],
            "attention.sliding_window": self.config.get("sliding_window", int, 0),
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
            "rope.dimension_count": self.head_size,
            "rope.freq_base_swa": self.local_rope_base(1e6),
            "shortconv.l_cache": self.config.size("conv_L_cache"),
        }

    def layer_kinds(self) -> list[str]:
        """By default every other block attends, from the third on, and a window takes turns with none."""
        cycle = ("sliding_attention", "conv", "full_attention", "conv")
        usual = ["conv", *(cycle[i % 4] for i in range(1, self.n_layer))]
        kinds = self.config.get("layer_types", list, usual)
        if len(kinds) != self.n_layer or any(kind not in cycle for kind in kinds):
            raise self.config.error("layer_types should hold conv, full_attention or sliding_attention for each layer")
        return kinds


register("lfm3", Lfm3, checkpoints={"lfm3": Checkpoint})

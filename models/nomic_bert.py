"""nomic-bert: BERT with rope in place of learned positions, and a gate in the feed-forward layer."""

import dataclasses
from typing import Any

from pyggml import Tensor, nn

from . import bert, register

DYNAMIC_FACTOR = "rope.scaling.dynamic_factor"  # pyggml's own key, since llama.cpp lacks this scaling


class NomicBert(bert.Bert):
    """GGUF's `nomic-bert`. With dynamic scaling, a text that is longer than in training turns more slowly."""

    def read_positions(self, weights: nn.Weights) -> None:
        self.dynamic_factor = weights.setting(DYNAMIC_FACTOR, float, 0.0)
        if self.dynamic_factor:
            self.short_length = weights.size("rope.scaling.original_context_length")

    def block(self, weights: nn.Weights, index: int) -> Any:
        ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        return bert.Block(weights, nn.SelfAttention(weights, index, rope="neox"), ffn)

    def encode(self, texts: nn.Texts) -> Tensor:
        x = self.token_embd_norm(self.embed_with_types(texts))
        for block in self.blocks:
            x = block(x, texts, self._stretched(block.attention.rope, n_tokens=x.ne[1]))
        return x

    def _stretched(self, rope: nn.Rope, n_tokens: int) -> nn.Rope:
        if not self.dynamic_factor or n_tokens <= self.short_length:
            return rope
        stretch = 1 + self.dynamic_factor * (n_tokens / self.short_length - 1)  # of the longest wave
        exponent = rope.n_dims / max(rope.n_dims - 2, 1)
        return dataclasses.replace(rope, base=rope.base * stretch**exponent)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {DYNAMIC_FACTOR: 0.0}


# The names in Nomic's own code, which older configs have alone, and transformers' names for the same.
NOMICS_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
}


class Checkpoint(bert.Checkpoint):
    """`max_position_embeddings` is the length in training, and `n_positions` the limit."""

    defaults = bert.Checkpoint.defaults | dict(
        hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12,
        max_position_embeddings=2048, hidden_act="silu", rope_theta=1000.0,
    )  # fmt: skip
    names = bert.Checkpoint.names | {
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm2": "layer_output_norm",
    }
    skipped = bert.Checkpoint.skipped + r"|\.inv_freq$"

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        renamed = {new: config.values[old] for old, new in NOMICS_KEYS.items() if old in config}
        super().__init__(architecture, nn.Settings({**renamed, **config.values}, config.origin))

    def own_keys(self) -> dict[str, Any]:
        config = self.config
        if config.get("moe_every_n_layers", int, 0):
            raise config.error("nomic-bert with experts (nomic-embed-text-v2-moe) is not supported; v1 and v1.5 are")
        config.require("activation_function", "swiglu")
        config.require("hidden_act", "silu", "swish")
        for key in ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"):
            config.require(key, False)
        config.require("rotary_emb_fraction", 1)
        config.require("rotary_emb_scale_base")
        self.rope.require("rope_type", "default", "dynamic")
        self.rope.require("partial_rotary_factor", 1)

        trained = config.size("max_position_embeddings")
        factor = config.get("rotary_scaling_factor", float, 0.0)
        if self.rope.values["rope_type"] == "dynamic":
            factor = self.rope.positive("factor")
        keys = {
            "context_length": config.size("n_positions", int(trained * max(factor, 1))),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "rope.freq_base": self.rope.positive("rope_theta"),
        }
        if factor:
            keys |= {DYNAMIC_FACTOR: factor, "rope.scaling.original_context_length": trained}
        return keys


register("nomic-bert", NomicBert, checkpoints={"nomic_bert": Checkpoint})

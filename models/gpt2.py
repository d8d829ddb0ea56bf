"""GPT-2: learned positions, LayerNorm, biases everywhere, and a feed-forward layer without a gate."""

from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import register


class Gpt2(nn.Transformer):
    """GGUF's `gpt2`. A position is part of the embedding, so there is a last one, and cached tokens cannot move."""

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        self.max_positions = weights.ne("position_embd.weight")[1]
        self.position_embd = weights.tensor("position_embd.weight", self.n_embd, self.max_positions)

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        ffn = nn.MLP(weights, self.n_embd, weights.ne("ffn_up.weight")[1])  # llama.cpp's files always state 4 * n_embd
        attention = nn.SelfAttention(weights, index, rope=None)
        return nn.Block(weights, index, attention, ffn, norm=nn.LayerNorm)

    def final_norm(self, weights: nn.Weights) -> nn.LayerNorm:
        return nn.LayerNorm(weights, "output_norm", self.n_embd)

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        return super().__call__(x + gg.get_rows(self.position_embd, step.positions), step)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"attention.scale": (keys["embedding_length"] // keys["attention.head_count"]) ** -0.5}


class Checkpoint(nn.Checkpoint):
    """The config has names of its own, and the blocks' matrices are transposed."""

    defaults = dict(vocab_size=50257, n_positions=1024, n_embd=768, n_layer=12, n_head=12, tie_word_embeddings=True)
    names = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
    blocks = "transformer.h"
    transposed = True
    skipped = r"\.attn\.(masked_)?bias$"  # the causal mask

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        super().__init__(architecture, config)
        usual = dict(
            hidden_size="n_embd", num_hidden_layers="n_layer", num_attention_heads="n_head",
            max_position_embeddings="n_positions",
        )  # fmt: skip
        sizes = {name: self.config.size(own) for name, own in usual.items()}
        self.config = nn.Settings({**sizes, **self.config.values}, config.origin)

    def keys(self) -> dict[str, Any]:
        config = self.config
        n_embd = self.config.size("hidden_size")
        config.require("quantization_config")
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        config.require("add_cross_attention", False)
        keys: dict[str, Any] = {
            "block_count": self.n_layer,
            "context_length": config.size("max_position_embeddings"),
            "embedding_length": n_embd,
            "feed_forward_length": config.size("n_inner", 4 * n_embd),
            "attention.head_count": config.size("num_attention_heads"),
            "attention.layer_norm_epsilon": config.get("layer_norm_epsilon", float, 1e-5),
        }
        if not config.get("scale_attn_weights", bool, True):
            keys["attention.scale"] = 1.0
        if config.get("scale_attn_by_inverse_layer_idx", bool, False):
            scale = keys.get("attention.scale", self.head_size**-0.5)
            keys["attention.scale"] = [scale / (i + 1) for i in range(self.n_layer)]
        return keys


register("gpt2", Gpt2, checkpoints={"gpt2": Checkpoint})

"""Olmo 2 and 3: norms only after each sublayer, and norms of Q and K that span all heads.

Olmo 3 has a window in three blocks of four, and scales its rope only in the others.
"""

from typing import Any

from pyggml import Tensor, nn

from . import llama, register


class Attention(nn.SelfAttention):
    """Normalizes Q and K before they are cut into heads."""

    def __init__(self, weights: nn.Weights, index: int) -> None:
        window = weights.window(index, period=4)
        read_rope = nn.Rope.read_local if window else nn.Rope.read
        super().__init__(weights, index, rope=read_rope(weights, llama.head_dim(weights), neox=True), window=window)
        self.attn_q_norm = nn.RMSNorm(weights, "attn_q_norm", self.head_dim * self.n_head)
        self.attn_k_norm = nn.RMSNorm(weights, "attn_k_norm", self.head_dim * self.n_head_kv)

    def queries(self, h: Tensor) -> Tensor:
        return nn.split_heads(self.attn_q_norm(self.attn_q(h)), self.n_head)

    def keys(self, h: Tensor) -> Tensor:
        return nn.split_heads(self.attn_k_norm(self.attn_k(h)), self.n_head_kv)


class Olmo2(nn.Transformer):
    """GGUF's `olmo2`."""

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        return nn.Block(weights, index, Attention(weights, index), ffn, pre_norms=False, post_norms=True)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return super().assumed_by_llama_cpp(keys) | {"rope.freq_base_swa": keys.get("rope.freq_base", 1e4)}


class Checkpoint(nn.Checkpoint):
    """Olmo 2."""

    defaults = dict(
        vocab_size=50304, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32,
        max_position_embeddings=2048, rms_norm_eps=1e-5, rope_theta=1e4,
    )  # fmt: skip
    names = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    rope_types = ("default", "linear", "yarn")

    def tie_embeddings(self, tensors: dict[str, nn.StoredTensor]) -> None:
        """llama.cpp needs this family's output layer, even if it is tied."""
        super().tie_embeddings(tensors)
        if self.config.get("tie_word_embeddings", bool, False):
            tensors.setdefault("output.weight", tensors["token_embd.weight"])


class Olmo3Checkpoint(Checkpoint):
    """As in transformers, a plain `rope_theta` is only the full layers' base."""

    defaults = Checkpoint.defaults | dict(rope_theta=5e5, sliding_window=4096)

    def keys(self) -> dict[str, Any]:
        return super().keys() | self.window_keys(4) | {"rope.freq_base_swa": self.local_rope_base(5e5)}


register("olmo2", Olmo2, checkpoints={"olmo2": Checkpoint, "olmo3": Olmo3Checkpoint})

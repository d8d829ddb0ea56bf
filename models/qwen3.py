"""Qwen 3: Qwen 2 with a norm on each head's query and key."""

from pyggml import Tensor, nn

from . import qwen2


class Block(qwen2.Block):
    """Normalizes Q and K before they are rotated."""

    def __init__(self, weights: nn.Weights, index: int) -> None:
        super().__init__(weights, index)
        self.attn_q_norm = nn.RMSNorm(weights, "attn_q_norm", self.head_dim)
        self.attn_k_norm = nn.RMSNorm(weights, "attn_k_norm", self.head_dim)

    def queries_and_keys(self, h: Tensor) -> tuple[Tensor, Tensor]:
        q, k = super().queries_and_keys(h)
        return self.attn_q_norm(q), self.attn_k_norm(k)


class Qwen3(nn.Transformer):
    """GGUF's `qwen3`."""

    def block(self, weights: nn.Weights, index: int) -> Block:
        return Block(weights, index)

"""Gemma 3 (text): Gemma 2 with norms on Q and K in place of the softcap, and a window in five blocks of six."""

from pyggml import Tensor, nn

from . import gemma2


class Block(gemma2.GemmaBlock):
    """Window blocks rotate with a short, unscaled wave; the others with the file's base and scaling."""

    depth_of_27b = 62

    def __init__(self, weights: nn.Weights, index: int) -> None:
        super().__init__(weights, index)
        self.attn_q_norm, self.attn_k_norm = (nn.RMSNorm(weights, f"attn_{x}_norm", self.head_dim) for x in "qk")

    def read_window(self, weights: nn.Weights) -> int | None:
        return weights.window(self.index, period=6)

    def read_rope(self, weights: nn.Weights, window: int | None) -> nn.Rope:
        rope = super().read_rope(weights, window)
        if window is None:
            return rope
        if (base := weights.setting("rope.freq_base_swa", float, 1e4)) <= 1:
            raise weights.error(f"rope.freq_base_swa = {base} must be above 1")
        return nn.Rope(n_dims=rope.n_dims, neox=True, base=base)

    def queries_and_keys(self, h: Tensor) -> tuple[Tensor, Tensor]:
        q, k = super().queries_and_keys(h)
        return self.attn_q_norm(q), self.attn_k_norm(k)


class Gemma3(gemma2.Gemma2):
    """GGUF's `gemma3`."""

    default_softcap = 0.0

    def block(self, weights: nn.Weights, index: int) -> Block:
        return Block(weights, index)

"""Gemma 2: Llama with norms after both sublayers too, a window in every other block, and capped scores and logits.

GGUF's norm weights already hold Gemma's `+ 1`.
"""

import math

import pyggml as gg
from pyggml import Tensor, nn

from . import llama


class GemmaBlock(llama.Block):
    """What the blocks of Gemma 2 and Gemma 3 have in common."""

    neox = True
    activation = staticmethod(gg.gelu)
    depth_of_27b: int

    def __init__(self, weights: nn.Weights, index: int) -> None:
        super().__init__(weights, index)
        self.post_attention_norm = nn.RMSNorm(weights, "post_attention_norm", self.n_embd)
        self.post_ffw_norm = nn.RMSNorm(weights, "post_ffw_norm", self.n_embd)

    def default_scale(self, weights: nn.Weights) -> float:
        # The 27B models scale by the width for each head, and a GGUF file shows that only by its depth.
        is_27b = weights.size("block_count") == self.depth_of_27b
        return 1 / math.sqrt(self.n_embd / self.n_head if is_27b else self.head_dim)

    def attend(self, x: Tensor, step: nn.Step) -> Tensor:
        return step.tap("attn_post_norm", self.post_attention_norm(super().attend(x, step)), self.index)

    def feed_forward(self, x: Tensor, step: nn.Step) -> Tensor:
        return step.tap("ffn_post_norm", self.post_ffw_norm(super().feed_forward(x, step)), self.index)


class Block(GemmaBlock):
    """Even blocks have a window, and all cap their attention scores."""

    depth_of_27b = 46

    def __init__(self, weights: nn.Weights, index: int) -> None:
        super().__init__(weights, index)
        self.softcap = weights.setting("attn_logit_softcapping", float, 50.0)

    def read_window(self, weights: nn.Weights) -> int | None:
        return weights.window(self.index, period=2, default=4096)


class Gemma2(nn.Transformer):
    """GGUF's `gemma2`."""

    default_softcap = 30.0

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        self.softcap = weights.setting("final_logit_softcapping", float, self.default_softcap)

    def block(self, weights: nn.Weights, index: int) -> GemmaBlock:
        return Block(weights, index)

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * math.sqrt(self.n_embd)

    def logits(self, x: Tensor) -> Tensor:
        return nn.softcap(super().logits(x), self.softcap)

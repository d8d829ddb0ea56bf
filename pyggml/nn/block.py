"""The usual frame of a block: two sublayers, each of which reads the normalized stream and adds to it."""

from __future__ import annotations

from collections.abc import Callable

from pyggml.graph.tensor import Tensor
from pyggml.nn.layers import RMSNorm, apply
from pyggml.nn.step import Step
from pyggml.nn.transformer import Layer
from pyggml.nn.weights import Weights

Norm = Callable[[Tensor], Tensor]


class Block:
    """`x += attention(attn_norm(x), step)`, then `x += ffn(ffn_norm(x))`.

    `attention` is whatever mixes tokens, a recurrent layer too, and its `layout` is the block's. `ffn` is called as
    `ffn(x, step=step)`. `norm` makes both norms, and `ffn_norm` is the second one's name in the file.

    With `post_norms`, what each sublayer adds is normalized too, by `post_attention_norm` and `post_ffw_norm`. Without
    `pre_norms`, the sublayers read the stream as it is.
    """

    def __init__(
        self,
        weights: Weights,
        index: int,
        attention: Layer,
        ffn: Callable[..., Tensor],
        *,
        norm: Callable[[Weights, str, int], Norm] = RMSNorm,
        ffn_norm: str = "ffn_norm",
        pre_norms: bool = True,
        post_norms: bool = False,
    ) -> None:
        self.index = index
        self.attention = attention
        self.ffn = ffn
        self.layout = attention.layout
        self.n_embd = weights.size("embedding_length")
        self.attn_norm = norm(weights, "attn_norm", self.n_embd) if pre_norms else _unchanged
        self.ffn_norm = norm(weights, ffn_norm, self.n_embd) if pre_norms else _unchanged
        self.post_norms = post_norms
        if post_norms:
            self.post_attention_norm = norm(weights, "post_attention_norm", self.n_embd)
            self.post_ffw_norm = norm(weights, "post_ffw_norm", self.n_embd)

    def attend(self, x: Tensor, step: Step) -> Tensor:
        """What attention adds to the residual stream `x` `[n_embd, n_tokens]`."""
        h = step.tap("attn_norm", self.attn_norm(x), self.index)
        y = step.wanted_rows(self.attention(h, step), self.index)
        y = step.tap("attn_out", y, self.index)
        return step.tap("attn_post_norm", self.post_attention_norm(y), self.index) if self.post_norms else y

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        """What the feed-forward layer adds to the residual stream."""
        h = step.tap("ffn_norm", self.ffn_norm(x), self.index)
        y = step.tap("ffn_out", apply(self.ffn, h, step), self.index)
        return step.tap("ffn_post_norm", self.post_ffw_norm(y), self.index) if self.post_norms else y

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = step.wanted_rows(x, self.index) + self.attend(x, step)
        x = step.tap("ffn_inp", x, self.index)
        return x + self.feed_forward(x, step)


def _unchanged(x: Tensor) -> Tensor:
    return x

"""The frame of an encoder, in which each token sees its whole text, and nothing is kept between passes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.kv.layouts import CacheLayout
from pyggml.nn.rope import Rope
from pyggml.nn.self_attention import SelfAttention
from pyggml.nn.transformer import Transformer
from pyggml.nn.weights import Weights

BAND = 128  # queries that a window's attention takes together, with the keys that any of them can reach
LONG_TEXT = 1024  # tokens


@dataclass(frozen=True)
class Texts:
    """Whole texts, end to end: I32 `tokens`, `positions` and `types` `[n_tokens]`. A pair's second text has type 1."""

    tokens: Tensor
    positions: Tensor
    types: Tensor
    mask: Tensor | None  # [n_tokens, n_tokens]: hides the other texts, if there are any
    band_masks: Callable[[int], Tensor]  # for a reach, [reach + BAND + reach, BAND, 1, n_bands]: also hides far tokens

    def attend(self, attention: SelfAttention, h: Tensor, rope: Rope | None = None) -> Tensor:
        """What `attention` makes of `h` `[n_embd, n_tokens]`, within each text. `rope` replaces its own.

        If it has a window, a token sees half of that to each side.
        """
        turned = rope or attention.turned
        q = turned(attention.queries(h), self.positions)  # [head_dim, n_head, n_tokens]
        k = turned(attention.keys(h), self.positions)
        v = attention.values(h)
        n_tokens = h.ne[1]
        window = attention.layout.window if isinstance(attention.layout, CacheLayout) else None
        mask = self.mask
        if window is not None and window // 2 < n_tokens - 1:
            reach = window // 2
            mask = self.band_masks(reach)
            q = _in_bands(q, 0)
            k = _in_bands(k, reach)
            v = _in_bands(v, reach)
        elif mask is None and n_tokens > LONG_TEXT:
            q = _in_bands(q, 0)  # which then share one list of the keys that they see
        heads = ops.flash_attn_ext(q.permute(0, 2, 1), k.permute(0, 2, 1), v.permute(0, 2, 1), mask, attention.scale)
        width = heads.ne[0] * heads.ne[1]
        return attention.attn_output(heads.view_2d(width, n_tokens, heads.nb[2]))  # without the last band's padding


def _in_bands(x: Tensor, reach: int) -> Tensor:
    """`[dim, n_head, n_tokens]` as `[dim, n_head, reach + BAND + reach, n_bands]`, with zeros beyond both ends."""
    dim, n_head, n_tokens, _ = x.ne
    n_bands = -(-n_tokens // BAND)
    n_after = n_bands * BAND - n_tokens + reach
    if reach or n_after:
        x = ops.pad_ext(x, 0, 0, lp2=reach, rp2=n_after)
    return x.view_4d(dim, n_head, reach + BAND + reach, n_bands, x.nb[1], x.nb[2], BAND * x.nb[2])


class Bidirectional(Transformer):
    """What `Encoder` runs. A subclass supplies `block` and `encode`, and for a cross-encoder `classify`."""

    blocks: list[Any]
    n_labels = 0  # the outputs of `classify`
    classifier_pooling = "cls"  # what `classify` is given: the first token's state, or the "mean" of all
    usual_prompts: ClassVar[dict[str, str]] = {}  # for a file from llama.cpp, which stores none
    llama_cpp_projects: ClassVar[bool] = False  # whether llama.cpp applies `dense_2` and `dense_3` in this family

    @abstractmethod
    def block(self, weights: Weights, index: int) -> Any:
        """Makes one block from its weights, to be called as `encode` likes."""

    @abstractmethod
    def encode(self, texts: Texts) -> Tensor:
        """Each token's last hidden state, `[n_embd, n_tokens]`. A text over any `short_length` comes alone."""

    def classify(self, x: Tensor) -> Tensor:
        """From the texts' pooled states, `[n_embd, n_texts]`, to `[n_labels, n_texts]`."""
        raise NotImplementedError

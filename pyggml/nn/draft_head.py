"""Draft heads: small trained networks that guess further tokens from a model's last hidden state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.kv.layouts import CacheLayout
from pyggml.nn.layers import Linear, RMSNorm
from pyggml.nn.step import Step
from pyggml.nn.transformer import Layer, Transformer
from pyggml.nn.weights import Weights


class DraftHead(ABC):
    """Guesses the token that follows a token, from its embedding and the `network`'s final state just before it.

    Its `blocks` are numbered on from the network's, and use the same cache. Blocks with keys of their own see the
    tokens from the second on. Blocks that share the network's keys see those before the token, and then all the
    guesses of one draft are made at one position.
    A head that comes in a file of its own is registered like a family, and is made as `cls(weights, network)`.
    """

    is_draft_head = True  # for `formats`, which cannot import this class
    blocks: Sequence[Layer]
    output: Linear

    def __init__(self, weights: Weights, network: Transformer) -> None:
        self.network = network

    @property
    def has_cache(self) -> bool:
        """Whether it keeps keys of its own, and so must follow every token."""
        return any(isinstance(block.layout, CacheLayout) for block in self.blocks)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """As for a `Transformer`."""
        return Transformer.assumed_by_llama_cpp(keys)

    def embed(self, tokens: Tensor) -> Tensor:
        """Token ids `[n_tokens]` as `[n_embd, n_tokens]`."""
        return self.network.embed(tokens)

    @abstractmethod
    def __call__(self, embedded: Tensor, before: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """From embeddings and states `[n_embd, n_tokens]`: what `output` reads, and the states for a further guess."""


class NextBlock(DraftHead):
    """The head that a file carries after its last block, as `nextn.*`: one more block of the network's own kind."""

    def __init__(self, weights: Weights, network: Transformer) -> None:
        super().__init__(weights, network)
        n_embd = network.n_embd
        index = len(network.blocks)
        own = weights.block(index)
        self.enorm = RMSNorm(own, "nextn.enorm", n_embd)
        self.hnorm = RMSNorm(own, "nextn.hnorm", n_embd)
        self.eh_proj = Linear(own, "nextn.eh_proj", 2 * n_embd, n_embd)
        self.blocks = [network.block(own, index)]
        self.token_embd = own.optional("nextn.embed_tokens.weight", n_embd, network.n_vocab)
        self.norm = network.output_norm
        if "nextn.shared_head_norm.weight" in own:
            self.norm = RMSNorm(own, "nextn.shared_head_norm", n_embd)
        self.output = network.output
        if "nextn.shared_head_head.weight" in own:
            self.output = Linear(own, "nextn.shared_head_head", n_embd, network.n_vocab)

    def embed(self, tokens: Tensor) -> Tensor:
        """The head's own embeddings, if the file has them, or else the network's."""
        return super().embed(tokens) if self.token_embd is None else ops.get_rows(self.token_embd, tokens)

    def __call__(self, embedded: Tensor, before: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        x = self.eh_proj(ops.concat(self.enorm(embedded), self.hnorm(before)))
        state = self.norm(self.blocks[0](x, step))
        return state, state

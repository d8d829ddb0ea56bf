"""The frame that architectures share: embeddings, a stack of blocks, and the output layer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.kv.layouts import Layout
from pyggml.nn.layers import Linear, RMSNorm
from pyggml.nn.step import Step
from pyggml.nn.weights import Weights


class Layer(Protocol):
    """One layer of a model: it says what it caches, and maps `[n_embd, n_tokens]` to the same."""

    @property
    def layout(self) -> Layout:
        """What it keeps between steps, or None."""

    def __call__(self, x: Tensor, step: Step, /) -> Tensor: ...


class Transformer(ABC):
    """An architecture. A subclass supplies `block`, and overrides whichever other step differs."""

    max_positions: int | None = None  # a hard limit, where positions are learned
    long: Transformer | None = None  # where arithmetic depends on the length: the network for a long sequence,
    short_length = 0  # which is one of more tokens than this
    has_next_block = False  # whether `block` can also make that of a draft head, after the last; see `NextBlock`
    has_grid_positions = False  # whether a picture's tokens turn by their row and column (M-RoPE); see `Step.grid`

    def __init__(self, weights: Weights) -> None:
        self.n_embd = weights.size("embedding_length")
        self.n_vocab = weights.size("vocab_size", weights.ne("token_embd.weight")[1])
        self.token_embd = weights.tensor("token_embd.weight", self.n_embd, self.n_vocab)
        n_layer = weights.size("block_count") - weights.setting("nextn_predict_layers", int, 0)
        if n_layer < 1:
            raise weights.error("nextn_predict_layers leaves no block for the model itself")
        self.blocks = [self.block(weights.block(index), index) for index in range(n_layer)]
        self.output_norm = self.final_norm(weights)
        weights.tie("output.weight", "token_embd.weight")
        self.output = Linear(weights, "output", self.n_embd, self.n_vocab)

    @abstractmethod
    def block(self, weights: Weights, index: int) -> Layer:
        """Makes one block from its weights: a callable `(x, step)` with a `layout`, which says what it keeps."""

    def final_norm(self, weights: Weights) -> Callable[[Tensor], Tensor]:
        """Makes the norm that follows the last block."""
        return RMSNorm(weights, "output_norm", self.n_embd)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """The values that llama.cpp takes without reading a file's `keys`. `convert` warns where they differ."""
        return {
            "rope.scaling.yarn_beta_fast": 32.0,
            "rope.scaling.yarn_beta_slow": 1.0,
            "rope.scaling.yarn_truncate": True,
        }

    def sees_both_ways(self, window: int | None) -> bool:
        """Whether a picture's tokens all see each other, in the layers with this window."""
        return False

    def embed(self, tokens: Tensor) -> Tensor:
        """Token ids `[n_tokens]` as the first block receives them, `[n_embd, n_tokens]`."""
        return ops.get_rows(self.token_embd, tokens)

    def logits(self, x: Tensor) -> Tensor:
        """The output layer, from normalized `[n_embd, n]` to `[n_vocab, n]`."""
        return self.output(x)

    def block_arguments(self, x: Tensor, step: Step) -> list[tuple[Tensor, ...]]:
        """What each block is called with after `(x, step)`, given the embeddings `x`: usually nothing."""
        return [()] * len(self.blocks)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """From embeddings `[n_embd, n_tokens]` to the logits of the wanted rows."""
        x = step.tap("inp_embd", step.with_pictures(x))
        arguments = self.block_arguments(x, step)
        for index, block in enumerate(self.blocks):
            x = block(x, step, *arguments[index])
            x = step.with_deepstack(step.wanted_rows(x, index), index)
            x = step.tap("l_out", x, index)
        x = step.tap("result_norm", self.output_norm(x))
        return step.tap("result_output", self.logits(x))

"""Gemma 4's assistant: a draft head in a file of its own, made of a few narrow Gemma 4 blocks.

Its blocks compute only queries. They read the keys and values of the model's last window block or its last full one.
"""

from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import gemma4, register


def last_cache(network: nn.Transformer, *, windowed: bool) -> tuple[int, nn.CacheLayout] | None:
    """The last block of that kind with keys of its own: its number, and its layout."""
    for index in reversed(range(len(network.blocks))):
        layout = network.blocks[index].layout
        if isinstance(layout, nn.CacheLayout) and bool(layout.window) == windowed:
            return index, layout
    return None


def misfit(weights: nn.Weights, reason: str) -> gg.ModelError:
    """Each size of Gemma 4 has an assistant of its own."""
    return weights.error(f"this assistant does not belong to the model: {reason}; give the one that was made for it")


class Assistant(nn.DraftHead):
    """GGUF's `gemma4-assistant`."""

    def __init__(self, weights: nn.Weights, network: nn.Transformer) -> None:
        super().__init__(weights, network)
        n_embd = weights.size("embedding_length")
        n_state = weights.size("embedding_length_out")
        n_vocab = weights.ne("token_embd.weight")[1]
        if not isinstance(network, gemma4.Gemma4):
            raise weights.error("this assistant drafts only for Gemma 4, and the model is of another family")
        if n_state != network.n_embd:
            raise misfit(weights, f"it reads states of {n_state} values, and the model's have {network.n_embd}")
        if n_vocab != network.n_vocab:
            raise misfit(weights, f"it has {n_vocab} tokens, and the model has {network.n_vocab}")

        self.pre_projection = nn.Linear(weights, "nextn.pre_projection", 2 * n_state, n_embd)
        self.blocks = [self.block(weights.block(own), own) for own in range(weights.size("block_count"))]
        self.output_norm = nn.RMSNorm(weights, "output_norm", n_embd)
        self.post_projection = nn.Linear(weights, "nextn.post_projection", n_embd, n_state)
        weights.tie("output.weight", "token_embd.weight")
        self.output = nn.Linear(weights, "output", n_embd, n_vocab)
        weights.ignore("token_embd.weight")  # it embeds with the model's table
        weights.ignore("masked_embd_centroids.weight", "masked_embd_ordering")  # they only shortlist tokens

    def block(self, weights: nn.Weights, own: int) -> gemma4.Block:
        """The assistant's block number `own`, which a step numbers on from the model's."""
        window = gemma4.window_of(weights, own)
        kind = "window" if window else "full"
        found = last_cache(self.network, windowed=bool(window))
        if found is None:
            raise misfit(weights, f"it reads a {kind} block's keys, and the model has no such block")
        source, cache = found
        index = len(self.network.blocks) + own
        attention = gemma4.Attention(weights, index, window, source)
        if attention.head_dim != cache.k_dim:
            sizes = f"{attention.head_dim} values, and the model's have {cache.k_dim}"
            raise misfit(weights, f"its {kind} blocks have heads of {sizes}")
        if attention.n_head % cache.n_head_kv:
            raise misfit(weights, f"its {attention.n_head} heads cannot share the model's {cache.n_head_kv} key heads")
        return gemma4.Block(weights, index, attention)

    def __call__(self, embedded: Tensor, before: Tensor, step: nn.Step) -> tuple[Tensor, Tensor]:
        x = self.pre_projection(gg.concat(embedded, before))
        for block in self.blocks:
            x = block(x, step)
        x = self.output_norm(x)
        return x, self.post_projection(x)


class Checkpoint(gemma4.Checkpoint):
    """The small models' `masked_embedding` only shortlists tokens, and is left out."""

    defaults = gemma4.Checkpoint.defaults | dict(hidden_size_per_layer_input=0)
    names = gemma4.Checkpoint.names | {name: f"nextn.{name}" for name in ("pre_projection", "post_projection")}
    skipped = gemma4.Checkpoint.skipped + r"|(^|\.)masked_embedding\."

    def keys(self) -> dict[str, Any]:
        config = self.config
        config.require("hidden_size_per_layer_input", 0)
        config.require("use_double_wide_mlp", False)
        config.require("enable_moe_block", False)
        return super().keys() | {
            "embedding_length_out": config.size("backbone_hidden_size"),
            "attention.shared_kv_layers": self.n_layer,
            "nextn_predict_layers": self.n_layer,
        }


register(
    "gemma4-assistant",
    Assistant,
    checkpoints={"gemma4_assistant": Checkpoint, "gemma4_unified_assistant": Checkpoint},
)

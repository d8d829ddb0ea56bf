"""Qwen3-VL's text model, dense and MoE: Qwen 3 with M-RoPE, which turns a picture's tokens by row and column too.

Its tower is in qwen3vl_vision.py.
"""

from typing import Any

import numpy as np
from pyggml import nn

from . import qwen3, register

SECTIONS = (24, 20, 20)  # how many of rope's pairs follow the time, the row and the column


def read_sections(weights: nn.Weights, usual: tuple[int, ...]) -> tuple[int, ...]:
    """M-RoPE's sections in a model's file, or the published models' if it has none."""
    for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections"):  # the last two are Ollama's
        sections = weights.unchecked(key)
        if isinstance(sections, np.ndarray):
            sections = sections.tolist()
        if not sections:
            continue
        if not _are_sections(sections):
            raise weights.error(f"{key} should hold three or four whole numbers, but is {sections!r:.40}")
        return tuple(sections)
    return usual


def translated_sections(rope: nn.Settings, usual: tuple[int, ...]) -> list[int]:
    """A checkpoint's sections as GGUF has them. llama.cpp insists on four."""
    sections = rope.get("mrope_section", list, list(usual))
    if not _are_sections(sections):
        raise rope.error("mrope_section should hold whole numbers for the time, the row and the column")
    return [*sections, 0][:4]


def _are_sections(value: object) -> bool:
    return isinstance(value, list) and len(value) in (3, 4) and all(type(n) is int and 0 <= n < 2**31 for n in value)


class Qwen3VL(nn.Transformer):
    """GGUF's `qwen3vl` and `qwen3vlmoe`."""

    has_grid_positions = True

    def __init__(self, weights: nn.Weights) -> None:
        self.sections = read_sections(weights, SECTIONS)
        super().__init__(weights)

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        attention = nn.SelfAttention(weights, index, rope="neox", sections=self.sections, qk_norm=True)
        ffn: nn.FeedForward | nn.Experts
        if "ffn_up.weight" in weights or not weights.setting("expert_count", int, 0):
            ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        else:
            n_hidden = weights.size("expert_feed_forward_length", weights.ne("ffn_down_exps.weight")[0])
            ffn = nn.Experts(weights, self.n_embd, n_hidden, normalize=True)
        return nn.Block(weights, index, attention, ffn)


class Checkpoint(nn.Checkpoint):
    """llama.cpp needs to know how many of the tower's blocks feed the text model's."""

    defaults = qwen3.Checkpoint.defaults | dict(max_position_embeddings=128000, rope_theta=5e5)
    partial_rope = True  # which lets `mrope_section` through

    def is_published_with_tower(self) -> bool:
        return True

    def keys(self) -> dict[str, Any]:
        self.rope.require("partial_rotary_factor", 1)
        deepstack = self.config.section("vision_config").get("deepstack_visual_indexes", list, [8, 16, 24])
        return super().keys() | {
            "rope.dimension_sections": translated_sections(self.rope, SECTIONS),
            "n_deepstack_layers": len(deepstack),
        }


class MoeCheckpoint(Checkpoint):
    """The published checkpoints hold each expert's matrices transposed. Those that transformers 5 saves do not."""

    defaults = Checkpoint.defaults | dict(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=24, num_attention_heads=16, num_key_value_heads=16,
        head_dim=None, moe_intermediate_size=1408, num_experts=60, num_experts_per_tok=4,
    )  # fmt: skip

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | self.expert_keys("num_local_experts", "num_experts")
        keys["expert_feed_forward_length"] = self.config.size("moe_intermediate_size")
        return keys

    def tensors(self, stored: dict[str, nn.StoredTensor]) -> dict[str, nn.StoredTensor]:
        n_embd = self.settings.size("embedding_length")
        n_hidden = self.settings.size("expert_feed_forward_length")
        transposed_sizes = {"experts.gate_up_proj": (2 * n_hidden, n_embd), "experts.down_proj": (n_embd, n_hidden)}
        experts = {}
        are_transposed = True  # one of the two may be square, but never both
        for name, tensor in stored.items():
            for ending, sizes in transposed_sizes.items():
                if name.removesuffix(".weight").endswith(ending):
                    experts[name] = tensor
                    are_transposed &= tensor.ne[:2] == sizes
        if are_transposed:
            stored = stored | {name: tensor.transposed() for name, tensor in experts.items()}
        return super().tensors(stored)


register("qwen3vl", Qwen3VL, checkpoints={"qwen3_vl": Checkpoint, "qwen3_vl_text": Checkpoint})
register("qwen3vlmoe", Qwen3VL, checkpoints={"qwen3_vl_moe": MoeCheckpoint, "qwen3_vl_moe_text": MoeCheckpoint})

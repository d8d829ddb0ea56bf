"""Gemma 4 (text), dense and MoE: Gemma 3 with larger heads in the blocks that see everything, and a norm on V.

In the small models the last blocks compute no keys or values, and each block gets an embedding of its own. No norm
has a `+ 1`, and attention scores are not scaled.
"""

import math
from dataclasses import replace
from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import gemma2, gemma3, register

CAUSAL_PICTURES = "attention.causal_pictures"  # whether a picture's tokens see only those before them


def bare_norm(x: Tensor, like: nn.RMSNorm) -> Tensor:
    """A norm that has no weight, so that no tensor shows it."""
    return gg.rms_norm(x, like.eps)


def window_of(weights: nn.Weights, index: int) -> int | None:
    """Five blocks of six have a window, unless the file lists them."""
    return weights.window(index, period=6)


def cache_source(weights: nn.Weights, index: int) -> int | None:
    """One of the last `shared_kv_layers` reads the cache of the last block before those that has its kind of window."""
    n_own = weights.size("block_count") - weights.setting("attention.shared_kv_layers", int, 0)
    if index < n_own:
        return None
    alike = [block for block in range(n_own) if window_of(weights, block) == window_of(weights, index)]
    if not alike:
        raise weights.error(f"attention.shared_kv_layers leaves block {index} no earlier block to share with")
    return alike[-1]


class Attention(nn.SelfAttention):
    """A block that sees everything has its own head size and rope, and may take V from K's projection."""

    def __init__(self, weights: nn.Weights, index: int, window: int | None, source: int | None) -> None:
        if window is None:
            head_dim = weights.size("attention.key_length")
            rope = nn.Rope.read(weights, head_dim, neox=True)  # the divisors in rope_freqs hold most pairs still
        else:
            head_dim = weights.size("attention.key_length_swa")
            rope = gemma3.window_rope(weights, weights.size("rope.dimension_count_swa", head_dim))
            if rope.n_dims % 2 or rope.n_dims > head_dim:
                raise weights.error(f"rope.dimension_count_swa must be even, and fit in a head of {head_dim}")
        has_v = "attn_v.weight" in weights or "attn_qkv.weight" in weights
        super().__init__(
            weights,
            index,
            rope=rope,
            window=window,
            head_dim=head_dim,
            scale=1.0,
            qk_norm=True,
            v_from_k=window is None and not has_v,
            source=source,
        )

    def values(self, h: Tensor) -> Tensor:
        return bare_norm(super().values(h), self.attn_q_norm)


class Mixture:
    """The dense layer stays, and routed experts work beside it."""

    def __init__(self, weights: nn.Weights, n_embd: int) -> None:
        n_hidden = weights.size("expert_feed_forward_length")
        self.experts = nn.Experts(weights, n_embd, n_hidden, normalize=True, glu=gg.geglu_split)
        self.router_scale = weights.tensor("ffn_gate_inp.scale", n_embd)
        self.after_dense = nn.RMSNorm(weights, "post_ffw_norm_1", n_embd)
        self.before = nn.RMSNorm(weights, "pre_ffw_norm_2", n_embd)
        self.after = nn.RMSNorm(weights, "post_ffw_norm_2", n_embd)

    def __call__(self, x: Tensor, dense: Tensor, step: nn.Step) -> Tensor:
        routed_by = bare_norm(x, self.before) * self.router_scale * x.ne[0] ** -0.5
        routed = self.experts(self.before(x), step, routed_by=routed_by)
        return self.after_dense(dense) + self.after(routed)


class Block(gemma2.Block):
    """May have experts and an input of its own, and scales the whole stream at its end."""

    def __init__(self, weights: nn.Weights, index: int, attention: Attention) -> None:
        super().__init__(weights, index, attention)
        self.mixture = Mixture(weights, self.n_embd) if "ffn_gate_inp.weight" in weights else None
        self.output_scale = weights.optional("layer_output_scale.weight", 1)
        if n_own := weights.setting("embedding_length_per_layer_input", int, 0):
            self.inp_gate = nn.Linear(weights, "inp_gate", self.n_embd, n_own)
            self.proj = nn.Linear(weights, "proj", n_own, self.n_embd)
            self.post_norm = nn.RMSNorm(weights, "post_norm", self.n_embd)

    def feed_forward(self, x: Tensor, step: nn.Step) -> Tensor:
        h = step.tap("ffn_norm", self.ffn_norm(x), self.index)
        y = self.ffn(h, step)
        if self.mixture:
            y = self.mixture(x, y, step)
        y = step.tap("ffn_out", y, self.index)
        return step.tap("ffn_post_norm", self.post_ffw_norm(y), self.index)

    def __call__(self, x: Tensor, step: nn.Step, own_input: Tensor | None = None) -> Tensor:
        x = super().__call__(x, step)
        if own_input is not None:
            gated = gg.gelu(self.inp_gate(x)) * step.wanted_rows(own_input, self.index)
            x = x + self.post_norm(self.proj(gated))
        return x if self.output_scale is None else x * self.output_scale


class Gemma4(nn.Transformer):
    """GGUF's `gemma4`."""

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        self.softcap = weights.setting("final_logit_softcapping", float, 0.0)
        self.n_own = n = weights.setting("embedding_length_per_layer_input", int, 0)
        # llama.cpp's files lack this key. Of the published models, only those with per-layer inputs are causal.
        self.pictures_are_causal = weights.flag(CAUSAL_PICTURES, bool(n))
        if n:
            width = n * len(self.blocks)
            n_rows = weights.ne("per_layer_token_embd.weight")[1]
            self.per_layer_token_embd = weights.tensor("per_layer_token_embd.weight", width, n_rows)
            self.per_layer_model_proj = nn.Linear(weights, "per_layer_model_proj", self.n_embd, width)
            self.per_layer_proj_norm = nn.RMSNorm(weights, "per_layer_proj_norm", n)

    def sees_both_ways(self, window: int | None) -> bool:
        return window is not None and not self.pictures_are_causal

    def block(self, weights: nn.Weights, index: int) -> Block:
        attention = Attention(weights, index, window_of(weights, index), cache_source(weights, index))
        return Block(weights, index, attention)

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * math.sqrt(self.n_embd)

    def logits(self, x: Tensor) -> Tensor:
        return nn.softcap(super().logits(x), self.softcap)

    def block_arguments(self, x: Tensor, step: nn.Step) -> list[tuple[Tensor, ...]]:
        """Each block's own input, `[n_own, n_tokens]`: a projection of the embedding, mixed with a row of a table."""
        n = self.n_own
        if not n:
            return super().block_arguments(x, step)
        if step.tokens is None:
            raise ValueError(
                "this Gemma 4 looks each token up again in every layer, so it needs tokens, not embeddings"
            )
        projected = nn.split_heads(self.per_layer_model_proj(x) * self.n_embd**-0.5, len(self.blocks))
        projected = self.per_layer_proj_norm(projected).reshape(n * len(self.blocks), x.ne[1])
        # A picture's rows have the id 0, which is the padding token's, as they do in transformers.
        looked_up = gg.get_rows(self.per_layer_token_embd, step.tokens) * math.sqrt(n)
        inputs = step.tap("inp_per_layer", (projected + looked_up) * math.sqrt(0.5))
        return [(inputs[..., i * n : (i + 1) * n],) for i in range(len(self.blocks))]


class Checkpoint(nn.Checkpoint):
    """The blocks that see everything have sizes and a rope of their own."""

    defaults = dict(
        vocab_size=262144, hidden_size=2304, intermediate_size=9216, num_hidden_layers=30, num_attention_heads=8,
        num_key_value_heads=4, head_dim=256, max_position_embeddings=131072, rms_norm_eps=1e-6, sliding_window=512,
        hidden_size_per_layer_input=256, tie_word_embeddings=True,
        rope_parameters=dict(
            sliding_attention=dict(rope_theta=1e4),
            full_attention=dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6),
        ),
    )  # fmt: skip
    names = gemma2.GemmaCheckpoint.names | {
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    rope_types = ("default", "proportional", "linear", "yarn")
    partial_rope = True

    def is_published_with_tower(self) -> bool:
        return True

    def check_activation(self) -> None:
        self.config.require("hidden_activation", "gelu_pytorch_tanh")

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        config = self.config
        n = self.n_layer
        windowed = self.layers_of("sliding_attention", "full_attention") or [(i + 1) % 6 != 0 for i in range(n)]
        windowed[-1] = False  # as transformers insists
        n_shared = config.get("num_kv_shared_layers", int, 0)
        head_dim, n_head_kv = self.full_sizes(windowed)
        local = config.section("rope_parameters").section("sliding_attention")
        local.require("rope_type", "default")
        keys |= {f"attention.{x}_length": head_dim for x in ("key", "value")}
        keys |= {f"attention.{x}_length_swa": self.head_size for x in ("key", "value")}
        keys |= {
            "attention.sliding_window": config.size("sliding_window"),
            "attention.sliding_window_pattern": windowed,
            "attention.shared_kv_layers": n_shared,
            "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", int, 0),
            "rope.dimension_count": head_dim,
            "rope.dimension_count_swa": self.head_size,
            "rope.freq_base_swa": local.positive("rope_theta", 1e4),
        }
        is_causal = config.values.get("use_bidirectional_attention") != "vision"
        if "vision_config" in config and is_causal != bool(keys["embedding_length_per_layer_input"]):
            keys[CAUSAL_PICTURES] = is_causal
        usual = keys["attention.head_count_kv"]
        if n_head_kv != usual:
            keys["attention.head_count_kv"] = [usual if flag else n_head_kv for flag in windowed]
        if config.get("use_double_wide_mlp", bool, False):
            width = keys["feed_forward_length"]
            keys["feed_forward_length"] = [width if i < n - n_shared else 2 * width for i in range(n)]
        if self.rope.values["rope_type"] in ("linear", "yarn"):
            self.rope.require("partial_rotary_factor", 1)
        if cap := config.get("final_logit_softcapping", float, 0.0):
            keys["final_logit_softcapping"] = cap
        if config.get("enable_moe_block", bool, False):
            keys |= {"expert_count": config.size("num_experts"), "expert_used_count": config.size("top_k_experts")}
            spelling = "moe_intermediate_size" if "moe_intermediate_size" in config else "expert_intermediate_size"
            keys["expert_feed_forward_length"] = config.size(spelling)
        return keys

    def full_sizes(self, windowed: list[bool]) -> tuple[int, int]:
        """The head size and the key and value heads of the blocks that see everything."""
        config = self.config
        n_head_kv = self.config.size("num_key_value_heads")
        if "per_layer_config" not in config:
            if config.get("attention_k_eq_v", bool, False):
                n_head_kv = config.size("num_global_key_value_heads", n_head_kv)
            return config.size("global_head_dim", 512, at_most=1 << 16), n_head_kv
        usual = {"head_dim": self.head_size, "num_key_value_heads": n_head_kv}
        listed = config.section("per_layer_config")
        own = {key.lstrip("0") or "0": usual | dict(listed.section(key).values) for key in listed.values}
        layers = [own.get(str(i), usual) for i in range(len(windowed))]
        full = nn.Settings(layers[-1], config.origin)
        expected = [usual if flag else full.values for flag in windowed]
        if full.values.keys() != usual.keys() or layers != expected:
            raise config.error(
                f"per_layer_config may set only {' and '.join(usual)}, alike in all full_attention layers"
            )
        return full.size("head_dim", at_most=1 << 16), full.size("num_key_value_heads")


class UnifiedCheckpoint(Checkpoint):
    """The 12B model, which has no towers for images and sound, and no per-layer inputs."""

    defaults = Checkpoint.defaults | dict(
        max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0,
        use_bidirectional_attention="vision",
    )  # fmt: skip
    skipped = Checkpoint.skipped + r"|(^|\.)vision_embedder\."


def from_ollama(files: nn.ModelFiles) -> nn.ModelFiles:
    """Ollama's files have another name for the experts' scales, and keep parts of the vision tower under its own."""
    tensors = {}
    for name, stored in files.tensors.items():
        name = name.replace("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")
        tensors[name.replace("model.vision_tower.", "v.")] = stored
    return replace(files, tensors=tensors)


register("gemma4", Gemma4, checkpoints={"gemma4": Checkpoint, "gemma4_text": Checkpoint}, upgrade=from_ollama)
register("gemma4", Gemma4, checkpoints={"gemma4_unified": UnifiedCheckpoint, "gemma4_unified_text": UnifiedCheckpoint})

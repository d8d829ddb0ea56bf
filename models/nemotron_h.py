"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: a block is one norm and one layer, of four kinds.

The kinds are Mamba-2, attention without rope, a feed-forward layer without a gate, and a mixture of such layers.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import llama, mamba2, register

# A kind's letter in `hybrid_override_pattern`, by its names in `layers_block_type`
LETTERS = dict(mamba="M", linear_attention="M", attention="*", full_attention="*", mlp="-", moe="E")
MAX_LAYERS = 4096


def squared_relu(x: Tensor) -> Tensor:
    """As `relu(x) * x`, which the planner fuses."""
    return gg.relu(x) * x


class Mixture:
    """Routed experts and a shared one. In the larger models, the routed ones work in a narrower, latent space."""

    def __init__(self, weights: nn.Weights, n_embd: int) -> None:
        n_hidden = weights.size("expert_feed_forward_length")
        n_shared = weights.size("expert_shared_feed_forward_length")
        self.n_latent = n_latent = weights.setting("moe_latent_size", int, 0)
        self.experts = nn.Experts(weights, n_embd, n_hidden, sigmoid=True, activation=squared_relu, n_latent=n_latent)
        self.shared = nn.MLP(weights, n_embd, n_shared, activation=squared_relu, suffix="_shexp")
        if n_latent:
            self.latent_down = nn.Linear(weights, "ffn_latent_down", n_embd, n_latent)
            self.latent_up = nn.Linear(weights, "ffn_latent_up", n_latent, n_embd)

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        if self.n_latent:
            routed = self.latent_up(self.experts(self.latent_down(x), step, routed_by=x))
        else:
            routed = self.experts(x, step)
        return routed + self.shared(x, step)


class MixingBlock:
    """The first half of `nn.Block`."""

    def __init__(self, index: int, norm: nn.RMSNorm, mixer: nn.Layer) -> None:
        self.index = index
        self.norm = norm
        self.mixer = mixer
        self.layout = mixer.layout

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        h = step.tap("attn_norm", self.norm(x), self.index)
        y = step.wanted_rows(self.mixer(h, step), self.index)
        return step.wanted_rows(x, self.index) + step.tap("attn_out", y, self.index)


class FeedForwardBlock:
    """The second half of `nn.Block`."""

    layout = None

    def __init__(self, index: int, norm: nn.RMSNorm, ffn: Callable[..., Tensor]) -> None:
        self.index = index
        self.norm = norm
        self.ffn = ffn

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        x = step.wanted_rows(x, self.index)
        h = step.tap("ffn_norm", self.norm(x), self.index)
        return x + step.tap("ffn_out", nn.apply(self.ffn, h, step), self.index)


class NemotronH(nn.Transformer):
    """GGUF's `nemotron_h` and `nemotron_h_moe`. A block with neither a feed-forward width nor key heads has Mamba-2."""

    def block(self, weights: nn.Weights, index: int) -> nn.Layer:
        norm = nn.RMSNorm(weights, "attn_norm", self.n_embd)
        n_hidden = weights.setting("feed_forward_length", int)
        if n_hidden and "ffn_gate_inp.weight" in weights:
            return FeedForwardBlock(index, norm, Mixture(weights, self.n_embd))
        if n_hidden:
            return FeedForwardBlock(index, norm, nn.MLP(weights, self.n_embd, n_hidden, activation=squared_relu))
        if weights.setting("attention.head_count_kv", int):
            return MixingBlock(index, norm, nn.SelfAttention(weights, index, rope=None))
        return MixingBlock(index, norm, mamba2.Mamba2(weights, index, self.n_embd))


class Checkpoint(llama.Checkpoint):
    """Every kind of layer is called `mixer`. GGUF reorders Q and K as for Llama, although nothing turns them."""

    defaults = llama.Checkpoint.defaults | dict(
        vocab_size=131072, intermediate_size=21504, num_key_value_heads=8, attention_head_dim=128,
        max_position_embeddings=4096, layer_norm_epsilon=1e-5, hybrid_override_pattern="ME*-", ssm_state_size=128,
        mamba_num_heads=128, mamba_head_dim=64, n_groups=8, conv_kernel=4, n_routed_experts=8, num_experts_per_tok=2,
        moe_intermediate_size=7688, moe_shared_expert_intermediate_size=7688,
    )  # fmt: skip
    names = mamba2.names("mixer") | {
        "embeddings": "token_embd",
        "norm": "attn_norm",
        "norm_f": "output_norm",
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        "mixer.o_proj": "attn_output",
        **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
        **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction": "exp_probs_b",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    }

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        config = self.config
        config.require("sliding_window")
        mamba2.refuse_limited_steps(config)
        n_head = config.size("mamba_num_heads")
        epsilon = config.get("layer_norm_epsilon", float)
        pattern = self.pattern
        widths = {"-": keys["feed_forward_length"]}
        if "E" in pattern:
            keys |= self.mixture_keys()
            widths["E"] = keys["expert_feed_forward_length"]
        return keys | {
            "feed_forward_length": [widths.get(kind, 0) for kind in pattern],
            "attention.head_count_kv": [keys["attention.head_count_kv"] if kind == "*" else 0 for kind in pattern],
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.layer_norm_epsilon": epsilon,
            "rope.scaling.finetuned": False,
            "ssm.conv_kernel": config.size("mamba_d_conv" if "mamba_d_conv" in config else "conv_kernel"),
            "ssm.state_size": config.size("ssm_state_size"),
            "ssm.group_count": config.size("mamba_n_groups" if "mamba_n_groups" in config else "n_groups"),
            "ssm.inner_size": n_head * config.size("mamba_head_dim"),
            "ssm.time_step_rank": n_head,
        }

    def mixture_keys(self) -> dict[str, Any]:
        """Routing is DeepSeek V3's."""
        config = self.config
        keys = self.expert_keys("num_local_experts", "n_routed_experts") | {
            "expert_feed_forward_length": config.size("moe_intermediate_size"),
            "expert_shared_feed_forward_length": config.size("moe_shared_expert_intermediate_size"),
            "expert_shared_count": 1,
            "expert_group_count": config.size("n_group", 1),
            "expert_group_used_count": config.size("topk_group", 1),
            "expert_weights_norm": config.get("norm_topk_prob", bool, True),
            "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
        }
        if "moe_latent_size" in config:
            keys["moe_latent_size"] = config.size("moe_latent_size")
        return keys

    def check_activation(self) -> None:
        self.config.require("mlp_hidden_act", "relu2")
        self.config.require("mamba_hidden_act", "silu", "swish")

    @cached_property
    def pattern(self) -> str:
        """A letter for each block. Newer configs list names instead."""
        config = self.config
        key = "layer_types" if "layer_types" in config else "layers_block_type"
        if key in config:
            kinds = config.get(key, list)
            letters = LETTERS
        else:
            key = "hybrid_override_pattern"
            kinds = list(config.get(key, str))
            letters = {letter: letter for letter in LETTERS.values()}
        if not 0 < len(kinds) <= MAX_LAYERS or any(str(kind) not in letters for kind in kinds):
            raise config.error(f"{key} should hold {' or '.join(letters)} for each of up to {MAX_LAYERS:,} layers")
        return "".join(letters[kind] for kind in kinds)

    @property
    def n_layer(self) -> int:
        return len(self.pattern)

    @property
    def head_size(self) -> int:
        return super().head_size if "head_dim" in self.config else self.config.size("attention_head_dim")

    def gguf_name(self, name: str) -> str:
        usual = name.replace("backbone.", "model.").replace(".mixer.experts.", ".mlp.experts.")
        return super().gguf_name(usual)

    def modules(self, layers: list[str]) -> list[str]:
        """PEFT refuses an adapter that changes `out_proj` in this family."""
        return [name for name in super().modules(layers) if name != "mixer.out_proj"]

    def convert(self, name: str, tensor: nn.StoredTensor) -> dict[str, nn.StoredTensor]:
        return super().convert(name, mamba2.converted(name, tensor, self.settings))

    def read(self, folder: Path, name: str) -> nn.ModelFiles:
        files = super().read(folder, name)
        files = files.changed({}, mamba2.with_conv_biases(files.tensors))
        return files.renamed("nemotron_h_moe" if "E" in self.pattern else "nemotron_h")


def with_rms_epsilon(files: nn.ModelFiles) -> nn.ModelFiles:
    """Most files state the epsilon as if their norms were LayerNorms."""
    settings = files.settings
    if "attention.layer_norm_rms_epsilon" in settings:
        return files
    return files.changed({"attention.layer_norm_rms_epsilon": settings.get("attention.layer_norm_epsilon", float)})


# Checkpoints of both have the `model_type` nemotron_h. The second entry lets such a GGUF file take their adapters.
for architecture in ("nemotron_h", "nemotron_h_moe"):
    register(architecture, NemotronH, checkpoints={architecture: Checkpoint}, upgrade=with_rms_epsilon)

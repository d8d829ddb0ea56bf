"""Qwen3.5, dense and MoE: three blocks of four have a gated delta net, and the fourth has gated attention.

A delta net keeps, for each head, one matrix that maps keys to values. Each token lets it decay, corrects it toward the
token's own pair, and reads it with the query. Its memory is the same at any length.

GGUF's norm weights already hold the `+ 1`. Pictures have Qwen3-VL's positions and its tower.
"""

from typing import Any

import numpy as np
import pyggml as gg
from pyggml import Tensor, nn

from . import qwen3vl, register

SECTIONS = (11, 11, 10)


class DeltaNet:
    """From normalized `[n_embd, n_tokens]` to what the layer adds to the residual stream."""

    v_heads_reordered = True  # so that V head j uses K head `j % n_k`, as the op does

    def __init__(self, weights: nn.Weights, index: int, n_embd: int) -> None:
        self.index = index
        n_taps = weights.size("ssm.conv_kernel")
        self.n_k = n_k = weights.size("ssm.group_count")
        self.n_v = n_v = weights.size("ssm.time_step_rank")
        self.k_dim = weights.size("ssm.state_size")
        inner = weights.size("ssm.inner_size")
        if n_v % n_k or inner % n_v:
            raise weights.error(f"{inner} values in {n_v} heads cannot share {n_k} key heads evenly")
        reordered = weights.flag("ssm.v_head_reordered", self.v_heads_reordered)
        if n_v > n_k and reordered != self.v_heads_reordered:
            stated = str(reordered).lower()
            raise weights.error(f"ssm.v_head_reordered = {stated} is not supported; convert the model again")
        self.v_dim = inner // n_v
        n_channels = 2 * n_k * self.k_dim + inner

        weights.split("attn_qkv_gate", attn_qkv=n_channels, attn_gate=inner)
        weights.split("ssm_beta_alpha", ssm_beta=n_v, ssm_alpha=n_v)
        self.attn_qkv = nn.Linear(weights, "attn_qkv", n_embd, n_channels)
        self.attn_gate = nn.Linear(weights, "attn_gate", n_embd, inner)
        self.ssm_beta = nn.Linear(weights, "ssm_beta", n_embd, n_v)
        self.ssm_alpha = nn.Linear(weights, "ssm_alpha", n_embd, n_v)
        self.ssm_a = weights.tensor("ssm_a", n_v)
        self.ssm_dt = weights.tensor("ssm_dt" if "ssm_dt" in weights else "ssm_dt.bias", n_v)  # the first is Ollama's
        self.ssm_conv1d = weights.tensor("ssm_conv1d.weight", n_taps, n_channels)
        self.ssm_norm = nn.RMSNorm(weights, "ssm_norm", self.v_dim)
        self.ssm_out = nn.Linear(weights, "ssm_out", inner, n_embd)
        self.layout = nn.StateLayout(sizes=((n_taps - 1) * n_channels, self.k_dim * inner))

    def shared_out(self, x: Tensor) -> Tensor:
        """Q or K `[k_dim, n_k, n_tokens]` as the delta rule takes it."""
        return x

    def __call__(self, h: Tensor, step: nn.Step) -> Tensor:
        i = self.index
        d = self.k_dim
        n_tokens = h.ne[1]
        cache = step.cache[self.index]
        qkv = gg.silu(nn.causal_conv(self.attn_qkv(h), self.ssm_conv1d, cache, part=0))

        def heads(start: int, dim: int, n: int) -> Tensor:
            return qkv.view_3d(dim, n, n_tokens, dim * qkv.nb[0], qkv.nb[1], start * qkv.nb[0])

        # Each head of Q and K gets a length of 1, and Q's is then divided by sqrt(d).
        q = step.tap("Qcur", gg.rms_norm(heads(0, d, self.n_k), 1e-6 / d) * (1 / d), i)
        k = step.tap("Kcur", gg.rms_norm(heads(d * self.n_k, d, self.n_k), 1e-6 / d) * d**-0.5, i)
        v = step.tap("Vcur", heads(2 * d * self.n_k, self.v_dim, self.n_v), i)
        log_decay = step.tap("delta_log_decay", gg.softplus(self.ssm_alpha(h) + self.ssm_dt) * self.ssm_a, i)
        beta = step.tap("delta_beta", gg.sigmoid(self.ssm_beta(h)), i)  # [n_v, n_tokens]
        y = nn.delta_rule(self.shared_out(q), self.shared_out(k), v, log_decay, beta, cache, part=1)
        y = y.reshape(self.v_dim, self.n_v, n_tokens)

        gate = gg.silu(nn.split_heads(self.attn_gate(h), self.n_v))
        y = step.tap("attn_heads", self.ssm_norm(y) * gate, i)
        return self.ssm_out(y.reshape(self.v_dim * self.n_v, n_tokens))


class Mixture:
    """Routed experts, and one that all tokens share, behind a gate of its own."""

    def __init__(self, weights: nn.Weights, n_embd: int) -> None:
        self.experts = nn.Experts(weights, n_embd, weights.size("expert_feed_forward_length"), normalize=True)
        n_shared = weights.size("expert_shared_feed_forward_length", weights.ne("ffn_up_shexp.weight")[1])
        self.shared = nn.FeedForward(weights, n_embd, n_shared, suffix="_shexp")
        self.shared_gate = nn.Linear(weights, "ffn_gate_inp_shexp", n_embd, 1)

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        return self.experts(x, step) + self.shared(x, step) * gg.sigmoid(self.shared_gate(x))


class Qwen35(nn.Transformer):
    """GGUF's `qwen35` and `qwen35moe`."""

    has_grid_positions = True
    has_next_block = True
    delta_net = DeltaNet

    def __init__(self, weights: nn.Weights) -> None:
        self.sections = qwen3vl.read_sections(weights, SECTIONS)
        super().__init__(weights)

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        mixer: DeltaNet | nn.SelfAttention
        usually_recurrent = (index + 1) % weights.size("full_attention_interval", 4) != 0
        is_in_head = "nextn.eh_proj.weight" in weights
        if weights.flag("attention.recurrent_layers", usually_recurrent) and not is_in_head:
            mixer = self.delta_net(weights, index, self.n_embd)
        else:
            mixer = nn.SelfAttention(weights, index, rope="neox", sections=self.sections, qk_norm=True, gated=True)
        ffn: Mixture | nn.FeedForward
        if "ffn_gate_inp.weight" in weights:
            ffn = Mixture(weights, self.n_embd)
        else:
            ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        return nn.Block(weights, index, mixer, ffn, ffn_norm="post_attention_norm")


class Checkpoint(nn.Checkpoint):
    """A checkpoint groups the V heads that share a K head. In GGUF, V head j uses K head `j % n_k`."""

    defaults = dict(
        vocab_size=248320, hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_attention_heads=16,
        num_key_value_heads=4, head_dim=256, max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=1e4,
        partial_rotary_factor=0.25, linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=16, linear_num_value_heads=32,
    )  # fmt: skip
    names = {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.out_proj": "ssm_out",
        "linear_attn.dt": "ssm_dt",
        "linear_attn.A_log": "ssm_a",
    }
    partial_rope = True
    blocks_beside_tower = "model.layers"  # AutoModelForCausalLM takes the text model out of such a checkpoint

    def keys(self) -> dict[str, Any]:
        config = self.config
        n_v = self.config.size("linear_num_value_heads")
        keys = super().keys() | {
            "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
            "ssm.state_size": config.size("linear_key_head_dim"),
            "ssm.group_count": config.size("linear_num_key_heads"),
            "ssm.time_step_rank": n_v,
            "ssm.inner_size": n_v * config.size("linear_value_head_dim"),
            "full_attention_interval": config.size("full_attention_interval", 4),
            "rope.dimension_sections": qwen3vl.translated_sections(self.rope, SECTIONS),
        }
        if recurrent := self.layers_of("linear_attention", "full_attention"):
            keys["attention.recurrent_layers"] = recurrent
        return keys

    def offset(self, name: str) -> float:
        adds_one = name.endswith("norm.weight") and ".ssm_norm." not in name
        return 1.0 if adds_one else 0.0

    def modules(self, layers: list[str]) -> list[str]:
        """Attention has an `attn_gate` too, which is a part of its `q_proj`."""
        return [name for name in super().modules(layers) if "ssm_out" in layers or "linear_attn" not in name]

    def convert(self, name: str, tensor: nn.StoredTensor) -> dict[str, nn.StoredTensor]:
        if name.endswith(".ssm_a"):
            tensor = tensor.mapped(lambda log: -np.exp(log))
        return super().convert(name, tensor)

    def row_order(self, name: str, n: int) -> nn.Order:
        module = name.split(".")[2] if name.startswith("blk.") else ""
        if module in ("attn_qkv", "ssm_conv1d", "attn_gate"):
            return self.v_heads_last(name, n, self.settings.size("ssm.inner_size"))
        if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return self.v_heads_last(name, n, self.settings.size("ssm.time_step_rank"))
        return None

    def column_order(self, name: str, n: int) -> nn.Order:
        return self.v_heads_last(name, n, self.settings.size("ssm.inner_size")) if ".ssm_out." in name else None

    def v_heads_last(self, name: str, n: int, n_values: int) -> nn.Order:
        """GGUF's order for `n` values, of which the last `n_values` belong to V's heads."""
        n_k = self.settings.size("ssm.group_count")
        n_v = self.settings.size("ssm.time_step_rank")
        if n_v % n_k or n_values % n_v or n < n_values:
            raise self.settings.error(f"the {n} values of {name} do not fit {n_v} value heads on {n_k} key heads")
        if n_v == n_k:
            return None
        order = np.arange(n)
        order[-n_values:] = order[-n_values:].reshape(n_k, n_v // n_k, -1).swapaxes(0, 1).reshape(-1)
        return order


class MoeCheckpoint(Checkpoint):
    """Has experts in every block."""

    defaults = Checkpoint.defaults | dict(
        hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2, moe_intermediate_size=512,
        shared_expert_intermediate_size=512, num_experts=256, num_experts_per_tok=8,
    )  # fmt: skip
    names = Checkpoint.names | {
        f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")
    }

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | self.expert_keys("num_experts")
        del keys["feed_forward_length"]
        keys["expert_feed_forward_length"] = self.config.size("moe_intermediate_size")
        keys["expert_shared_feed_forward_length"] = self.config.size("shared_expert_intermediate_size")
        return keys


register("qwen35", Qwen35, checkpoints={"qwen3_5": Checkpoint, "qwen3_5_text": Checkpoint})
register("qwen35moe", Qwen35, checkpoints={"qwen3_5_moe": MoeCheckpoint, "qwen3_5_moe_text": MoeCheckpoint})

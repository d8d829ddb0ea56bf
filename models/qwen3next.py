"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5-MoE without pictures, and with a delta net's heads in another order.

Both formats keep together the V heads that share a K head, so V head j uses K head `j // (n_v / n_k)`.
"""

from typing import Any

import numpy as np
import pyggml as gg
from pyggml import Tensor, nn

from . import qwen35, register


class DeltaNet(qwen35.DeltaNet):
    """`ssm_ba` holds, for each K head in turn, the betas and then the alphas of its V heads."""

    v_heads_reordered = False

    def __init__(self, weights: nn.Weights, index: int, n_embd: int) -> None:
        n_k = weights.size("ssm.group_count")
        n_sharing = weights.size("ssm.time_step_rank") // n_k
        weights.split("ssm_ba", groups=n_k, ssm_beta=n_sharing, ssm_alpha=n_sharing)
        super().__init__(weights, index, n_embd)

    def shared_out(self, x: Tensor) -> Tensor:
        """A copy for each V head. The weights cannot be reordered instead, since that would cut `ssm_out`'s blocks."""
        n_tokens = x.ne[2]
        apart = x.reshape(self.k_dim, 1, self.n_k, n_tokens)
        copies = gg.repeat_4d(apart, self.k_dim, self.n_v // self.n_k, self.n_k, n_tokens)
        return copies.reshape(self.k_dim, self.n_v, n_tokens)


class Qwen3Next(qwen35.Qwen35):
    """GGUF's `qwen3next`."""

    has_grid_positions = False
    delta_net = DeltaNet

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return super().assumed_by_llama_cpp(keys) | {"expert_weights_norm": True}


class Checkpoint(qwen35.MoeCheckpoint):
    """The weights show which blocks `mlp_only_layers` and `decoder_sparse_step` leave dense."""

    defaults = qwen35.MoeCheckpoint.defaults | dict(
        vocab_size=151936, intermediate_size=5632, num_hidden_layers=48, num_experts=512, num_experts_per_tok=10,
        norm_topk_prob=True,
    )  # fmt: skip
    names = qwen35.MoeCheckpoint.names | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}
    cut_up = {"ssm_in": ("attn_qkv", "attn_gate")}

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        del keys["rope.dimension_sections"]
        keys["feed_forward_length"] = self.config.size("intermediate_size")
        keys["expert_weights_norm"] = self.config.get("norm_topk_prob", bool, False)
        return keys

    def v_heads_last(self, name: str, n: int, n_values: int) -> nn.Order:
        """They stay as they are."""
        return None


def upgrade(files: nn.ModelFiles) -> nn.ModelFiles:
    """Checkpoints and the first GGUF files hold one `ssm_in`: for each K head in turn, its q, k, v and z."""
    settings = files.settings
    tensors = dict(files.tensors)
    for name in [name for name in tensors if name.endswith(".ssm_in.weight")]:
        n_k = settings.size("ssm.group_count")
        k_dim = settings.size("ssm.state_size")
        inner = settings.size("ssm.inner_size")
        fused = tensors.pop(name)
        n_rows = 2 * (n_k * k_dim + inner)
        if fused.ne[1:] != (n_rows,) or inner % n_k:
            raise settings.error(f"{name} has sizes {list(fused.ne)}, but the metadata implies {n_rows} rows")
        by_head = np.arange(n_rows).reshape(n_k, -1)
        ends = np.cumsum([k_dim, k_dim, inner // n_k])
        q, k, v, z = (rows.reshape(-1) for rows in np.split(by_head, ends, axis=1))
        tensors[name.replace("ssm_in", "attn_qkv")] = fused.take(np.concatenate([q, k, v]), 1)
        tensors[name.replace("ssm_in", "attn_gate")] = fused.take(z, 1)
    return files.changed({}, tensors)


register("qwen3next", Qwen3Next, checkpoints={"qwen3_next": Checkpoint}, upgrade=upgrade)

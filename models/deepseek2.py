"""DeepSeek V2, V2-Lite and V3, and GLM 4.7 Flash: multi-head latent attention (MLA), and routed and shared experts.

Every head's keys and values are linear in one small latent vector, so only that is cached, followed by a short key
that carries the position. The keys' matrix is moved onto the queries and the values' matrix onto the result. All heads
then attend to the one cached row, whose start is also the value: there is no V buffer.
"""

import math
from typing import Any

import numpy as np
import pyggml as gg
from pyggml import Tensor, nn

from . import llama, register

# GGUF's numbers for the router's function
SOFTMAX = 1
SIGMOID = 2


def cut(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Views of the first `n` values of each head, and of the rest."""
    return x[..., :n], x[..., n:]


def latent_norm(weights: nn.Weights, name: str, n: int) -> nn.RMSNorm:
    """In transformers these norms do not follow the model's epsilon."""
    norm = nn.RMSNorm(weights, name, n)
    norm.eps = 1e-6
    return norm


def each_head(matrices: Tensor, x: Tensor) -> Tensor:
    """Each head's own matrix, `[n_in, n_out, n_head]`, applied to `x` `[n_in, n_head, n_tokens]`."""
    return gg.mul_mat(matrices, x.permute(0, 2, 1)).permute(0, 2, 1)


class LatentAttention:
    """From normalized `[n_embd, n_tokens]` to what attention adds to the residual stream."""

    def __init__(self, weights: nn.Weights, index: int, n_embd: int) -> None:
        self.index = index
        self.n_head = n_head = weights.size("attention.head_count")
        self.rank = rank = weights.size("attention.kv_lora_rank")
        head_dim = weights.size("attention.key_length_mla")
        v_dim = weights.size("attention.value_length_mla")
        # With this key, YaRN's magnitude is applied to the whole of each score, not to the rotated part alone.
        multiplier = weights.setting("rope.scaling.yarn_log_multiplier", float, 0.0)
        self.rope = nn.Rope.read(weights, head_dim, yarn_magnitude=1.0 if multiplier else None)
        self.n_plain = head_dim - self.rope.n_dims  # the part of a head that is not rotated

        self.attn_q: list[nn.Linear | nn.RMSNorm]
        if "attn_q.weight" in weights:  # the Lite models
            self.attn_q = [nn.Linear(weights, "attn_q", n_embd, head_dim * n_head)]
        else:
            q_rank = weights.size("attention.q_lora_rank")
            self.attn_q = [
                nn.Linear(weights, "attn_q_a", n_embd, q_rank),
                latent_norm(weights, "attn_q_a_norm", q_rank),
                nn.Linear(weights, "attn_q_b", q_rank, head_dim * n_head),
            ]
        self.attn_kv_a_mqa = nn.Linear(weights, "attn_kv_a_mqa", n_embd, rank + self.rope.n_dims)
        self.attn_kv_a_norm = latent_norm(weights, "attn_kv_a_norm", rank)
        self.attn_k_b = weights.tensor("attn_k_b.weight", self.n_plain, rank, n_head)
        self.attn_v_b = weights.tensor("attn_v_b.weight", rank, v_dim, n_head)
        self.attn_output = nn.Linear(weights, "attn_output", v_dim * n_head, n_embd)

        self.scale = 1 / math.sqrt(head_dim)
        if self.rope.yarn_context:
            self.scale *= (1 + multiplier * math.log(self.rope.factor)) ** 2
        self.layout = nn.CacheLayout(
            n_head_kv=1, k_dim=rank + self.rope.n_dims, v_dim=rank, v_in_k=True, shift=self.shift
        )

    def shift(self, k: Tensor, deltas: Tensor) -> Tensor:
        """Moves cached rows to other positions, which the latent knows nothing of."""
        latent, k_rope = cut(k, self.rank)
        return gg.concat(latent, self.rope.shift(k_rope, deltas))

    def __call__(self, h: Tensor, step: nn.Step) -> Tensor:
        i = self.index
        q = h
        for layer in self.attn_q:
            q = layer(q)
        q_plain, q_rope = cut(nn.split_heads(q, self.n_head), self.n_plain)
        q = gg.concat(each_head(self.attn_k_b, q_plain), self.rope(q_rope, step.positions))  # [k_dim, n_head, n_tokens]

        latent, k_rope = cut(nn.split_heads(self.attn_kv_a_mqa(h), 1), self.rank)
        k = gg.concat(self.attn_kv_a_norm(latent), self.rope(k_rope, step.positions))  # [k_dim, 1, n_tokens]

        q = step.tap("Qcur", q, i)
        k = step.tap("Kcur", k, i)
        latents = nn.attention(q, k, None, step.cache[i], scale=self.scale, wanted_only=True)
        heads = each_head(self.attn_v_b, nn.split_heads(latents, self.n_head))  # [v_dim, n_head, n_tokens]
        heads = step.tap("attn_heads", heads.cont(), i)
        return self.attn_output(heads.reshape(heads.ne[0] * self.n_head, heads.ne[2]))


class DeepSeek2(nn.Transformer):
    """GGUF's `deepseek2`."""

    has_next_block = True

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        ffn: nn.FeedForward | nn.Mixture
        if "ffn_up.weight" in weights:  # as in the first few blocks
            ffn = nn.FeedForward(weights, self.n_embd, weights.size("feed_forward_length"))
        else:
            ffn = nn.Mixture(weights, self.n_embd)
        return nn.Block(weights, index, LatentAttention(weights, index, self.n_embd), ffn)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return super().assumed_by_llama_cpp(keys) | {"rope.scaling.attn_factor": 1.0}


class Checkpoint(nn.Checkpoint):
    """DeepSeek V2."""

    defaults = llama.Checkpoint.defaults | dict(
        vocab_size=102400, kv_lora_rank=512, q_lora_rank=1536, qk_nope_head_dim=128, qk_rope_head_dim=64,
        v_head_dim=128, first_k_dense_replace=0, n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407,
        routed_scaling_factor=1,
    )  # fmt: skip
    names = {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    }
    ordering = {"rope_interleave": True}

    def keys(self) -> dict[str, Any]:
        config = self.config
        config.require("moe_layer_freq", 1)
        rank = config.size("kv_lora_rank")
        n_rope = config.size("qk_rope_head_dim")
        keys = super().keys() | self.expert_keys("num_local_experts", "n_routed_experts")
        keys |= {
            "vocab_size": config.size("vocab_size"),
            "attention.head_count_kv": 1,  # all heads attend to the one latent
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + n_rope,
            "attention.value_length": rank,
            "attention.key_length_mla": config.size("qk_nope_head_dim") + n_rope,
            "attention.value_length_mla": config.size("v_head_dim"),
            "rope.dimension_count": n_rope,
            "leading_dense_block_count": config.get("first_k_dense_replace", int),
            "expert_shared_count": config.get("n_shared_experts", int, 0),
            "expert_feed_forward_length": config.size("moe_intermediate_size"),
            "expert_weights_scale": config.get("routed_scaling_factor", float),
            "expert_group_count": config.size("n_group", 1),
            "expert_group_used_count": config.size("topk_group", 1),
        }
        if dense := self.layers_of("dense", "sparse", "mlp_layer_types"):
            keys["leading_dense_block_count"] = [*dense, False].index(False)
        if "q_lora_rank" in config:
            keys["attention.q_lora_rank"] = config.size("q_lora_rank")
        if config.get("norm_topk_prob", bool, False):
            keys["expert_weights_norm"] = True
        is_yarn = keys.get("rope.scaling.type") == "yarn"
        all_dim = self.rope.get("mscale_all_dim", float, 0.0) if is_yarn else 0.0
        if all_dim:
            # With this key, attn_factor is the whole magnitude of the rotated part.
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * all_dim
            magnitude = keys.pop("rope.scaling.attn_factor", 1) * (1 + 0.1 * math.log(keys["rope.scaling.factor"]))
            if not math.isclose(magnitude, 1):
                keys["rope.scaling.attn_factor"] = magnitude
        return keys | self.routing()

    def routing(self) -> dict[str, Any]:
        """The keys for how experts are chosen."""
        self.config.require("scoring_func", "softmax")
        self.config.require("topk_method", "greedy", "group_limited_greedy")
        self.config.require("rope_interleave", True)
        keys = {"expert_gating_func": SOFTMAX}
        if self.config.get("topk_method", str, "greedy") == "greedy":
            keys |= {"expert_group_count": 1, "expert_group_used_count": 1}
        return keys

    def row_order(self, name: str, n: int) -> nn.Order:
        """Without `rope_interleave`, the rotated end of each head has its pairs half of it apart."""
        module = name.split(".")[-2]
        if module not in ("attn_q", "attn_q_b", "attn_kv_a_mqa") or self.config.get("rope_interleave", bool, True):
            return None
        size = n if module == "attn_kv_a_mqa" else self.settings.size("attention.key_length_mla")
        n_rope = self.settings.size("rope.dimension_count")
        if n % size or n_rope % 2 or n_rope > size:
            raise self.settings.error(f"{name} has {n} rows, which is not heads of {size} that end in {n_rope}")
        rows = np.arange(n).reshape(-1, size)
        halves = rows[:, -n_rope:].reshape(len(rows), 2, -1)
        rows[:, -n_rope:] = halves.swapaxes(1, 2).reshape(len(rows), -1)
        return rows.reshape(n)


class V3Checkpoint(Checkpoint):
    """Routes by sigmoid, even if its config does not say so."""

    defaults = Checkpoint.defaults | dict(
        vocab_size=129280, hidden_size=7168, intermediate_size=18432, num_hidden_layers=61, num_attention_heads=128,
        max_position_embeddings=4096, first_k_dense_replace=3, n_routed_experts=256, n_shared_experts=1,
        moe_intermediate_size=2048, routed_scaling_factor=2.5, n_group=8, topk_group=4, num_experts_per_tok=8,
        norm_topk_prob=True,
    )  # fmt: skip

    def routing(self) -> dict[str, Any]:
        self.config.require("scoring_func", "sigmoid")
        self.config.require("topk_method", "noaux_tc")
        return {"expert_gating_func": SIGMOID}


class GlmCheckpoint(V3Checkpoint):
    """GLM 4.7 Flash is DeepSeek V3 in other sizes."""

    defaults = V3Checkpoint.defaults | dict(
        vocab_size=154880, hidden_size=2048, intermediate_size=10240, num_hidden_layers=47, num_attention_heads=20,
        max_position_embeddings=202752, rms_norm_eps=1e-5, first_k_dense_replace=1, n_routed_experts=64,
        moe_intermediate_size=1536, routed_scaling_factor=1.8, n_group=1, topk_group=1, num_experts_per_tok=4,
        q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256, num_nextn_predict_layers=1,
    )  # fmt: skip
    partial_rope = True  # its config may say so of the whole head; qk_rope_head_dim decides


def upgrade(files: nn.ModelFiles) -> nn.ModelFiles:
    """Checkpoints and older GGUF files hold one `attn_kv_b`: for each head, K's rows and then V's."""
    old = files.settings
    tensors = dict(files.tensors)
    keys: dict[str, Any] = {}
    n_vocab = tensors["token_embd.weight"].ne[-1] if "token_embd.weight" in tensors else old.values.get("vocab_size")
    is_glm = old.values.get("block_count") in (47, 48) and n_vocab == 154880
    if is_glm and not old.values.get("expert_gating_func"):  # its first files do not say
        keys["expert_gating_func"] = SIGMOID
    for name in [name for name in tensors if name.endswith(".attn_kv_b.weight")]:
        rank = old.size("attention.kv_lora_rank")
        n_head = old.size("attention.head_count")
        n_rope = old.size("rope.dimension_count")
        suffix = "_mla" if "attention.key_length_mla" in old else ""
        n_key = old.size(f"attention.key_length{suffix}")
        n_value = old.size(f"attention.value_length{suffix}")
        kv_b = tensors.pop(name)
        n_plain = n_key - n_rope
        expected = (rank, n_head * (n_plain + n_value))
        if kv_b.ne != expected or n_plain <= 0:
            raise old.error(f"{name} has sizes {list(kv_b.ne)}, but the metadata implies {list(expected)}")
        heads = kv_b.reshaped(rank, n_plain + n_value, n_head)
        tensors[name.replace("kv_b", "k_b")] = heads.take(slice(n_plain), 1).transposed()
        tensors[name.replace("kv_b", "v_b")] = heads.take(slice(n_plain, None), 1)
        sizes = {"head_count_kv": 1, "key_length": rank + n_rope, "value_length": rank}
        sizes |= {"key_length_mla": n_key, "value_length_mla": n_value}
        keys |= {f"attention.{key}": n for key, n in sizes.items()}
    return files.changed(keys, tensors)


def from_ollama(files: nn.ModelFiles) -> nn.ModelFiles:
    """Ollama's GLM has an architecture of its own, in which the plain and the `_mla` lengths have changed places."""
    old = files.settings
    rank = old.size("attention.kv_lora_rank")
    n_rope = old.size("rope.dimension_count")
    sizes = {"head_count_kv": 1, "key_length": rank + n_rope, "value_length": rank}
    sizes |= {f"{part}_length_mla": old.size(f"attention.{part}_length") for part in ("key", "value")}
    keys = {f"attention.{key}": n for key, n in sizes.items()} | {"expert_gating_func": SIGMOID}
    return upgrade(files.renamed("deepseek2").changed(keys))


register("glm4moelite", DeepSeek2, upgrade=from_ollama)
register(
    "deepseek2",
    DeepSeek2,
    checkpoints={"deepseek_v2": Checkpoint, "deepseek_v3": V3Checkpoint, "glm4_moe_lite": GlmCheckpoint},
    upgrade=upgrade,
)

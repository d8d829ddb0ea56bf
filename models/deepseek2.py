"""DeepSeek V2, V2-Lite and V3: multi-head latent attention (MLA), and routed and shared experts.

Every head's keys and values are linear in one small latent vector, so only that is cached, followed by a short key
that carries the position. The keys' matrix is moved onto the queries and the values' matrix onto the result. All heads
then attend to the one cached row, whose start is also the value: there is no V buffer.
"""

import dataclasses
import math

import pyggml as gg
from pyggml import Tensor, nn


def cut(x: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Views of the first `n` values of each head, and of the rest."""
    (length, n_head, n_tokens, _), (element, head, token, _) = x.ne, x.nb
    return x.view_3d(n, n_head, n_tokens, head, token), x.view_3d(
        length - n, n_head, n_tokens, head, token, n * element
    )


def each_head(matrices: Tensor, x: Tensor) -> Tensor:
    """Each head's own matrix, `[n_in, n_out, n_head]`, applied to `x` `[n_in, n_head, n_tokens]`."""
    return gg.mul_mat(matrices, x.permute(0, 2, 1)).permute(0, 2, 1)


class LatentAttention:
    """From normalized `[n_embd, n_tokens]` to what attention adds to the residual stream."""

    def __init__(self, weights: nn.Weights, index: int, n_embd: int) -> None:
        self.index = index
        self.n_head = n_head = weights.size("attention.head_count")
        self.rank = rank = weights.size("attention.kv_lora_rank")
        head_dim, v_dim = weights.size("attention.key_length_mla"), weights.size("attention.value_length_mla")
        self.rope = nn.Rope.read(weights, head_dim)
        self.n_plain = head_dim - self.rope.n_dims  # the part of a head that is not rotated

        self.attn_q: list[nn.Linear | nn.RMSNorm]
        if "attn_q.weight" in weights:  # the Lite models
            self.attn_q = [nn.Linear(weights, "attn_q", n_embd, head_dim * n_head)]
        else:
            q_rank = weights.size("attention.q_lora_rank")
            self.attn_q = [
                nn.Linear(weights, "attn_q_a", n_embd, q_rank),
                nn.RMSNorm(weights, "attn_q_a_norm", q_rank),
                nn.Linear(weights, "attn_q_b", q_rank, head_dim * n_head),
            ]
        self.attn_kv_a_mqa = nn.Linear(weights, "attn_kv_a_mqa", n_embd, rank + self.rope.n_dims)
        self.attn_kv_a_norm = nn.RMSNorm(weights, "attn_kv_a_norm", rank)
        self.attn_k_b = weights.tensor("attn_k_b.weight", self.n_plain, rank, n_head)
        self.attn_v_b = weights.tensor("attn_v_b.weight", rank, v_dim, n_head)
        self.attn_output = nn.Linear(weights, "attn_output", v_dim * n_head, n_embd)

        # DeepSeek applies YaRN's magnitude to the whole of each score, not to the rotated part alone.
        self.scale = 1 / math.sqrt(head_dim)
        multiplier = weights.setting("rope.scaling.yarn_log_multiplier", float, 0.0)
        if multiplier and self.rope.yarn_context:
            self.scale *= (1 + multiplier * math.log(self.rope.factor)) ** 2
            self.rope = dataclasses.replace(
                self.rope, magnitude=weights.setting("rope.scaling.attn_factor", float, 1.0)
            )
        self.layout = nn.CacheLayout(
            n_head_kv=1, k_dim=rank + self.rope.n_dims, v_dim=rank, v_in_k=True, shift=self.shift
        )

    def shift(self, k: Tensor, deltas: Tensor) -> Tensor:
        """Moves cached rows to other positions, which the latent knows nothing of."""
        latent, k_rope = cut(k, self.rank)
        return gg.concat(latent, self.rope.shift(k_rope, deltas))

    def __call__(self, h: Tensor, step: nn.Step) -> Tensor:
        i, q = self.index, h
        for layer in self.attn_q:
            q = layer(q)
        q_plain, q_rope = cut(nn.split_heads(q, self.n_head), self.n_plain)
        q = gg.concat(each_head(self.attn_k_b, q_plain), self.rope(q_rope, step.positions))  # [k_dim, n_head, n_tokens]

        latent, k_rope = cut(nn.split_heads(self.attn_kv_a_mqa(h), 1), self.rank)
        k = gg.concat(self.attn_kv_a_norm(latent), self.rope(k_rope, step.positions))  # [k_dim, 1, n_tokens]

        q, k = step.tap("Qcur", q, i), step.tap("Kcur", k, i)
        latents = nn.attention(q, k, None, step.cache[i], scale=self.scale, wanted_only=True)
        heads = each_head(self.attn_v_b, nn.split_heads(latents, self.n_head))  # [v_dim, n_head, n_tokens]
        return self.attn_output(gg.cont_2d(heads, heads.ne[0] * self.n_head, heads.ne[2]))


class Block:
    """Latent attention, then a plain feed-forward layer in the first few blocks and experts in the rest."""

    def __init__(self, weights: nn.Weights, index: int) -> None:
        self.index, n_embd = index, weights.size("embedding_length")
        self.attn_norm = nn.RMSNorm(weights, "attn_norm", n_embd)
        self.attention = LatentAttention(weights, index, n_embd)
        self.layout = self.attention.layout
        self.ffn_norm = nn.RMSNorm(weights, "ffn_norm", n_embd)
        self.ffn: nn.FeedForward | nn.Experts
        self.shared_experts = None
        if index < weights.setting("leading_dense_block_count", int, 0):
            self.ffn = nn.FeedForward(weights, n_embd, weights.size("feed_forward_length"))
        else:
            n_hidden = weights.size("expert_feed_forward_length")
            self.ffn = nn.Experts(weights, n_embd, n_hidden)
            if n_shared := weights.setting("expert_shared_count", int, 0):
                self.shared_experts = nn.FeedForward(weights, n_embd, n_hidden * n_shared, suffix="_shexp")

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        i = self.index
        h = step.tap("attn_norm", self.attn_norm(x), i)
        x = step.tap("ffn_inp", step.wanted_rows(x, i) + step.tap("attn_out", self.attention(h, step), i), i)
        h = step.tap("ffn_norm", self.ffn_norm(x), i)
        y = self.ffn(h) if self.shared_experts is None else self.ffn(h) + self.shared_experts(h)
        return x + step.tap("ffn_out", y, i)


class DeepSeek2(nn.Transformer):
    """GGUF's `deepseek2`."""

    def block(self, weights: nn.Weights, index: int) -> Block:
        return Block(weights, index)

"""Llama 2 and 3, Mistral and SmolLM: the plain transformer that the other files vary."""

import pyggml as gg
from pyggml import Tensor, nn


class Block:
    """Grouped-query attention with rotary positions, then a gated feed-forward layer, each after an RMS norm."""

    neox = False  # the converter reorders Q and K so that rope's pairs are neighbours
    activation = staticmethod(gg.silu)

    def __init__(self, weights: nn.Weights, index: int) -> None:
        self.index = index
        self.n_embd = n_embd = weights.size("embedding_length")
        self.n_head = weights.size("attention.head_count")
        self.n_head_kv = weights.size("attention.head_count_kv", self.n_head)
        if self.n_head % self.n_head_kv:
            raise weights.error(f"{self.n_head} heads cannot share {self.n_head_kv} key and value heads evenly")
        if weights.setting("expert_count", int, 0):
            raise weights.error("this architecture is supported only without experts (expert_count)")
        self.head_dim = weights.size("attention.key_length", n_embd // self.n_head)
        v_dim = weights.size("attention.value_length", n_embd // self.n_head)

        self.attn_norm = nn.RMSNorm(weights, "attn_norm", n_embd)
        self.attn_q = nn.Linear(weights, "attn_q", n_embd, self.head_dim * self.n_head)
        self.attn_k = nn.Linear(weights, "attn_k", n_embd, self.head_dim * self.n_head_kv)
        self.attn_v = nn.Linear(weights, "attn_v", n_embd, v_dim * self.n_head_kv)
        self.attn_output = nn.Linear(weights, "attn_output", v_dim * self.n_head, n_embd)
        self.ffn_norm = nn.RMSNorm(weights, "ffn_norm", n_embd)
        self.ffn = nn.FeedForward(weights, n_embd, weights.size("feed_forward_length"), activation=self.activation)

        self.scale = weights.setting("attention.scale", float, 0.0) or self.default_scale(weights)
        self.softcap = 0.0
        window = self.read_window(weights)
        self.rope = self.read_rope(weights, window)
        self.layout = nn.CacheLayout(
            n_head_kv=self.n_head_kv, k_dim=self.head_dim, v_dim=v_dim, window=window, shift=self.rope.shift
        )

    def default_scale(self, weights: nn.Weights) -> float:
        """What attention scores are multiplied by, unless the file says."""
        return float(self.head_dim**-0.5)

    def read_window(self, weights: nn.Weights) -> int | None:
        """How many positions a token sees. The first Mistral has a window in every block."""
        return weights.window(self.index)

    def read_rope(self, weights: nn.Weights, window: int | None) -> nn.Rope:
        """This block's rotation."""
        return nn.Rope.read(weights, self.head_dim, neox=self.neox)

    def queries_and_keys(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Q `[head_dim, n_head, n_tokens]` and K `[head_dim, n_head_kv, n_tokens]`, before their rotation."""
        return nn.split_heads(self.attn_q(h), self.n_head), nn.split_heads(self.attn_k(h), self.n_head_kv)

    def attend(self, x: Tensor, step: nn.Step) -> Tensor:
        """What attention adds to the residual stream `x` `[n_embd, n_tokens]`."""
        i = self.index
        h = step.tap("attn_norm", self.attn_norm(x), i)
        q, k = self.queries_and_keys(h)
        q = step.tap("Qcur", self.rope(q, step.positions), i)
        k = step.tap("Kcur", self.rope(k, step.positions), i)
        v = step.tap("Vcur", nn.split_heads(self.attn_v(h), self.n_head_kv), i)
        heads = nn.attention(q, k, v, step.cache[i], scale=self.scale, softcap=self.softcap, wanted_only=True)
        return step.tap("attn_out", self.attn_output(heads), i)

    def feed_forward(self, x: Tensor, step: nn.Step) -> Tensor:
        """What the feed-forward layer adds to the residual stream."""
        h = step.tap("ffn_norm", self.ffn_norm(x), self.index)
        return step.tap("ffn_out", self.ffn(h), self.index)

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        x = step.tap("ffn_inp", step.wanted_rows(x, self.index) + self.attend(x, step), self.index)
        return x + self.feed_forward(x, step)


class Llama(nn.Transformer):
    """GGUF's `llama`."""

    def block(self, weights: nn.Weights, index: int) -> Block:
        return Block(weights, index)

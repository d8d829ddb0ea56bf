"""Grouped-query attention with its projections, in the forms that the families share."""

from __future__ import annotations

from typing import Literal

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.kv.layouts import CacheLayout, SharedLayout
from pyggml.nn.attention import attention, split_heads
from pyggml.nn.layers import Linear, RMSNorm
from pyggml.nn.rope import Rope
from pyggml.nn.step import Step
from pyggml.nn.weights import Weights


class SelfAttention:
    """From normalized `[n_embd, n_tokens]` to what attention adds to the residual stream.

    Sizes come from the `attention.*` settings. The projections may be separate or one `attn_qkv`, and have biases.

    - `rope` is a `Rope`, None, or the pairs of the file's own rotation: "adjacent" or "neox".
      With `sections`, as in `Rope`, a picture's tokens also turn by their row and column.
    - `qk_norm` normalizes each head's query and key before they turn, and `sinks` reads `attn_sinks`.
    - With `gated`, each head's query is followed by a gate, whose sigmoid multiplies that head's result.
      With `head_gates`, such a gate is one value for each head, from a layer `attn_gate` of its own.
    - With `v_from_k`, K's projection also gives V. With a `source`, K and V are those that this earlier block cached.
    - `scale` serves if the file states none, and defaults to `head_dim ** -0.5`.
    """

    def __init__(
        self,
        weights: Weights,
        index: int,
        *,
        rope: Rope | Literal["adjacent", "neox"] | None,
        sections: tuple[int, ...] = (),
        window: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        softcap: float = 0.0,
        qk_norm: bool = False,
        sinks: bool = False,
        gated: bool = False,
        head_gates: bool = False,
        v_from_k: bool = False,
        source: int | None = None,
    ) -> None:
        self.index = index
        self.softcap = softcap
        self.qk_norm = qk_norm
        self.gated = gated
        self.head_gates = head_gates
        self.n_embd = n_embd = weights.size("embedding_length")
        self.n_head = n_head = weights.size("attention.head_count")
        self.n_head_kv = n_head_kv = weights.size("attention.head_count_kv", n_head)
        if n_head % n_head_kv:
            raise weights.error(f"{n_head} heads cannot share {n_head_kv} key and value heads evenly")
        self.head_dim = k_dim = head_dim or weights.size("attention.key_length", n_embd // n_head)
        v_dim = head_dim or weights.size("attention.value_length", n_embd // n_head)
        self.scale = weights.setting("attention.scale", float, 0.0) or scale or k_dim**-0.5
        if isinstance(rope, str):
            rope = Rope.read(weights, k_dim, neox=rope == "neox", sections=sections)
        self.rope = rope

        n_q = k_dim * n_head
        n_k = k_dim * n_head_kv
        n_v = v_dim * n_head_kv
        n_gate = v_dim * n_head if gated else 0
        weights.split("attn_qkv", attn_q=n_q + n_gate, attn_k=n_k, attn_v=n_v)
        if gated:
            weights.split("attn_q", groups=n_head, attn_q=k_dim, attn_gate=v_dim)
            self.attn_gate = Linear(weights, "attn_gate", n_embd, n_gate)
        elif head_gates:
            self.attn_gate = Linear(weights, "attn_gate", n_embd, n_head)
        self.attn_q = Linear(weights, "attn_q", n_embd, n_q)
        self.attn_output = Linear(weights, "attn_output", v_dim * n_head, n_embd)
        self.attn_sinks = weights.tensor("attn_sinks.weight", n_head) if sinks else None
        if qk_norm:
            self.attn_q_norm = RMSNorm(weights, "attn_q_norm", k_dim)

        self.layout: CacheLayout | SharedLayout
        if source is not None:
            weights.ignore(*(f"attn_{name}.{kind}" for name in ("k", "v", "k_norm") for kind in ("weight", "bias")))
            self.layout = SharedLayout(source=source)
            return
        self.attn_k = Linear(weights, "attn_k", n_embd, n_k)
        self.attn_v = self.attn_k if v_from_k else Linear(weights, "attn_v", n_embd, n_v)
        if qk_norm:
            self.attn_k_norm = RMSNorm(weights, "attn_k_norm", k_dim)
        shift = self.rope.shift if self.rope else None
        self.layout = CacheLayout(n_head_kv=n_head_kv, k_dim=k_dim, v_dim=v_dim, window=window, shift=shift)

    def queries(self, h: Tensor) -> Tensor:
        """Q `[head_dim, n_head, n_tokens]`, before its rotation."""
        q = split_heads(self.attn_q(h), self.n_head)
        return self.attn_q_norm(q) if self.qk_norm else q

    def keys(self, h: Tensor) -> Tensor:
        """K `[head_dim, n_head_kv, n_tokens]`, before its rotation."""
        k = split_heads(self.attn_k(h), self.n_head_kv)
        return self.attn_k_norm(k) if self.qk_norm else k

    def values(self, h: Tensor) -> Tensor:
        """V `[v_dim, n_head_kv, n_tokens]`."""
        return split_heads(self.attn_v(h), self.n_head_kv)

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """Q or K after the rotation, if there is one."""
        return self.rope(x, positions) if self.rope else x

    def __call__(self, h: Tensor, step: Step) -> Tensor:
        i = self.index
        positions = step.positions
        if self.rope and self.rope.sections and step.grid is not None:
            positions = step.grid
        q = step.tap("Qcur", self.turned(self.queries(h), positions), i)
        k = v = None
        if isinstance(self.layout, CacheLayout):
            k = step.tap("Kcur", self.turned(self.keys(h), positions), i)
            v = step.tap("Vcur", self.values(h), i)
        y = attention(
            q, k, v, step.cache[i], scale=self.scale, softcap=self.softcap, sinks=self.attn_sinks, wanted_only=True
        )
        if self.gated:
            gate = self.attn_gate(step.wanted_rows(h, i))
            y = y * ops.sigmoid(gate)
        heads = split_heads(y, self.n_head)
        if self.head_gates:
            gate = self.attn_gate(step.wanted_rows(h, i))
            heads = heads * split_heads(ops.sigmoid(gate), self.n_head)
        heads = step.tap("attn_heads", heads, i)
        return self.attn_output(heads.reshape(*y.ne))

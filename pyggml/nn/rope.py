"""Rotary positions, with a model's own scaling."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.nn.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Turns the first `n_dims` values of each head by its position. `neox` pairs values half of that apart.

    `factor` stretches the positions: evenly, or by YaRN if `yarn_context` (the length in training) is set. `divisors`
    slow each frequency down (Llama 3). The turned values are multiplied by `magnitude`. With `truncate`, the ends of
    YaRN's ramp are rounded outward.
    """

    n_dims: int
    neox: bool = False
    base: float = 10000.0
    factor: float = 1.0
    yarn_context: int = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    magnitude: float = 1.0
    divisors: Tensor | None = None
    truncate: bool = True

    @classmethod
    def read(cls, weights: Weights, head_dim: int, *, neox: bool = False, truncate: bool = True) -> Rope:
        """The rotation that a model's `rope.*` settings describe. `truncate` holds unless they say."""
        n_dims, base = weights.size("rope.dimension_count", head_dim), weights.setting("rope.freq_base", float, 1e4)
        kind = weights.setting("rope.scaling.type", str, "linear")
        factor = weights.setting("rope.scaling.factor", float, weights.setting("rope.scale_linear", float, 1.0)) or 1.0
        betas = [weights.setting(f"rope.scaling.yarn_beta_{k}", float, v) for k, v in (("fast", 32.0), ("slow", 1.0))]
        if kind not in ("none", "linear", "yarn"):
            raise weights.error(f"rope.scaling.type = {kind!r:.40} is not supported; linear and yarn are")
        if n_dims % 2 or n_dims > head_dim:
            raise weights.error(f"rope.dimension_count = {n_dims} must be even, and fit in a head of {head_dim}")
        if base <= 1 or not all(betas):
            raise weights.error(f"rope.freq_base = {base} must be above 1, and YaRN's betas {betas} above 0")
        yarn_context, magnitude = 0, weights.setting("rope.scaling.attn_factor", float, 1.0)
        if kind == "yarn":
            if factor < 1:
                raise weights.error(f"rope.scaling.factor = {factor} must be at least 1 for YaRN")
            yarn_context = weights.size("rope.scaling.original_context_length", weights.size("context_length"))
            magnitude *= 1 + 0.1 * math.log(factor)
        return cls(
            n_dims=n_dims,
            neox=neox,
            base=base,
            factor=1.0 if kind == "none" else factor,
            yarn_context=yarn_context,
            beta_fast=betas[0],
            beta_slow=betas[1],
            magnitude=magnitude,
            divisors=weights.optional("rope_freqs.weight", n_dims // 2),
            truncate=weights.setting("rope.scaling.yarn_truncate", bool, truncate),
        )

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turns `x` `[head_dim, n_head, n_tokens]` to `positions` `[n_tokens]`."""
        return self._turn(x, positions, self.magnitude)

    def shift(self, k: Tensor, deltas: Tensor) -> Tensor:
        """Turns keys further, by `deltas` positions. They already have their magnitude."""
        return self._turn(k, deltas, 1.0)

    def _turn(self, x: Tensor, positions: Tensor, magnitude: float) -> Tensor:
        if self.yarn_context:
            magnitude /= 1 + 0.1 * math.log(self.factor)  # which the op applies by itself
        return ops.rope_ext(
            x,
            positions,
            self.divisors,
            self.n_dims,
            ops.ROPE_TYPE_NEOX if self.neox else ops.ROPE_TYPE_NORMAL,
            n_ctx_orig=self.yarn_context,
            freq_base=self.base,
            freq_scale=1 / self.factor,
            ext_factor=1.0 if self.yarn_context else 0.0,
            attn_factor=magnitude,
            beta_fast=self.beta_fast,
            beta_slow=self.beta_slow,
            truncate=self.truncate,
        )

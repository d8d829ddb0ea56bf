"""Rotary positions, with a model's own scaling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.nn.weights import Weights

_UNSET = -1  # a yarn_ext_factor in a model that llama.cpp saved from memory, beside a yarn_attn_factor of 1


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Turns the first `n_dims` values of each head by its position. `neox` pairs values half of that apart.

    `factor` stretches the positions: evenly, or by YaRN if `yarn_context` (the length in training) is set. `divisors`
    slow each frequency down (Llama 3). The turned values are multiplied by `magnitude`. With `truncate`, the ends of
    YaRN's ramp are rounded outward.

    With `sections` (M-RoPE), a token may have a time, a row and a column. These take turns over NeoX's pairs, the row
    `sections[1]` times and the column `sections[2]` times. All other pairs follow the time.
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
    sections: tuple[int, ...] = ()

    @classmethod
    def read(
        cls,
        weights: Weights,
        head_dim: int,
        *,
        neox: bool = False,
        truncate: bool = True,
        yarn_magnitude: float | None = None,
        sections: tuple[int, ...] = (),
    ) -> Rope:
        """The rotation that a model's `rope.*` settings describe.

        `truncate` holds unless they say, and so does `yarn_magnitude`, in place of YaRN's own.
        """
        n_dims = weights.size("rope.dimension_count", head_dim)
        base = weights.setting("rope.freq_base", float, 1e4)
        kind = weights.setting("rope.scaling.type", str, "linear")
        older_factor = weights.setting("rope.scale_linear", float, 1.0)
        factor = weights.setting("rope.scaling.factor", float, older_factor) or 1.0
        beta_fast = weights.setting("rope.scaling.yarn_beta_fast", float, 32.0)
        beta_slow = weights.setting("rope.scaling.yarn_beta_slow", float, 1.0)
        betas = [beta_fast, beta_slow]
        if kind not in ("none", "linear", "yarn"):
            raise weights.error(f"rope.scaling.type = {kind!r:.40} is not supported; linear and yarn are")
        if n_dims % 2 or n_dims > head_dim:
            raise weights.error(f"rope.dimension_count = {n_dims} must be even, and fit in a head of {head_dim}")
        if base <= 1 or not all(betas):
            raise weights.error(f"rope.freq_base = {base} must be above 1, and YaRN's betas {betas} above 0")
        yarn_context = 0
        magnitude = weights.setting("rope.scaling.attn_factor", float, 1.0)
        if kind == "yarn":
            if factor < 1:
                raise weights.error(f"rope.scaling.factor = {factor} must be at least 1 for YaRN")
            yarn_context = weights.size("rope.scaling.original_context_length", weights.size("context_length"))
            magnitude *= _stated_magnitude(weights, factor) or yarn_magnitude or _usual_magnitude(weights, factor)
        return cls(
            n_dims=n_dims,
            neox=neox,
            base=base,
            factor=1.0 if kind == "none" else factor,
            yarn_context=yarn_context,
            beta_fast=beta_fast,
            beta_slow=beta_slow,
            magnitude=magnitude,
            divisors=weights.optional("rope_freqs.weight", n_dims // 2),
            truncate=weights.setting("rope.scaling.yarn_truncate", bool, truncate),
            sections=sections,
        )

    @classmethod
    def read_local(cls, weights: Weights, head_dim: int, *, neox: bool = False) -> Rope:
        """The rotation of a window layer that has one of its own: of the whole head, and never scaled."""
        base = weights.setting("rope.freq_base_swa", float, weights.setting("rope.freq_base", float, 1e4))
        if head_dim % 2 or base <= 1:
            raise weights.error(f"rope.freq_base_swa = {base} must be above 1, and a head of {head_dim} must be even")
        return cls(n_dims=head_dim, neox=neox, base=base)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turns `x` `[head_dim, n_head, n_tokens]` to `positions` `[n_tokens]`, or with `sections` to a `step.grid`."""
        return self._turn(x, positions, self.magnitude)

    def shift(self, k: Tensor, deltas: Tensor) -> Tensor:
        """Turns keys further, by `deltas` positions. They already have their magnitude."""
        return self._turn(k, deltas, 1.0)

    def _turn(self, x: Tensor, positions: Tensor, magnitude: float) -> Tensor:
        if self.yarn_context:
            magnitude /= _yarns_own_magnitude(self.factor)  # which the op applies by itself
        n_tokens = x.ne[2]
        if self.sections and positions.ne[0] == 4 * n_tokens:
            # The op gives the pairs that are left over to the fourth run, and transformers gives them to the time.
            positions = ops.concat(positions.view_1d(3 * n_tokens), positions.view_1d(n_tokens))
            rope = partial(ops.rope_multi, sections=self._sections_of_all_pairs(), mode=ops.ROPE_TYPE_IMROPE)
        else:
            rope = partial(ops.rope_ext, mode=ops.ROPE_TYPE_NEOX if self.neox else ops.ROPE_TYPE_NORMAL)
        return rope(
            x,
            positions,
            self.divisors,
            self.n_dims,
            n_ctx_orig=self.yarn_context,
            freq_base=self.base,
            freq_scale=1 / self.factor,
            ext_factor=1.0 if self.yarn_context else 0.0,
            attn_factor=magnitude,
            beta_fast=self.beta_fast,
            beta_slow=self.beta_slow,
            truncate=self.truncate,
        )

    def _sections_of_all_pairs(self) -> tuple[int, ...]:
        """Sections that add up to the number of pairs, since the op would start again after fewer."""
        n_pairs = self.n_dims // 2
        n_by_row = min(self.sections[1], len(range(1, n_pairs, 3)))
        n_by_column = min(self.sections[2], len(range(2, n_pairs, 3)))
        return n_pairs - n_by_row - n_by_column, n_by_row, n_by_column, 0


def _yarns_own_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(factor)


def _stated_magnitude(weights: Weights, factor: float) -> float | None:
    """The checkpoint's `attention_factor`, which llama.cpp's converter stores as `yarn_attn_factor`, if it had one."""
    extrapolation = weights.unchecked("rope.scaling.yarn_ext_factor")
    if extrapolation not in (None, 1, _UNSET):
        raise weights.error(f"rope.scaling.yarn_ext_factor = {extrapolation!r:.40} is not supported; only 1 is")
    stated = weights.setting("rope.scaling.yarn_attn_factor", float, 0.0)
    if extrapolation == _UNSET and stated == 1:
        return None
    # The converter fills the same key from `attn_factor`, which transformers does not read. That one multiplies YaRN's
    # own magnitude in other engines, and a config has it to cancel that: 0.878 for a factor of 4.
    if math.isclose(stated * _yarns_own_magnitude(factor), 1, rel_tol=1e-5):
        return None
    return stated or None


def _usual_magnitude(weights: Weights, factor: float) -> float:
    """YaRN's own. Mistral's files turn it off with a `yarn_log_multiplier` of 1, which is their `mscale_all_dim`."""
    multiplier = weights.setting("rope.scaling.yarn_log_multiplier", float, 0.0)
    if multiplier not in (0, 1):
        raise weights.error(
            f"rope.scaling.yarn_log_multiplier = {multiplier:g} is not supported in this architecture, since the file "
            "lacks the mscale that goes with it; load the checkpoint, or convert it with pyggml"
        )
    return 1.0 if multiplier else _yarns_own_magnitude(factor)

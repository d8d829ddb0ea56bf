"""A mixture of experts: each token passes through the few feed-forward layers that a router picks for it."""

from __future__ import annotations

import math
from collections.abc import Callable

from pyggml.graph import ops
from pyggml.graph.ops.rows import mix_rows
from pyggml.graph.tensor import Tensor
from pyggml.nn.layers import FeedForward, Linear, tap
from pyggml.nn.step import Step
from pyggml.nn.weights import Weights

# GGUF's numbers for the gating function
_SOFTMAX = 1
_SIGMOID = 2


class Experts:
    """`[n_embd, n]` to the same, by the router `ffn_gate_inp`, the `ffn_*_exps` weights and the `expert_*` settings.

    `glu(gate, up)` is the activation. With `normalize`, a token's shares sum to 1, unless the file says otherwise.
    So too, `sigmoid` scores each expert by itself, in place of a softmax over all.

    Given an `activation`, the experts have no gate, as in `MLP`. Given `n_latent`, they take and give rows of that
    width, and only the router, which is called `routed_by` other rows, reads `n_embd`.
    """

    def __init__(
        self,
        weights: Weights,
        n_embd: int,
        n_hidden: int,
        *,
        normalize: bool = False,
        sigmoid: bool = False,
        glu: Callable[[Tensor, Tensor], Tensor] = ops.swiglu_split,
        activation: Callable[[Tensor], Tensor] | None = None,
        n_latent: int = 0,
    ) -> None:
        self.index = weights.index
        self.glu = glu
        self.activation = activation
        self.n_expert = weights.size("expert_count")
        self.n_used = weights.size("expert_used_count")
        self.n_groups = weights.setting("expert_group_count", int, 1) or 1
        self.n_groups_used = weights.size("expert_group_used_count") if self.n_groups > 1 else 1
        self.gating = weights.setting("expert_gating_func", int, 0) or (_SIGMOID if sigmoid else _SOFTMAX)
        self.normalize = weights.setting("expert_weights_norm", bool, normalize)
        self.scale = weights.setting("expert_weights_scale", float, 1.0) or 1.0
        if self.gating not in (_SOFTMAX, _SIGMOID):
            raise weights.error(f"expert_gating_func = {self.gating} is not supported; softmax (1) and sigmoid (2) are")
        group, rest = divmod(self.n_expert, self.n_groups)
        if rest or self.n_groups_used > self.n_groups or self.n_used > group * self.n_groups_used:
            raise weights.error(
                f"cannot pick {self.n_used} of {self.n_expert} experts "
                f"from {self.n_groups_used} of {self.n_groups} groups"
            )

        self.router = Linear(weights, "ffn_gate_inp", n_embd, self.n_expert)
        self.choice_bias = weights.optional("exp_probs_b.bias", self.n_expert)
        width = n_latent or n_embd
        inward = (width, n_hidden, self.n_expert)
        outward = (n_hidden, width, self.n_expert)
        sizes = {"up": inward, "down": outward}
        self.gate_up = None
        if not activation:
            sizes["gate"] = inward
            self.gate_up = weights.optional("ffn_gate_up_exps.weight", width, 2 * n_hidden, self.n_expert)
        apart = sizes if self.gate_up is None else {"down": outward}
        self.matrices = {p: weights.tensor(f"ffn_{p}_exps.weight", *ne, adapted=False) for p, ne in apart.items()}
        self.biases = {part: weights.optional(f"ffn_{part}_exps.bias", *ne[1:]) for part, ne in sizes.items()}
        self.lora = {part: weights.factors(f"ffn_{part}_exps.weight", *ne) for part, ne in sizes.items()}
        self.down_scale = weights.optional("ffn_down_exps.scale", self.n_expert)

    def route(self, x: Tensor, step: Step | None = None) -> tuple[Tensor, Tensor]:
        """The experts that each token of `x` goes to, I32 `[n_used, n_tokens]`, and their shares of its result."""
        logits = tap(step, self.router(x), "ffn_moe_logits", self.index)  # [n_expert, n_tokens]
        scores = ops.soft_max(logits) if self.gating == _SOFTMAX else ops.sigmoid(logits)
        biased = scores if self.choice_bias is None else scores + self.choice_bias
        chosen = tap(step, self._choose(biased), "ffn_moe_topk", self.index)
        shares = _pick(scores, chosen)
        if self.normalize:
            shares = shares / (ops.sum_rows(shares) + 1e-20)
        if self.scale != 1:
            shares = shares * self.scale
        if self.down_scale is not None:
            each = ops.get_rows(self.down_scale.reshape(1, self.n_expert), chosen.reshape(chosen.nelements))
            shares = shares * each.reshape(*chosen.ne)
        return chosen, tap(step, shares, "ffn_moe_weights", self.index)

    def __call__(self, x: Tensor, step: Step | None = None, *, routed_by: Tensor | None = None) -> Tensor:
        n_embd, n_tokens = x.ne[:2]
        chosen, shares = self.route(x if routed_by is None else routed_by, step)

        def finished(part: str, inputs: Tensor, y: Tensor) -> Tensor:
            """The product `y`, with that part's bias and adapter."""
            if lora := self.lora[part]:
                a, b = lora
                y = y + ops.mul_mat_id(b, ops.mul_mat_id(a, inputs, chosen), chosen)
            bias = self.biases[part]
            return y if bias is None else ops.add_id(y, bias, chosen)

        def product(part: str, inputs: Tensor) -> Tensor:
            return finished(part, inputs, ops.mul_mat_id(self.matrices[part], inputs, chosen))

        x = x.reshape(n_embd, 1, n_tokens)
        if self.activation:
            hidden = self.activation(product("up", x))
        elif self.gate_up is None:
            hidden = self.glu(product("gate", x), product("up", x))
        else:
            both = ops.mul_mat_id(self.gate_up, x, chosen)
            n_hidden = both.ne[0] // 2
            gate = finished("gate", x, both[..., :n_hidden])
            up = finished("up", x, both[..., n_hidden:])
            hidden = self.glu(gate, up)
        hidden = tap(step, hidden, "ffn_moe_neurons", self.index)  # [n_hidden, n_used, n_tokens]
        outputs = product("down", hidden)  # [n_embd, n_used, n_tokens]
        return mix_rows(outputs, shares)

    def _choose(self, scores: Tensor) -> Tensor:
        """The best experts from the best groups. DeepSeek V2 ranks a group by its best score, V3 by its best two."""
        if self.n_groups_used < self.n_groups:
            n_tokens = scores.ne[1]
            groups = scores.reshape(self.n_expert // self.n_groups, self.n_groups, n_tokens)
            n_best = 1 if self.gating == _SOFTMAX else 2
            best = _pick(groups, ops.top_k(groups, min(n_best, groups.ne[0])))
            kept = ops.top_k(ops.sum_rows(best).reshape(self.n_groups, n_tokens), self.n_groups_used)
            excluded = ops.scale_bias(groups, 0, -math.inf)
            scores = ops.set_rows(excluded, ops.get_rows(groups, kept), kept).reshape(self.n_expert, n_tokens)
        return ops.top_k(scores, self.n_used)


class Mixture:
    """`Experts`, plus the feed-forward layer `ffn_*_shexp` that all tokens pass, as wide as `expert_shared_count`."""

    def __init__(self, weights: Weights, n_embd: int, *, sigmoid: bool = False) -> None:
        n_hidden = weights.size("expert_feed_forward_length")
        n_shared = weights.setting("expert_shared_count", int, 0)
        self.experts = Experts(weights, n_embd, n_hidden, sigmoid=sigmoid)
        self.shared = FeedForward(weights, n_embd, n_hidden * n_shared, suffix="_shexp") if n_shared else None

    def __call__(self, x: Tensor, step: Step | None = None) -> Tensor:
        y = self.experts(x, step)
        return y + self.shared(x, step) if self.shared else y


def _pick(values: Tensor, indices: Tensor) -> Tensor:
    """From each row of `values`, the elements that the same row of `indices` names."""
    return ops.get_rows(values.reshape(1, *values.ne[:3]), indices).reshape(*indices.ne)

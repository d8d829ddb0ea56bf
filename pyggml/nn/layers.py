"""The small layers. Each takes its weights by name when it is made, and builds ops when it is called."""

from __future__ import annotations

from collections.abc import Callable

from pyggml.graph import ops
from pyggml.graph.tensor import Tensor
from pyggml.nn.weights import Weights


class Linear:
    """`[n_in, n]` to `[n_out, n]`, by `<name>.weight` and, if the model has it, `<name>.bias`."""

    def __init__(self, weights: Weights, name: str, n_in: int, n_out: int) -> None:
        self.weight = weights.tensor(f"{name}.weight", n_in, n_out)
        self.bias = weights.optional(f"{name}.bias", n_out)

    def __call__(self, x: Tensor) -> Tensor:
        y = ops.mul_mat(self.weight, x)
        return y if self.bias is None else ops.add(y, self.bias)


class RMSNorm:
    """Normalizes rows of `n` values, and multiplies them by `<name>.weight`."""

    def __init__(self, weights: Weights, name: str, n: int) -> None:
        self.weight = weights.tensor(f"{name}.weight", n)
        self.eps = weights.setting("attention.layer_norm_rms_epsilon", float)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.mul(ops.rms_norm(x, self.eps), self.weight)


class FeedForward:
    """`ffn_down(activation(ffn_gate(x)) * ffn_up(x))`, from `[n_embd, n]` to the same. `suffix` ends those names."""

    def __init__(
        self,
        weights: Weights,
        n_embd: int,
        n_hidden: int,
        *,
        activation: Callable[[Tensor], Tensor] = ops.silu,
        suffix: str = "",
    ) -> None:
        self.gate = Linear(weights, f"ffn_gate{suffix}", n_embd, n_hidden)
        self.up = Linear(weights, f"ffn_up{suffix}", n_embd, n_hidden)
        self.down = Linear(weights, f"ffn_down{suffix}", n_hidden, n_embd)
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(ops.mul(self.activation(self.gate(x)), self.up(x)))


def softcap(x: Tensor, cap: float) -> Tensor:
    """`cap * tanh(x / cap)`, which keeps values within `cap` of zero. A cap of 0 changes nothing."""
    return ops.scale(ops.tanh(ops.scale(x, 1 / cap)), cap) if cap else x

"""The small layers. Each takes its weights by name when it is made, and builds ops when it is called."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

from pyggml.graph import ops
from pyggml.graph.leaves import constant
from pyggml.graph.tensor import Tensor
from pyggml.nn.step import Step
from pyggml.nn.weights import Weights


class Linear:
    """`[n_in, n]` to `[n_out, n]`, by `<name>.weight` and, if the model has it, `<name>.bias` and an adapter."""

    def __init__(self, weights: Weights, name: str, n_in: int, n_out: int) -> None:
        self.weight = weights.tensor(f"{name}.weight", n_in, n_out, adapted=False)
        self.lora = weights.factors(f"{name}.weight", n_in, n_out)
        self.bias = weights.optional(f"{name}.bias", n_out)

    def __call__(self, x: Tensor) -> Tensor:
        y = ops.mul_mat(self.weight, x)
        if self.bias is not None:
            y = ops.add(y, self.bias)
        if self.lora is not None:
            a, b = self.lora
            change = ops.mul_mat(b, ops.mul_mat(a, x))
            y = ops.add(change, y)
        return y

    def rows(self, indices: Sequence[int]) -> Linear:
        """The layer that gives only these of its values."""
        part = copy.copy(self)
        part.weight = _rows(self.weight, indices)
        if self.bias is not None:
            part.bias = _rows(self.bias, indices, of_vector=True)
        if self.lora is not None:
            a, b = self.lora
            part.lora = a, _rows(b, indices)
        return part


def _rows(weight: Tensor, indices: Sequence[int], *, of_vector: bool = False) -> Tensor:
    """A constant of its own, since a view of one would not be packed. Nothing is read until it is used."""
    storage = weight.storage
    assert storage
    row_bytes = weight.nb[0 if of_vector else 1]
    ne = (len(indices),) if of_vector else (weight.ne[0], len(indices))
    return constant(
        weight.type, ne, lambda: storage.read().reshape(-1, row_bytes)[list(indices)].reshape(-1), repack=storage.repack
    )


class RMSNorm:
    """Normalizes rows of `n` values, and multiplies them by `<name>.weight`."""

    def __init__(self, weights: Weights, name: str, n: int) -> None:
        self.weight = weights.tensor(f"{name}.weight", n)
        self.eps = weights.setting("attention.layer_norm_rms_epsilon", float)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.mul(ops.rms_norm(x, self.eps), self.weight)


class LayerNorm:
    """Centres and normalizes rows of `n` values, multiplies them by `<name>.weight` and adds any `<name>.bias`."""

    def __init__(self, weights: Weights, name: str, n: int) -> None:
        self.weight = weights.tensor(f"{name}.weight", n)
        self.bias = weights.optional(f"{name}.bias", n)
        self.eps = weights.setting("attention.layer_norm_epsilon", float)

    def __call__(self, x: Tensor) -> Tensor:
        y = ops.mul(ops.norm(x, self.eps), self.weight)
        return y if self.bias is None else ops.add(y, self.bias)


class FeedForward:
    """`ffn_down(activation(ffn_gate(x)) * ffn_up(x))`, from `[n_embd, n]` to the same. `suffix` ends those names.

    Given a `step`, it names what enters `ffn_down` `ffn_neurons`.
    """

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
        self._neurons_name = f"ffn_neurons{suffix}"
        self._index = weights.index

    def __call__(self, x: Tensor, step: Step | None = None) -> Tensor:
        neurons = ops.mul(self.activation(self.gate(x)), self.up(x))
        return self.down(tap(step, neurons, self._neurons_name, self._index))


class MLP:
    """`ffn_down(activation(ffn_up(x)))`: `FeedForward` without a gate."""

    def __init__(
        self,
        weights: Weights,
        n_embd: int,
        n_hidden: int,
        *,
        activation: Callable[[Tensor], Tensor] = ops.gelu,
        suffix: str = "",
    ) -> None:
        self.up = Linear(weights, f"ffn_up{suffix}", n_embd, n_hidden)
        self.down = Linear(weights, f"ffn_down{suffix}", n_hidden, n_embd)
        self.activation = activation
        self._neurons_name = f"ffn_neurons{suffix}"
        self._index = weights.index

    def __call__(self, x: Tensor, step: Step | None = None) -> Tensor:
        neurons = self.activation(self.up(x))
        return self.down(tap(step, neurons, self._neurons_name, self._index))


def tap(step: Step | None, x: Tensor, name: str, index: int | None) -> Tensor:
    """`step.tap`, for a layer that can also be called without a step, or be made outside a block."""
    return x if step is None or index is None else step.tap(name, x, index)


def apply(layer: Callable[..., Tensor], x: Tensor, step: Step) -> Tensor:
    """Calls a feed-forward layer as a block does: `layer(x, step=step)`, so that it can name its tensors."""
    return layer(x, step=step)


def softcap(x: Tensor, cap: float) -> Tensor:
    """`cap * tanh(x / cap)`, which keeps values within `cap` of zero. A cap of 0 changes nothing."""
    return ops.scale(ops.tanh(ops.scale(x, 1 / cap)), cap) if cap else x

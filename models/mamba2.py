"""The Mamba-2 layer, which Granite's hybrid and Nemotron-H have in place of most attention. It is no family by itself.

Each head keeps one matrix. A token lets it decay, adds the outer product of its B and its values, and reads it with its
C. Its memory is the same at any length.
"""

import math

import numpy as np
import pyggml as gg
from pyggml import Tensor, nn


class Mamba2:
    """From normalized `[n_embd, n_tokens]` to what the layer adds to the residual stream."""

    def __init__(self, weights: nn.Weights, index: int, n_embd: int) -> None:
        self.index = index
        self.inner = inner = weights.size("ssm.inner_size")
        self.n_head = n_head = weights.size("ssm.time_step_rank")
        self.n_groups = n_groups = weights.size("ssm.group_count")
        self.state_size = weights.size("ssm.state_size")
        if inner % n_head or n_head % n_groups:
            raise weights.error(f"{inner} values in {n_head} heads cannot form {n_groups} groups evenly")
        n_taps = weights.size("ssm.conv_kernel")
        n_channels = inner + 2 * n_groups * self.state_size  # x, B and C

        self.ssm_in = nn.Linear(weights, "ssm_in", n_embd, inner + n_channels + n_head)
        self.conv_kernel = weights.tensor("ssm_conv1d.weight", n_taps, n_channels)
        self.conv_bias = weights.optional("ssm_conv1d.bias", n_channels)
        self.dt_bias = weights.tensor("ssm_dt.bias", n_head)
        self.ssm_a = weights.tensor("ssm_a", 1, n_head)
        self.ssm_d = weights.tensor("ssm_d", 1, n_head)
        self.ssm_norm = weights.tensor("ssm_norm.weight", inner // n_groups, n_groups)
        self.eps = weights.setting("attention.layer_norm_rms_epsilon", float)
        self.ssm_out = nn.Linear(weights, "ssm_out", inner, n_embd)
        self.layout = nn.StateLayout(sizes=((n_taps - 1) * n_channels, self.state_size * inner))

    def __call__(self, h: Tensor, step: nn.Step) -> Tensor:
        n_tokens = h.ne[1]
        cache = step.cache[self.index]
        parts = self.ssm_in(h)
        gate = parts[..., : self.inner]
        xbc = parts[..., self.inner : -self.n_head]
        dt = parts[..., -self.n_head :]

        xbc = nn.causal_conv(xbc, self.conv_kernel, cache, part=0)
        if self.conv_bias is not None:
            xbc = xbc + self.conv_bias
        xbc = gg.silu(xbc)

        def heads(start: int, dim: int, n: int) -> Tensor:
            return xbc.view_3d(dim, n, n_tokens, dim * xbc.nb[0], xbc.nb[1], start * xbc.nb[0])

        x = heads(0, self.inner // self.n_head, self.n_head)
        b = heads(self.inner, self.state_size, self.n_groups)
        c = heads(self.inner + self.state_size * self.n_groups, self.state_size, self.n_groups)
        dt = step.tap("ssm_dt", gg.softplus(dt + self.dt_bias), self.index)
        y = nn.selective_scan(x, dt, self.ssm_a, b, c, cache, part=1) + x * self.ssm_d

        # The gate comes before the norm, which is taken over each group.
        y = y.reshape(self.inner, n_tokens) * gg.silu(gate)
        y = gg.rms_norm(nn.split_heads(y, self.n_groups), self.eps) * self.ssm_norm
        y = step.tap("attn_heads", y.reshape(*x.ne), self.index)
        return self.ssm_out(y.reshape(self.inner, n_tokens))


def names(module: str) -> dict[str, str]:
    """GGUF's names for the weights of a layer that a checkpoint calls `module`."""
    parts = dict(in_proj="in", conv1d="conv1d", dt="dt", A_log="a", D="d", norm="norm", out_proj="out")
    return {f"{module}.{own}": f"ssm_{usual}" for own, usual in parts.items()}


def refuse_limited_steps(config: nn.Settings) -> None:
    """No published model clamps its time steps, and GGUF has no key for it."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        config.require(key, [0, math.inf], [0, {"__float__": "Infinity"}])  # the second is transformers 5's spelling


def converted(name: str, tensor: nn.StoredTensor, settings: nn.Settings) -> nn.StoredTensor:
    """A checkpoint's weight in GGUF's terms: A in place of its logarithm, and a row for each head or group."""
    n = math.prod(tensor.ne)
    if name.endswith(".ssm_a"):
        return tensor.mapped(lambda log: -np.exp(log)).reshaped(1, n)
    if name.endswith(".ssm_d"):
        return tensor.reshaped(1, n)
    if name.endswith(".ssm_norm.weight") and n % settings.size("ssm.group_count") == 0:
        n_groups = settings.size("ssm.group_count")
        return tensor.reshaped(n // n_groups, n_groups)
    return tensor


def with_conv_biases(tensors: dict[str, nn.StoredTensor]) -> dict[str, nn.StoredTensor]:
    """llama.cpp always adds a convolution's bias, so one that has none gets zeros."""
    kernels = {name: tensor for name, tensor in tensors.items() if name.endswith(".ssm_conv1d.weight")}
    zeros = {name.replace(".weight", ".bias"): np.zeros(kernel.ne[-1]) for name, kernel in kernels.items()}
    return tensors | {name: nn.StoredTensor.of(values) for name, values in zeros.items() if name not in tensors}

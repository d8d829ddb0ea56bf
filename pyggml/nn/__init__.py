"""What model architectures share. With `pyggml`'s ops, these names are all that a model's file needs."""

from pyggml.kv.layouts import CacheLayout, Layout, SharedLayout, StateLayout
from pyggml.nn.attention import attention, split_heads
from pyggml.nn.experts import Experts
from pyggml.nn.layers import FeedForward, Linear, RMSNorm, softcap
from pyggml.nn.recurrent import causal_conv, delta_rule
from pyggml.nn.rope import Rope
from pyggml.nn.step import Step
from pyggml.nn.transformer import Transformer
from pyggml.nn.weights import Weights

__all__ = [
    "CacheLayout",
    "Experts",
    "FeedForward",
    "Layout",
    "Linear",
    "RMSNorm",
    "Rope",
    "SharedLayout",
    "StateLayout",
    "Step",
    "Transformer",
    "Weights",
    "attention",
    "causal_conv",
    "delta_rule",
    "softcap",
    "split_heads",
]

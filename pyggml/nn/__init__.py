"""What model architectures share. With `pyggml`'s ops, these names are all that a model's file needs."""

from pyggml.kv.buffers import CacheLayout
from pyggml.nn.attention import attention, split_heads
from pyggml.nn.experts import Experts
from pyggml.nn.layers import FeedForward, Linear, RMSNorm, softcap
from pyggml.nn.rope import Rope
from pyggml.nn.step import Step
from pyggml.nn.transformer import Transformer
from pyggml.nn.weights import Weights

__all__ = [
    "CacheLayout",
    "Experts",
    "FeedForward",
    "Linear",
    "RMSNorm",
    "Rope",
    "Step",
    "Transformer",
    "Weights",
    "attention",
    "softcap",
    "split_heads",
]

"""What model architectures share. With `pyggml`'s ops, these names are all that a model's file needs.

Read transformer.py first, then block.py and self_attention.py: together they are Llama.

    weights.py                      gives a layer its weights and settings, checked
    step.py                         what a layer is given while a graph is built
    layers.py, experts.py, rope.py  linear layers, norms, feed-forward layers and rotary positions
    attention.py, recurrent.py      the calls that touch the cache
    bidirectional.py                the frame of an encoder
    draft_head.py                   the frame of a head that guesses further tokens
    tower.py                        the frame of a vision tower, with tower_layers.py and tower_weights.py
"""

from typing import TYPE_CHECKING

from pyggml.formats import ModelFiles, StoredTensor
from pyggml.formats.hf.checkpoint import Checkpoint, Order
from pyggml.formats.hf.tower_checkpoint import TowerCheckpoint, clip_metadata
from pyggml.formats.settings import Settings
from pyggml.kv.layouts import CacheLayout, SharedLayout, StateLayout
from pyggml.nn.attention import attention, split_heads
from pyggml.nn.bidirectional import Bidirectional, Texts
from pyggml.nn.block import Block
from pyggml.nn.draft_head import DraftHead, NextBlock
from pyggml.nn.experts import Experts, Mixture
from pyggml.nn.layers import MLP, FeedForward, LayerNorm, Linear, RMSNorm, apply, softcap
from pyggml.nn.recurrent import causal_conv, delta_rule, selective_scan
from pyggml.nn.rope import Rope
from pyggml.nn.self_attention import SelfAttention
from pyggml.nn.step import Step
from pyggml.nn.tower import Tower
from pyggml.nn.tower_layers import (
    PatchAttention,
    PatchBlock,
    PatchEmbedding,
    PatchFeedForward,
    Siglip,
    Tap,
    average_squares,
    halves,
    join_squares,
    places,
)
from pyggml.nn.tower_weights import TowerWeights
from pyggml.nn.transformer import Layer, Transformer
from pyggml.nn.weights import Weights
from pyggml.vision.resizing import FILTERS, cut, resized, size_for_tokens, size_within, whole
from pyggml.vision.tiles import Layout, Tile

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
else:

    class Picture:
        """Stands for Pillow's `Image` in annotations, so that loading a text model does not import Pillow."""


__all__ = [
    "FILTERS",
    "MLP",
    "Bidirectional",
    "Block",
    "CacheLayout",
    "Checkpoint",
    "DraftHead",
    "Experts",
    "FeedForward",
    "Layer",
    "LayerNorm",
    "Layout",
    "Linear",
    "Mixture",
    "ModelFiles",
    "NextBlock",
    "Order",
    "PatchAttention",
    "PatchBlock",
    "PatchEmbedding",
    "PatchFeedForward",
    "Picture",
    "RMSNorm",
    "Rope",
    "SelfAttention",
    "Settings",
    "SharedLayout",
    "Siglip",
    "StateLayout",
    "Step",
    "StoredTensor",
    "Tap",
    "Texts",
    "Tile",
    "Tower",
    "TowerCheckpoint",
    "TowerWeights",
    "Transformer",
    "Weights",
    "apply",
    "attention",
    "average_squares",
    "causal_conv",
    "clip_metadata",
    "cut",
    "delta_rule",
    "halves",
    "join_squares",
    "places",
    "resized",
    "selective_scan",
    "size_for_tokens",
    "size_within",
    "softcap",
    "split_heads",
    "whole",
]

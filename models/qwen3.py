"""Qwen 3: Qwen 2 with a norm on each head's query and key."""

from pyggml import nn

from . import qwen2, register


class Block(qwen2.Block):
    """Normalizes Q and K before they are rotated."""

    qk_norm = True


class Qwen3(nn.Transformer):
    """GGUF's `qwen3`."""

    def block(self, weights: nn.Weights, index: int) -> Block:
        return Block(weights, index)


class Checkpoint(qwen2.Checkpoint):
    """A head's size does not follow from the width."""

    defaults = qwen2.Checkpoint.defaults | dict(head_dim=128)


register("qwen3", Qwen3, checkpoints={"qwen3": Checkpoint})

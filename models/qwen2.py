"""Qwen 2 and 2.5: Llama with NeoX's rope pairs. Their Q, K and V have biases, which `nn.Linear` finds by itself."""

from pyggml import nn

from . import llama


class Block(llama.Block):
    """Llama's block, with other pairs and never a window."""

    neox = True

    def read_window(self, weights: nn.Weights) -> None:
        return None


class Qwen2(nn.Transformer):
    """GGUF's `qwen2`."""

    def block(self, weights: nn.Weights, index: int) -> Block:
        return Block(weights, index)

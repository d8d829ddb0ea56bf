"""Text: the tokenizer, chat templates, streamed decoding and constrained output."""

from pyggml.text.constraint import JsonConstraint
from pyggml.text.stream import TextStream
from pyggml.text.tokenizer import Tokenizer

__all__ = ["JsonConstraint", "TextStream", "Tokenizer"]

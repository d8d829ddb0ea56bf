"""Text: the tokenizer, chat templates, tool calls, streamed decoding and constrained output."""

from pyggml.text.answer import Reasoning, Text
from pyggml.text.constraint import JsonConstraint
from pyggml.text.stream import TextStream
from pyggml.text.tokenizer import Tokenizer
from pyggml.text.tools import ToolCall

__all__ = ["JsonConstraint", "Reasoning", "Text", "TextStream", "Tokenizer", "ToolCall"]

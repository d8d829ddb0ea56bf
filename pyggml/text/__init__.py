"""Between people's text and a model's tokens. Each part uses only those that are listed after it.

tokenizer.py  the public `Tokenizer`
gaps.py       the prompt that asks a code model to fill in the middle
constrain/    holds an answer to a schema, a grammar or a tool call
chat/         a conversation becomes a prompt, and tokens become an answer
tools/        tools as callers describe them, and calls as models write them
tokens/       text to token ids and back
isolated/     runs chat templates and grammars in a helper process
"""

from pyggml.text.chat.answer import Reasoning, Text
from pyggml.text.tokenizer import Tokenizer
from pyggml.text.tools.definitions import ToolCall

__all__ = ["Reasoning", "Text", "Tokenizer", "ToolCall"]

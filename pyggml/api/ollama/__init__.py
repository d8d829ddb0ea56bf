"""Ollama's API.

answering.py   what /api/chat and /api/generate share: the options, and the chunks of a response
chat.py        /api/chat, and its messages
generate.py    /api/generate, and its kinds of prompt
embed.py       /api/embed, and the older /api/embeddings
listing.py     the bodies of /api/tags, /api/ps and /api/show, which load no model
asks.py        what every request has, and the form of an error
"""

from pyggml.api.ollama.answering import AnsweringAsk
from pyggml.api.ollama.asks import OllamaAsk
from pyggml.api.ollama.chat import OllamaChatAsk
from pyggml.api.ollama.embed import EmbedAsk, OneEmbeddingAsk
from pyggml.api.ollama.generate import GenerateAsk

__all__ = ["AnsweringAsk", "EmbedAsk", "GenerateAsk", "OllamaAsk", "OllamaChatAsk", "OneEmbeddingAsk"]

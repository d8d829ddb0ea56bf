"""A ggml-style compute graph, and an LLM runtime that stands on it."""

from pyggml.errors import ContextFullError, Error, ModelError, ShapeError

__version__ = "0.1.0"

__all__ = ["ContextFullError", "Error", "ModelError", "ShapeError"]

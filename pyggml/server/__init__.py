"""The OpenAI API over an `LLM`, which does all the scheduling."""

from pyggml.server.app import Service, run_server

__all__ = ["Service", "run_server"]

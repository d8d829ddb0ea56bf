"""The routes of `pyggml.api` over HTTP. The `LLM` does all the scheduling."""

from pyggml.server.app import Service, run_server

__all__ = ["Service", "run_server"]

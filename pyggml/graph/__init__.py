"""Tensors, ops and graphs. Shapes and checks only: `pyggml.cpu` does the arithmetic."""

from pyggml.graph import tensor  # noqa: F401  (first, because it and the op builders import each other)

"""Tensors, ops and graphs. Shapes and checks only: `pyggml.cpu` does the arithmetic."""

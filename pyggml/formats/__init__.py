"""Model files: GGUF, Hugging Face checkpoints and hub downloads, all presented in GGUF's names."""

from pyggml.formats.sources import open_model
from pyggml.formats.stored import ModelFiles, StoredTensor

__all__ = ["ModelFiles", "StoredTensor", "open_model"]

"""Model files of every kind, all presented in GGUF's names. Start at `open_model` in sources.py.

Each line imports only from those below it:

    pulling.py                  downloads all that a model needs offline
    towers.py                   finds and opens a model's vision tower
    sources.py, plain_gguf.py   open a model; open any GGUF file as tensors
    lora/                       puts an adapter on a model
    stores/                     finds the files: in a folder, on the hub, or in Ollama's store
    families.py                 finds the family in `pyggml_models` that translates and runs a model
    gguf/, hf/                  the two formats
    draft_heads.py              adds or removes the head that a model carries as its last block
    mixes.py, mapped.py         which type each weight is quantized to; a file mapped into memory
    stored.py                   `ModelFiles` and `StoredTensor`, which all of the above pass around
    settings.py                 checked access to JSON and metadata
"""

from pyggml.formats.sources import open_model
from pyggml.formats.stored import ModelFiles, StoredTensor

__all__ = ["ModelFiles", "StoredTensor", "open_model"]

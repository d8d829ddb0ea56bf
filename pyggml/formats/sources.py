"""Turn whatever names a model (a file, a folder or a hub id) into its files."""

from __future__ import annotations

import os
from pathlib import Path

from pyggml.errors import ModelError
from pyggml.formats import hub
from pyggml.formats.checkpoint import read_checkpoint
from pyggml.formats.gguf_reader import read_gguf
from pyggml.formats.mla import split_kv_b
from pyggml.formats.stored import ModelFiles
from pyggml.graph.types import ENCODABLE, Type, as_type

Source = str | os.PathLike[str]


def open_model(source: Source, *, quantize: Type | str | None = None) -> ModelFiles:
    """Read a model's settings and its list of weights, downloading it first if `source` is a hub id.

    With `quantize`, matrices are converted to that type as they are read.
    """
    type = None if quantize is None else as_type(quantize, ENCODABLE)
    path, name = locate(source)
    files = split_kv_b(read_checkpoint(path, name) if path.is_dir() else read_gguf(path))
    return files if type is None else files.converted(type)


def locate(source: Source, *, weights: bool = True) -> tuple[Path, str]:
    """A GGUF file or a checkpoint's folder, and a name for it. A local path wins over a hub id."""
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if not text or not os.path.exists(path):
        if isinstance(source, str) and (match := hub.HUB_ID.fullmatch(text)):
            return hub.fetch(match["repo"], match["tag"], weights=weights), match["repo"].partition("/")[2]
        raise ModelError(
            f"there is no file or folder {text!r:.300}; give a GGUF file, a checkpoint folder, "
            "or a hub id such as owner/name or owner/name:Q4_K_M"
        )
    if path.is_file() and path.suffix in (".safetensors", ".json"):
        path = path.parent
    if path.is_dir() and not (path / ("model.safetensors" if weights else "tokenizer.json")).exists():
        names = [file.name for file in path.glob("*.gguf")]
        if names and not (path / "model.safetensors.index.json").exists():
            path /= hub.choose_gguf(names, None, path)
        elif not (path / "config.json").exists():
            raise ModelError(f"{path} is not a model's folder: it has neither config.json nor a GGUF file")
    return path, path.name

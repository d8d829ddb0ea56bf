"""Find the files of whatever names a model: a file, a folder or a hub id."""

from __future__ import annotations

import os
from pathlib import Path

from pyggml.errors import ModelError
from pyggml.formats import hub

Source = str | os.PathLike[str]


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

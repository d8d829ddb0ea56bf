"""What the name of a draft means. Publishers keep a draft head in its model's repository, folder or Ollama model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from pyggml.formats.gguf.file_names import HEAD_TAG, choose_head, gguf_heads, gguf_models
from pyggml.formats.stores import hub, ollama
from pyggml.formats.stores.locate import Source
from pyggml.formats.stores.snapshots import Snapshot


def locate_draft(source: Source, model_files: Sequence[Path]) -> Source:
    """The draft head there, if `source` is where the model's own file lies, or a folder of heads. Or else `source`."""
    text = os.fspath(source)
    if not (text and model_files):
        return source
    model_file = model_files[0]
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.exists(path):
        return _in_folder(path, model_file) or source
    if text.startswith(ollama.PREFIX):
        blob, name = ollama.find(text.removeprefix(ollama.PREFIX))
        head = ollama.draft_head(blob, name)
        return head if head and blob == model_file else source
    if match := hub.HUB_ID.fullmatch(text):
        return _in_repository(match["repo"], match["tag"], model_file) or source
    return source


def _in_folder(folder: Path, model_file: Path) -> Path | None:
    names = [file.relative_to(folder).as_posix() for depth in ("*", "*/*") for file in folder.glob(depth)]
    heads = gguf_heads(names)
    has_other_model = "config.json" in names or not set(gguf_models(names)).issubset(heads)
    if heads and (folder in model_file.parents or not has_other_model):
        return folder / heads[0]
    return None


def _in_repository(repo: str, tag: str | None, model_file: Path) -> str | None:
    snapshot = Snapshot.holding(model_file)
    if snapshot is None or snapshot.repo != repo:
        return None
    head_tag = f"{HEAD_TAG}-{tag}" if tag else HEAD_TAG
    names = snapshot.known_files()
    if names is None:  # another program filled the cache. Without a tag, the model itself would be its own draft.
        return None if tag else f"{repo}:{head_tag}"
    return f"{repo}:{head_tag}" if choose_head(names, head_tag) else None

"""Open a model, whatever its format."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pyggml.formats import families
from pyggml.formats.gguf import reader
from pyggml.formats.hf.checkpoint_head import with_checkpoint_head
from pyggml.formats.lora.adapters import with_adapter
from pyggml.formats.mixes import as_mix
from pyggml.formats.settings import Settings
from pyggml.formats.stored import ModelFiles
from pyggml.formats.stores import hub, ollama
from pyggml.formats.stores.locate import Source, locate
from pyggml.graph.types import Type


def open_model(
    source: Source, *, quantize: Type | str | None = None, lora: Source | None = None, embeds: bool = False
) -> ModelFiles:
    """Read a model's settings and its list of weights, downloading it first if `source` is a hub id.

    With `quantize`, matrices are converted to that type or mix as they are read. `lora` names an adapter to put on top.
    With `embeds`, even a decoder's download is incomplete without the files that say how to pool.
    """
    mix = None if quantize is None else as_mix(quantize)
    path, name = locate(source, embeds=embeds)

    # Rounding to under 8 bits would lose much of a merged adapter, and give other weights than it was trained beside.
    keeps_merged = mix is not None and mix.usual.type_size >= mix.usual.block_size

    def prepared(files: ModelFiles, *, merges: bool = keeps_merged) -> ModelFiles:
        files = families.upgraded(files)
        if lora is not None:
            return with_adapter(files, lora, mix, merges=merges)
        return files if mix is None else mix.applied(files)

    if path.is_dir():
        checkpoint = families.checkpoint_for(Settings.read(path / "config.json"))
        files = checkpoint.read(path, name)
        has_head = getattr(families.architecture_of(files), "has_next_block", False)
        whole = with_checkpoint_head(files, checkpoint) if has_head else files
    else:
        whole = files = open_gguf(path, name)
        if files.metadata.get("general.type") == "adapter":
            raise hub.adapter_error(path)
    if whole is files and lora is None:
        return prepared(files)
    return replace(prepared(whole), read_as_earlier=partial(prepared, files, merges=mix is not None))


def open_gguf(path: Path, name: str = "", *, any_model: bool = False) -> ModelFiles:
    """The GGUF file that `locate` found under that name, with whatever Ollama's store keeps beside it."""
    files = reader.read_gguf(path, any_model=any_model)
    if not (name and ollama.is_blob(path)):  # only a blob's file name says nothing
        name = files.name
    return replace(files, name=name, metadata=ollama.completed(files.metadata, path, name))


def read_metadata(path: Path, name: str = "") -> dict[str, Any]:
    """The metadata that `open_gguf` gives, whatever the state of the tensors."""
    return ollama.completed(reader.read_metadata(path), path, name)

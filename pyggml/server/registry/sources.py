"""Where a model's files are, settled before any request, and what their header says."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pyggml.api.models import Header
from pyggml.errors import ModelError
from pyggml.formats import ModelFiles, open_model
from pyggml.formats.stores import hub, ollama
from pyggml.formats.stores.listing import StoredModel
from pyggml.formats.stores.locate import locate
from pyggml.formats.stores.snapshots import no_downloads
from pyggml.formats.towers import TowerSource
from pyggml.runtime import LLM
from pyggml.runtime.embed.encoder import Encoder, is_encoder
from pyggml.runtime.loaded import files_of
from pyggml.server.registry.loading import Engine, Loader, fetch_tower
from pyggml.text import Tokenizer
from pyggml.text.gaps import has_gap_tokens

_MAX_LISTED = 1024  # a longer list in the metadata is a vocabulary's


@dataclass(frozen=True)
class Facts:
    """A header, and the bytes of the weights as they will be in memory, a tower's included."""

    header: Header
    weight_bytes: int


@dataclass(eq=False)
class Source:
    """A model on offer. `given` is what the user calls it, and `local` opens it without the network."""

    name: str
    given: str
    local: str
    n_bytes: int
    modified: datetime
    known: Facts | None = None
    _reading: threading.Lock = field(default_factory=threading.Lock)

    def facts(self, loader: Loader) -> Facts:
        """Read from the files once."""
        with self._reading, no_downloads():
            self.known = self.known or _read_facts(self.local, loader)
            return self.known


def named_source(given: str, alias: str | None, loader: Loader) -> Source:
    """Downloads all that the model needs, and raises whatever would stop it from loading."""
    files = open_model(given)
    embeds = is_encoder(files)
    path, name = locate(given, embeds=embeds)
    local = str(path)
    if os.path.exists(os.path.expanduser(given)):
        name = ""
    elif given.startswith(ollama.PREFIX):
        local = ollama.PREFIX + name  # its system prompt and parameters belong to the name
    elif match := hub.HUB_ID.fullmatch(given):
        name = ":".join(filter(None, match.group("repo", "tag")))

    if not embeds:
        with loader.open_llm(local, cache_budget=0) as llm:
            fetch_tower(llm.model)
    source = Source(alias or name or files.name, given, local, *_size_and_date(files.paths))
    source.facts(loader)
    return source


def stored_source(stored: StoredModel) -> Source:
    """Nothing is read yet."""
    local = stored.source if stored.store == "ollama" else str(stored.path)
    return Source(stored.source.removeprefix(ollama.PREFIX), stored.source, local, stored.n_bytes, stored.modified)


def loaded_source(engine: Engine, name: str) -> Source:
    """For a model that somebody else has loaded."""
    if isinstance(engine, LLM):
        header = _llm_header(engine.model.metadata, engine.tokenizer, engine.max_length, sees=engine.model.sees)
        header = _with_weights(header, files_of(engine.model))
        paths = engine.model.paths
    else:
        header = _encoder_header(engine)
        paths = engine.paths
    n_bytes, modified = _size_and_date(paths)
    return Source(name, name, "", n_bytes, modified, Facts(header, n_bytes))


def _read_facts(local: str, loader: Loader) -> Facts:
    files = open_model(local, quantize=loader.quantize)
    weight_bytes = _weight_bytes(files)
    if is_encoder(files):
        with loader.open_encoder(local) as encoder:
            return Facts(_with_weights(_encoder_header(encoder), files), weight_bytes)
    n_trained = files.settings.get("context_length", int, 0)
    header = _llm_header(files.metadata, Tokenizer(files), n_trained or None, sees=False)
    with contextlib.suppress(ModelError):
        weight_bytes += _weight_bytes(TowerSource(files, loader.mmproj).open())
        header = replace(header, sees=True)
    return Facts(_with_weights(header, files), weight_bytes)


def _with_weights(header: Header, files: ModelFiles) -> Header:
    tensors = files.tensors.values()
    return replace(
        header,
        fills_gaps=header.generates and has_gap_tokens(files),
        n_parameters=sum(math.prod(tensor.ne) for tensor in tensors),
        weight_type=max(tensors, key=lambda tensor: tensor.nbytes).type.name,
    )


def _llm_header(metadata: Mapping[str, Any], tokenizer: Tokenizer, max_tokens: int | None, *, sees: bool) -> Header:
    template = None
    with contextlib.suppress(ModelError):  # a broken template stops only chats
        template = tokenizer.chat_template
    return Header(_short(metadata), template, max_tokens, generates=True, embeds=False, reranks=False, sees=sees)


def _encoder_header(encoder: Encoder) -> Header:
    reranks = encoder.is_reranker
    metadata = _short(encoder.metadata)
    return Header(metadata, None, encoder.max_tokens, generates=False, embeds=not reranks, reranks=reranks, sees=False)


def _short(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A header stays in memory for good, and a vocabulary takes up to 100 MB."""
    return {
        key: value
        for key, value in metadata.items()
        if key != "tokenizer.huggingface.json" and not (isinstance(value, list | bytes) and len(value) > _MAX_LISTED)
    }


def _weight_bytes(files: ModelFiles) -> int:
    return sum(tensor.nbytes for tensor in files.tensors.values())


def _size_and_date(paths: Iterable[Path]) -> tuple[int, datetime]:
    stats = [path.stat() for path in paths if path.exists()]
    if not stats:
        return 0, datetime.now(UTC)
    return sum(stat.st_size for stat in stats), datetime.fromtimestamp(max(stat.st_mtime for stat in stats), UTC)

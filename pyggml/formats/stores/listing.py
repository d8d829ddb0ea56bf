"""The models on this machine that can be run: those in the hub's cache, and those in Ollama's store.

Other programs fill both, so whatever is partial, damaged or of an unknown family is passed over. Only headers are read.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pyggml.errors import Error, ModelError
from pyggml.formats import families
from pyggml.formats.gguf.file_names import choose_gguf, gguf_models, tags_for
from pyggml.formats.gguf.reader import split_names
from pyggml.formats.gguf.skimming import SkimmedHeader
from pyggml.formats.hf.safetensors_reader import read_safetensors, weight_files
from pyggml.formats.settings import Settings
from pyggml.formats.stored import ModelFiles
from pyggml.formats.stores import hub, ollama
from pyggml.formats.stores.hub_cache import cache_folder, files_in, listed_files

Store = Literal["hub", "ollama"]

_REPO_FOLDER = re.compile(r"models--(.+?)--(.+)")


@dataclass(frozen=True)
class StoredModel:
    """A model that is whole, and of a supported family.

    `source` is what `load` takes. Loading a hub's model by its `path` never asks the hub. Ollama's is best loaded by
    its `source`, since its system prompt and parameters belong to the name, and several names may share a file.
    """

    source: str
    store: Store
    n_bytes: int
    modified: datetime
    path: Path


def stored_models() -> list[StoredModel]:
    """Every model that runs without a download, in the order of their names. The network is never used."""
    models = []
    for repo in cached_repos():
        models += models_of(repo)
    for name, manifest in ollama.all_manifests().items():
        with _passing_over(manifest):
            models.append(_ollama_model(name, manifest))
    return sorted(models, key=lambda model: (model.store, model.source.lower()))


def cached_repos() -> list[str]:
    """The ids of the models' repositories in the hub's cache, whatever their state."""
    repos = []
    with _passing_over(cache_folder()):
        for folder in sorted(cache_folder().iterdir()):
            if match := _REPO_FOLDER.fullmatch(folder.name):
                repos.append(f"{match[1]}/{match[2]}")
    return [repo for repo in repos if (match := hub.HUB_ID.fullmatch(repo)) and match["repo"] == repo]


def models_of(repo: str) -> list[StoredModel]:
    """A repository's checkpoint, and each of its GGUF models."""
    models = []
    with _passing_over(repo):
        folder = hub.look_in_cache(repo, None, "model").found
        if folder and folder.is_dir():
            models.append(_checkpoint(repo, folder))
    for snapshot in hub.snapshots_of(repo):
        with _passing_over(snapshot):
            for name in gguf_models(files_in(snapshot)):
                with _passing_over(snapshot / name):
                    models.append(_hub_gguf(repo, snapshot, name))
    return models


@contextlib.contextmanager
def _passing_over(place: object) -> Iterator[None]:
    try:
        yield
    except (Error, OSError, ValueError) as error:
        logging.getLogger("pyggml").debug("%r is not listed: %r", str(place), str(error))


def _checkpoint(repo: str, folder: Path) -> StoredModel:
    checkpoint = families.checkpoint_for(Settings.read(folder / "config.json"))
    if families.is_draft_head(checkpoint.architecture) or not hub.has_tokenizer(folder):
        raise ModelError("it cannot run alone")
    weights = weight_files(folder)
    read_safetensors(*weights, skip=lambda name: True)  # refuses a file that is cut off
    small = [folder / name for name in hub.small_files(files_in(folder), "model")]
    return _described(repo, "hub", folder, [*weights, *small])


def _hub_gguf(repo: str, snapshot: Path, name: str) -> StoredModel:
    source = _spelling(repo, snapshot, name)
    parts = [snapshot / part for part in split_names(name)]
    _check_gguf(parts)
    return _described(source, "hub", parts[0], parts)


def _spelling(repo: str, snapshot: Path, name: str) -> str:
    """The shortest source that names this file, both among the cached files and among all the repository's."""
    all_names = [name, *(listed_files(snapshot) or [])]
    for tag in (*tags_for(name), None):
        source = f"{repo}:{tag}" if tag else repo
        with contextlib.suppress(ModelError):
            is_unique = hub.HUB_ID.fullmatch(source) and choose_gguf(all_names, tag, repo) == name
            if is_unique and hub.look_in_cache(repo, tag, "model").found == snapshot / name:
                return source
    raise ModelError("it lacks a part, or its name leads to another file")


def _ollama_model(name: str, manifest: Path) -> StoredModel:
    if not name.isprintable():
        raise ModelError("its name cannot be typed")
    parts = ollama.runnable_parts(manifest, name)
    _check_gguf([parts["model"]])
    blobs = [path for kind, path in parts.items() if kind != "license" or path.exists()]
    return _described(ollama.PREFIX + name, "ollama", parts["model"], [*blobs, manifest])


def _described(source: str, store: Store, path: Path, files: Iterable[Path]) -> StoredModel:
    stats = [file.stat() for file in set(files)]
    modified = datetime.fromtimestamp(max(stat.st_mtime for stat in stats), UTC)
    return StoredModel(source, store, sum(stat.st_size for stat in stats), modified, path)


def _check_gguf(parts: list[Path]) -> None:
    for index, part in enumerate(parts):
        stat = part.stat()
        _check_part(part, index, len(parts), (stat.st_size, stat.st_mtime_ns))


@functools.lru_cache(maxsize=1024)
def _check_part(path: Path, index: int, n_parts: int, version: tuple[int, int]) -> None:
    """A server lists often, so a good file is read once for each `version` of it."""
    header = SkimmedHeader(path)
    tensors = header.read_tensors()  # refuses an unknown type, and a file that is cut off
    if index > 0:
        return
    metadata = header.metadata
    families.architecture_of(ModelFiles(path.name, metadata, {}))
    is_helper = metadata.get("general.type") == "adapter" or families.is_draft_head(metadata["general.architecture"])
    is_whole = (metadata.get("split.count") or 1) == n_parts and (bool(tensors) or n_parts > 1)
    if is_helper or not is_whole:
        raise ModelError("it cannot run alone")

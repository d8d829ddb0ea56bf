"""Work out what removing a model from the hub's cache takes away, and have huggingface_hub delete just that.

The library's own plans do not serve: they pass over a damaged repository, may take a fork with the same commit instead,
and in older versions know only whole commits. A snapshot's files are links to blobs, which several may share.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyggml.errors import ModelError
from pyggml.formats.gguf.file_names import choose_gguf, gguf_models
from pyggml.formats.gguf.reader import split_names
from pyggml.formats.hf.safetensors_reader import INDEX, SINGLE
from pyggml.formats.stores import hub
from pyggml.formats.stores.hub_cache import cache_folder, listed_files, repo_folder
from pyggml.formats.stores.listing import cached_repos, models_of
from pyggml.formats.stores.locate import hub_model

UNFINISHED = "(unfinished downloads and unused blobs)"


@dataclass(frozen=True)
class Removal:
    """What would go of one repository. Making this changes nothing."""

    repo: str
    is_whole: bool  # whether the repository's folder goes
    freed: dict[str, int]  # the bytes that each file gives back, over all its versions
    staying: list[str]  # the names of the repository's other files
    entries: frozenset[Path]  # in the snapshots
    blobs: frozenset[Path]

    @property
    def n_bytes(self) -> int:
        """The space that comes free."""
        return sum(self.freed.values())

    def execute(self) -> None:
        """Deletes it."""
        from huggingface_hub import DeleteCacheStrategy

        root = repo_folder(self.repo)
        paths = frozenset([root]) if self.is_whole else self.entries | self.blobs
        for entry in self.entries:
            if not entry.exists():  # older versions fail on a link that leads nowhere
                entry.unlink(missing_ok=True)
        plan: dict[str, Any] = dict.fromkeys(("repos", "snapshots", "refs", "blobs"), frozenset())
        if self.is_whole:
            plan["repos"] = paths
        else:
            plan["snapshots"] = frozenset(filter(Path.exists, self.entries))  # these go first
            plan["blobs"] = self.blobs
        if "cache_dir" in {field.name for field in dataclasses.fields(DeleteCacheStrategy)}:
            plan["cache_dir"] = root.parent  # where newer versions keep blobs that repositories share
        DeleteCacheStrategy(expected_freed_size=self.n_bytes, **plan).execute()
        if left := sorted(filter(os.path.lexists, paths)):  # the library only logs that
            raise ModelError(f"{left[0]} could not be removed; check who may write to its folder")


def plan_removal(source: str, *, everything: bool = False) -> Removal:
    """A tag names one GGUF model. A bare id names the checkpoint, or the repository if that has no other model."""
    repo, tag = hub_model(source, "rm")
    root = _cached_folder(repo)
    if tag and everything:
        raise ModelError(f"--all takes a whole repository, so leave out :{tag}")
    entries = _entries(root)
    names = set(entries.values())
    chosen = _named_files(repo, tag, names) if not everything else names
    going = {entry for entry, name in entries.items() if name in chosen}
    kept_blobs = {_blob_of(entry) for entry in entries.keys() - going}
    blobs = {blob for entry in going if (blob := _blob_of(entry)).parent == root / "blobs"} - kept_blobs
    blobs = set(filter(os.path.lexists, blobs))
    unused = set(root.glob("blobs/*")) - blobs - kept_blobs
    is_whole = chosen == names and not (tag and unused)

    sizes = _freed_sizes(going | blobs | (unused if is_whole else set()))
    freed = dict.fromkeys(sorted(chosen), 0)
    for entry in sorted(going):
        freed[entries[entry]] += sizes.pop(entry, 0) + sizes.pop(_blob_of(entry), 0)
    staying = sorted(names - chosen)
    if unused and is_whole:
        freed[UNFINISHED] = sum(sizes.values())
    elif unused:
        staying.append(UNFINISHED)
    return Removal(repo, is_whole, freed, staying, frozenset(going), frozenset(blobs))


def _cached_folder(repo: str) -> Path:
    root = repo_folder(repo)
    cached = cached_repos()
    if repo not in cached:
        alike = [other for other in cached if other.lower() == repo.lower()]
        hint = f"did you mean {alike[0]}?" if alike else "`pyggml list` shows what is"
        raise ModelError(f"{repo} is not in the hub's cache at {cache_folder()}; {hint}")
    for folder in (root, root / "blobs", root / "snapshots"):
        if folder.is_symlink():
            raise ModelError(f"{folder} is a link out of the cache, so it is left for you to remove")
    return root


def _entries(root: Path) -> dict[Path, str]:
    """Each snapshot's files with their names in the repository, broken links too. No link to a folder is followed."""
    entries = {}
    for folder, _, files in os.walk(root / "snapshots"):
        for file in files:
            path = Path(folder, file)
            entries[path] = "/".join(path.relative_to(root).parts[2:]) or file
    return entries


def _named_files(repo: str, tag: str | None, names: set[str]) -> set[str]:
    ggufs = gguf_models(names)
    if tag:
        return names.intersection(split_names(_tagged(repo, tag, names)))
    if ggufs and names & {SINGLE, INDEX}:
        shards = {name for name in names if name.endswith(".safetensors") and "/" not in name}
        return shards - set(hub.ADAPTER_FILES) | names & {INDEX} | set(hub.small_files(sorted(names), "model"))
    if len(ggufs) > 1:
        spellings = [model.source for model in models_of(repo)]
        choices = ", ".join(spellings if len(spellings) == len(ggufs) else ggufs)
        raise ModelError(f"{repo} has several models ({choices}); name one with its tag, or add --all")
    return names


def _tagged(repo: str, tag: str, names: set[str]) -> str:
    """The file that `list` shows under the tag. Otherwise a tag never falls back on a similar file that is here."""
    for model in models_of(repo):
        if model.source.lower() == f"{repo}:{tag}".lower():
            return "/".join(model.path.relative_to(repo_folder(repo)).parts[2:])
    listed = [name for snapshot in hub.snapshots_of(repo) for name in listed_files(snapshot) or ()]
    first = choose_gguf(names.union(listed), tag, repo)
    if names.isdisjoint(split_names(first)):
        raise ModelError(f"{repo}:{tag} is not in the hub's cache; `pyggml list` shows what is")
    return first


def _blob_of(entry: Path) -> Path:
    """Where a link leads in one step. Without links, as on Windows, a snapshot holds the file itself."""
    return Path(os.path.normpath(entry.parent / os.readlink(entry))) if entry.is_symlink() else entry


def _freed_sizes(paths: Collection[Path]) -> dict[Path, int]:
    """A blob may itself be a link into the cache's shared blobs, which frees space only if it is the last."""
    cache = cache_folder()
    sizes = {path: path.stat().st_size for path in paths if path.is_file() and not path.is_symlink()}
    shared = {_blob_of(path): path for path in paths if path.is_symlink() and path.is_file()}
    shared = {target: path for target, path in shared.items() if cache / "blobs" in target.parents}
    if shared:
        in_use = {_blob_of(blob) for blob in cache.glob("*--*/blobs/*") if blob not in paths}
        sizes |= {path: target.stat().st_size for target, path in shared.items() if target not in in_use}
    return sizes

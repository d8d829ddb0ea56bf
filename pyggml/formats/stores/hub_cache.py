"""Whether a part of a repository, which another program downloaded, gives the same results as the whole.

A checkpoint may do without most of its small files. So one that is not in the cache may not exist, or may not have been
downloaded. Only a list of the commit's files can tell, or the mark that huggingface_hub leaves where it found nothing.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from pyggml.formats.hf.sentence_transformers import modules
from pyggml.formats.settings import Settings
from pyggml.system.atomic import replacing

_GENERATES = re.compile("CausalLM|ConditionalGeneration|LMHead")  # in the name of transformers' class
_MODULE_FILES = {"Pooling": ("config.json",), "Dense": ("config.json", "model.safetensors")}


def cache_folder() -> Path:
    """The hub's cache. Its layout is documented, and the library's lookup is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(os.path.abspath(HF_HUB_CACHE))


def repo_folder(repo: str, cache: Path | None = None) -> Path:
    """Where the cache keeps a repository. It may not exist."""
    return (cache or cache_folder()) / ("models--" + repo.replace("/", "--"))


def repo_of(path: Path) -> str | None:
    """The hub id of the repository that has this file at its top, if the file is in a cache."""
    root = path.parent.parent.parent  # CACHE/models--OWNER--NAME/snapshots/REVISION/FILE
    if not root.name.startswith("models--"):
        return None
    return repo_in(root)


def repo_in(root: Path) -> str:
    """The id of the repository that the cache keeps in this folder."""
    return root.name.removeprefix("models--").replace("--", "/")


def listing_path(snapshot: Path) -> Path:
    """Where pyggml keeps the names of a commit's files, one to a line."""
    return snapshot.parents[1] / ".pyggml-files-v1" / snapshot.name


def keep_listing(snapshot: Path, names: list[str]) -> None:
    """huggingface_hub keeps no list when it fetches single files, and reading its lists takes a slow import."""
    path = listing_path(snapshot)
    with contextlib.suppress(OSError):  # with a cache that we cannot write to, the next process asks again
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as draft:
            draft.write_text("\n".join(names), "utf-8")


def listed_files(snapshot: Path) -> list[str] | None:
    """The commit's files, from our list or from the one that `hf download` keeps, or None without either."""
    with contextlib.suppress(OSError, UnicodeError):
        return listing_path(snapshot).read_text("utf-8").split("\n")
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    root = snapshot.parents[1]  # CACHE/models--OWNER--NAME
    repo = repo_in(root)
    with contextlib.suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repo, revision=snapshot.name, cache_dir=root.parent)]
    return None


def files_in(snapshot: Path) -> list[str]:
    """The names of the files that are here. A link that leads nowhere is none."""
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if os.path.isfile(path)]


def lacking(snapshot: Path, *, weights: bool, embeds: bool) -> list[str]:
    """The files that would change results, are not here, and are not known not to exist.

    Without `weights`, only the tokenizer is wanted. With `embeds`, a decoder too is wanted with its pooling.
    """
    config = Settings.read(snapshot / "config.json", optional=True)
    has_modules = (snapshot / "modules.json").exists()
    classes = config.get("architectures", list, [])
    generates = not has_modules and (not classes or bool(_GENERATES.search(str(classes))))
    listed = listed_files(snapshot)

    names = _for_tokenizing(snapshot)
    if generates:
        names += _for_generating(snapshot, config)
        names += [name for name in listed or () if "chat_template" in name and name.endswith(".jinja")]
    if weights and (embeds or not generates):
        names += _for_embedding(snapshot) if has_modules else ["modules.json"]

    absent = [name for name in dict.fromkeys(names) if not (snapshot / name).exists()]
    if listed is not None:
        return [name for name in absent if name in listed]
    marks = snapshot.parents[1] / ".no_exist" / snapshot.name
    return [name for name in absent if not (marks / name).exists()]


def _tokenizer_config(snapshot: Path) -> Settings:
    return Settings.read(snapshot / "tokenizer_config.json", optional=True)


def _for_tokenizing(snapshot: Path) -> list[str]:
    names = ["tokenizer.json", "tokenizer_config.json"]
    if "added_tokens_decoder" not in _tokenizer_config(snapshot):  # which supersedes these
        names += ["special_tokens_map.json", "added_tokens.json"]
    return names


def _for_generating(snapshot: Path, config: Settings) -> list[str]:
    """transformers saves a template in one place, so the others count only until one is found."""
    names = ["generation_config.json"]
    if not (snapshot / "chat_template.jinja").exists() and "chat_template" not in _tokenizer_config(snapshot):
        names.append("chat_template.jinja")
        if "text_config" in config:  # only a multimodal model's processor has this file
            names.append("chat_template.json")
    return names


def _for_embedding(snapshot: Path) -> list[str]:
    names = ["config_sentence_transformers.json"]
    for kind, folder in modules(snapshot):
        names += [f"{folder.name}/{file}" for file in _MODULE_FILES.get(kind, ())]
    if not any(snapshot.glob("sentence_*_config.json")):
        names.append("sentence_bert_config.json")
    return names

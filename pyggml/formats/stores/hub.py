"""Download from the Hugging Face hub: only the files that are needed, and no request at all once they are here.

Other programs share the cache, and may have fetched any part of any commit. A file that is not there may be missing, or
may not exist. So the list of a commit's files is kept too: a snapshot is whole when it has all that we want of them.
"""

from __future__ import annotations

import contextlib
import re
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from pyggml.errors import ModelError
from pyggml.formats import families
from pyggml.formats.gguf.file_names import choose_gguf
from pyggml.formats.gguf.reader import split_names
from pyggml.formats.hf.safetensors_reader import INDEX, SINGLE, weight_files
from pyggml.formats.settings import Settings
from pyggml.formats.stores.downloads import download
from pyggml.formats.stores.hub_cache import files_in, keep_listing, lacking, listed_files, listing_path, repo_folder

HUB_ID = re.compile(
    r"(?P<site>(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>[A-Za-z0-9][\w.-]*/\w[\w.-]*)"
    r"(?(site)|(?i:(?<!\.gguf)(?<!\.safetensors)(?<!\.json)))/?(?::(?P<tag>[\w.-]+))?",  # those are mistyped paths
    re.ASCII,
)
PATIENCE = 5.0  # seconds to wait for the hub, when the cache has a model that can do without it

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_SETTINGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]*_*/config.json"),
)
_MODULE_WEIGHTS = "[1-9]*_*/model.safetensors"  # of sentence-transformers' later stages

Need = Literal["model", "tokenizer", "adapter"]
_ESSENTIAL: dict[Need, list[tuple[str, ...]]] = {  # one of each; a repository without them must have a GGUF file
    "model": [("config.json",), (SINGLE, INDEX)],
    "tokenizer": [TOKENIZER_FILES],
    "adapter": [(name,) for name in ADAPTER_FILES],
}


@dataclass(frozen=True)
class Cached:
    """What the cache has of one model."""

    found: Path | None  # what runs without the hub
    is_settled: bool = False  # whether the hub need not even be asked
    revision: str = "main"  # what to download otherwise
    gaps: dict[Path, list[str]] = field(default_factory=dict)  # the files that each partial snapshot lacks


def fetch(repo: str, tag: str | None, need: Need, *, embeds: bool = False) -> Path:
    """The cached GGUF file or checkpoint folder, downloaded first if any of it is missing.

    Without the hub, a part will do if it lacks nothing that changes results. With `embeds`, its pooling counts.
    """
    here = look_in_cache(repo, tag, need, embeds=embeds)
    if here.found and here.is_settled:
        return here.found
    try:
        return _download_or_retry(repo, here.revision, tag, need, PATIENCE if here.found else None)
    except Exception as error:  # the HTTP library, and so its exceptions, differs between versions of huggingface_hub
        if here.found:
            return here.found
        if isinstance(error, ModelError):
            raise
        if here.gaps:
            folder, names = next(iter(here.gaps.items()))
            raise _incomplete(repo, folder, names, error) from error
        raise ModelError(_explanation(repo, error)) from error


def look_in_cache(repo: str, tag: str | None, need: Need, *, embeds: bool = False) -> Cached:
    """What the cache has of a model. The hub is not asked."""
    main, *older = snapshots_of(repo)
    if found := _whole(main, tag, need):
        return Cached(found, is_settled=True)
    earlier = {folder: found for folder in older if (found := _whole(folder, tag, need))}
    partial = [] if tag else [folder for folder in (main, *older) if _runs(folder, need)]
    if main not in partial:
        # Fetching any one file moves main. A snapshot with our listing was main to us; others may be any commit.
        for folder, found in earlier.items():
            if listing_path(folder).exists():
                return Cached(found, is_settled=True)

    gaps = {folder: lacking(folder, weights=need == "model", embeds=embeds) for folder in partial if need != "adapter"}
    usable = [*earlier.values(), *(folder for folder in partial if not gaps.get(folder))]
    # Complete the commit whose weights are here, rather than change the model.
    revision = main.name if need != "tokenizer" and main in partial else "main"
    return Cached(usable[0] if usable else None, revision=revision, gaps=gaps)


def adapter_error(origin: object) -> ModelError:
    """The error for an adapter in a model's place."""
    return ModelError(f"{origin} is a LoRA adapter: give it as lora= or --lora, with its base model")


def _explanation(repo: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on its hub page, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{repo} is neither a local path nor a repository on the hub; if it is private, {log_in}"
    return f"{repo} is not a local path, and it could not be downloaded: {reason(error)}"


def _incomplete(repo: str, folder: Path, names: list[str], error: Exception) -> ModelError:
    return ModelError(
        f"the download of {repo} is incomplete: results may depend on {', '.join(names)}, which the cache lacks. "
        f"Load it once with the hub in reach; or, if the repository has no such files, give the folder {folder}. "
        f"The hub could not be asked: {reason(error)}"
    )


def reason(error: BaseException) -> str:
    """The first line of what the library says."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def snapshots_of(repo: str) -> list[Path]:
    """The main branch's folder, which may not exist, and then its earlier ones from the newest."""
    root = repo_folder(repo)
    branches = {}
    folders = []
    with contextlib.suppress(OSError):
        branches = {ref: ref.read_text(errors="replace").strip() for ref in root.glob("refs/**/*") if ref.is_file()}
        folders = sorted(root.glob("snapshots/*/"), key=lambda folder: -folder.stat().st_mtime)
    main = root / "snapshots" / (branches.get(root / "refs" / "main") or "none")
    return [main, *(folder for folder in folders if folder.name not in branches.values())]


def _whole(folder: Path, tag: str | None, need: Need) -> Path | None:
    """The model, if the snapshot has all of it."""
    if not tag and _runs(folder, need):
        if need == "adapter":
            return folder
        available = listed_files(folder)
        is_whole = available and all((folder / name).exists() for name in small_files(available, need))
        return folder if is_whole else None
    with contextlib.suppress(ModelError):
        first = choose_gguf(files_in(folder), tag, folder)
        if all((folder / name).exists() for name in split_names(first)):
            return folder / first
    return None


def _runs(folder: Path, need: Need) -> bool:
    """Whether the folder has the files that nothing can be done without."""
    if need == "tokenizer":
        return has_tokenizer(folder)
    names = ADAPTER_FILES if need == "adapter" else ("config.json", *(path.name for path in weight_files(folder)))
    return all((folder / name).exists() for name in names)


def has_tokenizer(folder: Path) -> bool:
    """Whether a checkpoint's folder has a vocabulary."""
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def small_files(available: list[str], need: Need) -> list[str]:
    """What a checkpoint needs beside its main weights."""
    if need == "adapter":
        return list(ADAPTER_FILES)
    vocabulary = ("tokenizer.json",) if "tokenizer.json" in available else (*TOKENIZER_FILES, "merges.txt")
    patterns = (*_SETTINGS, *vocabulary, *([_MODULE_WEIGHTS] if need == "model" else []))
    return [name for pattern in patterns for name in available if fnmatchcase(name, pattern)]


def list_files(repo: str, revision: str, timeout: float | None) -> list[str]:
    """The library's call has no time limit, and a network that drops packets would hold it for minutes."""
    from huggingface_hub import list_repo_files

    answer: Future[list[str]] = Future()

    def ask() -> None:
        try:
            answer.set_result(list_repo_files(repo, revision=revision))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer.result(timeout)


def _download_or_retry(repo: str, revision: str, tag: str | None, need: Need, timeout: float | None) -> Path:
    """The revision may be gone, and main may move during a download. The second try is of main as it is then."""
    from huggingface_hub.errors import RevisionNotFoundError

    for attempt in (revision, "main"):
        with contextlib.suppress(RevisionNotFoundError):
            if found := _download(repo, attempt, tag, need, timeout):
                return found
    raise OSError("its main branch is missing, or keeps changing")


def _download(repo: str, revision: str, tag: str | None, need: Need, timeout: float | None) -> Path | None:
    """The model, or None if its files came from different commits because the branch moved meanwhile."""
    from pyggml.formats.stores.rehearsal import rehearsing

    folders: set[Path] = set()

    def get(names: list[str]) -> Path:
        for name in names:
            path = download(repo, name, revision)
            folder = path.parents[name.count("/")]
            folders.add(folder)
        return folder

    def get_weights(names: list[str]) -> Path:
        with rehearsing(names[0]):
            return get(names)

    available = list_files(repo, revision, timeout)
    has_essentials = all(set(either).intersection(available) for either in _ESSENTIAL[need])
    if tag or not has_essentials:
        if need == "model" and not tag and ADAPTER_FILES[0] in available:
            raise adapter_error(repo)
        first = choose_gguf(available, tag, repo)
        folder = get_weights(split_names(first))
        found = folder / first
    else:
        found = folder = get(small_files(available, need))
        if need == "model" and len(folders) == 1:
            families.checkpoint_for(Settings.read(folder / "config.json"))  # refuse it now, before fetching gigabytes
            if SINGLE in available:
                get_weights([SINGLE])
            else:
                get([INDEX])
                get_weights([path.name for path in weight_files(folder)])
    if len(folders) > 1:
        return None
    keep_listing(folder, available)
    return found

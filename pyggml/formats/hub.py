"""Download from the Hugging Face hub: only the files that are needed, and no request at all once they are here."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from pyggml.errors import ModelError
from pyggml.formats import checkpoint_config
from pyggml.formats.gguf_reader import SPLIT_SUFFIX, split_names
from pyggml.formats.safetensors_reader import INDEX, SINGLE, weight_files
from pyggml.formats.settings import Settings

HUB_ID = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repo>[A-Za-z0-9][\w.-]*/\w[\w.-]*)(?<!\.gguf)(?<!\.safetensors)/?(?::(?P<tag>[\w.-]+))?",
    re.ASCII,
)
DEFAULT_TAG = "Q4_K_M"

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",  # after the others, so that it shows that they have all arrived
)


def fetch(repo: str, tag: str | None, *, weights: bool = True) -> Path:
    """The cached GGUF file or checkpoint folder, downloaded first if any of it is missing."""
    if found := _cached(repo, tag, weights):
        return found
    from huggingface_hub import errors

    try:
        return _download(repo, tag, weights)
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated: accept its terms on its hub page, then log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repo} is neither a local path nor a repository on the hub; "
            "if it is private, log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except ModelError:
        raise
    except Exception as error:  # the HTTP library, and so its exceptions, differs between versions of huggingface_hub
        if not tag and (folder := _snapshot(repo)) and _has_weights(folder):
            return folder  # without a tokenizer, which cannot be had now
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{repo} is not a local path, and it could not be downloaded: {reason}") from error


def choose_gguf(names: Iterable[str], tag: str | None, origin: object) -> str:
    """The first part of the model that `tag` names. With no tag: the only model, or else the Q4_K_M one."""
    models = sorted({split_names(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name})
    if not models:
        raise ModelError(f"{origin} has no GGUF file" + ("" if tag else " and no safetensors checkpoint"))
    if not tag and len(models) == 1:
        return models[0]
    ending = re.compile(rf"(^|[-._/]){re.escape((tag or DEFAULT_TAG).removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    if not (found := [name for name in models if ending.search(SPLIT_SUFFIX.sub(".gguf", name))]):
        raise ModelError(f"{origin} has no {tag or DEFAULT_TAG} file; choose one of: {', '.join(models)}")
    return min(found, key=len)


def _snapshot(repo: str) -> Path | None:
    """The cache's folder for the main branch. Its layout is documented, and the library's lookup is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    try:
        return root / "snapshots" / (root / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _has_weights(folder: Path) -> bool:
    return all(path.exists() for path in (folder / "config.json", *weight_files(folder)))


def _cached(repo: str, tag: str | None, weights: bool) -> Path | None:
    if (folder := _snapshot(repo)) is None:
        return None
    if not tag and (folder / "tokenizer.json").exists() and (not weights or _has_weights(folder)):
        return folder
    try:
        first = choose_gguf((path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")), tag, repo)
    except ModelError:
        return None
    return folder / first if all((folder / name).exists() for name in split_names(first)) else None


def _download(repo: str, tag: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    def get(names: Iterable[str]) -> Path:
        return [Path(hf_hub_download(repo, name)) for name in names][0]  # noqa: RUF015 - each one is downloaded

    available = list_repo_files(repo)
    needed = [{"config.json"}, {SINGLE, INDEX}] if weights else [{"tokenizer.json"}]
    if tag or not all(either.intersection(available) for either in needed):
        return get(split_names(choose_gguf(available, tag, repo)))
    folder = get(name for name in _SMALL_FILES if name in available).parent
    if weights:  # refuse an unsupported model before fetching gigabytes
        checkpoint_config.translate(*checkpoint_config.complete(Settings.read(folder / "config.json")))
        get([SINGLE if SINGLE in available else INDEX])
        get(path.name for path in weight_files(folder))
    return folder

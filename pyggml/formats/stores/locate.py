"""Find the files of whatever names a model: a file, a folder, a hub id or a model in Ollama's store."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from pyggml.errors import ModelError
from pyggml.formats.gguf.file_names import choose_gguf, gguf_models
from pyggml.formats.gguf.reader import read_metadata
from pyggml.formats.hf.safetensors_reader import INDEX, SINGLE, weight_files
from pyggml.formats.stores import hub, ollama
from pyggml.formats.stores.hub import ADAPTER_FILES, TOKENIZER_FILES, Need

__all__ = ["TOKENIZER_FILES", "Source", "hub_model", "locate", "locate_adapter"]

Source = str | os.PathLike[str]

# Any of these shows that a folder is a checkpoint with what is needed, whatever GGUF files it also holds.
_MARKS: dict[Need, tuple[str, ...]] = {
    "model": (SINGLE, INDEX),
    "tokenizer": ("tokenizer.json", INDEX),
    "adapter": ("adapter_model.safetensors",),
}
_JSON_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "modules.json", INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
)


def locate(source: Source, *, weights: bool = True, embeds: bool = False) -> tuple[Path, str]:
    """A GGUF file or a checkpoint's folder, and a name for it. A local path wins over any other reading."""
    return _find(source, "model" if weights else "tokenizer", embeds=embeds)


def locate_adapter(source: Source) -> Path:
    """A LoRA adapter's GGUF file or PEFT folder."""
    return _find(source, "adapter")[0]


def hub_model(source: str, verb: str) -> tuple[str, str | None]:
    """The repository and the tag, for a command that only works on the hub's cache, such as "pull" or "rm"."""
    if os.path.lexists(os.path.expanduser(source)):
        raise ModelError(f"{source!r:.300} is a local path, and `pyggml {verb}` only takes a model of the hub")
    if source.startswith(ollama.PREFIX):
        name = shlex.quote(source.removeprefix(ollama.PREFIX))
        raise ModelError(f"pyggml never changes Ollama's store; run `ollama {verb} {name:.200}`")
    match = hub.HUB_ID.fullmatch(source)
    if not match:
        instead = f"for a model of Ollama's, run `ollama {verb}`"
        raise ModelError(f"{source!r:.300} is no hub id, such as owner/name or owner/name:Q4_K_M; {instead}")
    return match["repo"], match["tag"]


def _find(source: Source, need: Need, *, embeds: bool = False) -> tuple[Path, str]:
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.exists(path):
        try:
            if not path.is_dir() and path.suffix.lower() in (".safetensors", ".json"):
                path = _folder_of(path, need)
            if path.is_dir():
                path = _inside(path, need)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error
        return path, path.name
    if os.path.islink(path):
        raise ModelError(f"{path} is a link to {os.readlink(path)}, which does not exist")
    if isinstance(source, str) and text.startswith(ollama.PREFIX):
        return ollama.find(text.removeprefix(ollama.PREFIX))
    if isinstance(source, str) and (match := hub.HUB_ID.fullmatch(text)):
        return hub.fetch(match["repo"], match["tag"], need, embeds=embeds), match["repo"].partition("/")[2]
    raise ModelError(
        f"there is no file or folder {text!r:.300}; give a GGUF file, a checkpoint folder, "
        "a hub id such as owner/name or owner/name:Q4_K_M, or ollama:name:tag"
    )


def _folder_of(file: Path, need: Need) -> Path:
    """A checkpoint's file stands for its folder, unless the folder would be read without it."""
    weights = [ADAPTER_FILES[1]] if need == "adapter" else [path.name for path in weight_files(file.parent)]
    if file.name.lower() in (name.lower() for name in (*weights, *_JSON_FILES)):
        return file.parent
    if file.name == ADAPTER_FILES[1]:
        raise hub.adapter_error(file)
    raise ModelError(
        f"{file} would not be read, since a checkpoint's files have fixed names, such as config.json and "
        f"{weights[0]}; give its folder, or put it in a copy of the folder under such a name"
    )


def _inside(folder: Path, need: Need) -> Path:
    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    if has(*_MARKS[need]):
        return folder
    if need == "model" and has(*ADAPTER_FILES) and not has("config.json"):
        raise hub.adapter_error(folder)
    names = gguf_models(file.name for file in folder.iterdir() if file.is_file())
    if not names and not has("config.json"):  # large models have a folder for each type, as in Q8_0/name-Q8_0.gguf
        names = gguf_models(file.relative_to(folder).as_posix() for file in folder.glob("*/*") if file.is_file())
        names = [name for name in names if name.partition("/")[0].lower() in name.partition("/")[2].lower()]
    if len(names) > 1:
        names = [name for name in names if _is_adapter(folder / name) == (need == "adapter")]
    if names:
        return folder / choose_gguf(names, None, folder)
    if need == "adapter" and not has(*ADAPTER_FILES):
        raise ModelError(f"{folder} is not an adapter's folder: it has neither adapter_config.json nor a GGUF adapter")
    has_vocabulary = need == "tokenizer" and has(*TOKENIZER_FILES)
    if need != "adapter" and not has("config.json") and not has_vocabulary:
        raise ModelError(f"{folder} is not a model's folder: it has neither config.json nor a GGUF file")
    return folder


def _is_adapter(path: Path) -> bool:
    """A merged model may be named like one, so only its header tells."""
    named_so = any(word in path.name.lower() for word in ("lora", "adapter"))
    return named_so and read_metadata(path).get("general.type") == "adapter"

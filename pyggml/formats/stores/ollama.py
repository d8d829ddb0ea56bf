"""Models in Ollama's local store, with the template and settings that it keeps beside their weights."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from pyggml.errors import ModelError
from pyggml.formats.settings import Settings, read_small_file
from pyggml.formats.stores.gemma4_chat import gemma4_template
from pyggml.formats.stores.go_template import to_jinja
from pyggml.formats.stores.ollama_manifests import manifests_in, short_name, variants

PREFIX = "ollama:"

_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where Linux's installer puts it
_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repeat_penalty": "penalty_repeat"}


def find(name: str) -> tuple[Path, str]:
    """The GGUF blob of a model such as "gemma3:4b", and its name as `ollama list` shows it."""
    model = short_name(name.lower())
    wanted = model if ":" in model.rpartition("/")[2] else f"{model}:latest"
    present = all_manifests()
    for listed, manifest in present.items():
        if listed.lower() == wanted:
            return runnable_parts(manifest, listed)["model"], listed
    others = f"; it has {', '.join(present):.500}" if present else ", or set OLLAMA_MODELS to its folder"
    raise ModelError(
        f"{name!r:.200} is not in Ollama's store at {' or '.join(map(str, _stores()))}; run `ollama pull`{others}"
    )


def all_manifests() -> dict[str, Path]:
    """The manifests of every model that Ollama has, by name."""
    return {name: path for store in reversed(_stores()) for name, path in manifests_in(store).items()}


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip(" \"'")
    folders = [chosen] if chosen else ["~/.ollama/models", _SERVICE_STORE]
    return [Path(os.path.expanduser(folder)) for folder in folders]


def runnable_parts(manifest: Path, name: str) -> dict[str, Path]:
    """A model's blobs by kind, unless it cannot be run by its name."""
    parts = _parts(manifest)
    if "adapter" in parts:
        raise ModelError(f"Ollama's {name} has an adapter; load {parts.get('model')} with lora={parts['adapter']}")
    if "model" not in parts:
        raise ModelError(f"Ollama's {name} has no GGUF weights here; cloud and MLX models cannot be run")
    return parts


def is_blob(path: Path) -> bool:
    """Whether the file lies in a store. The hub's cache has blobs too, under bare hashes."""
    return path.parent.name == "blobs" and path.name.startswith("sha256")


def projector(blob: Path, name: str) -> Path | None:
    """The mmproj file that the store keeps for a model's blob, if any."""
    return _parts_with(blob, name).get("projector")


def draft_head(blob: Path, name: str) -> Path | None:
    """As `projector`, for a draft head in a file of its own."""
    return _parts_with(blob, name).get("draft")


def _parts_with(blob: Path, name: str) -> dict[str, Path]:
    manifests = manifests_in(blob.parents[1])
    return _parts(manifests[name]) if name in manifests else _parts_beside(blob, manifests)


def completed(metadata: dict[str, Any], path: Path, name: str) -> dict[str, Any]:
    """The metadata with what Ollama keeps beside a blob: its template, system prompt and parameters.

    Several models may share one blob. So without the `name` of one, only a template and stops are taken.
    """
    is_gemma4 = metadata.get("general.architecture") == "gemma4"
    if not is_blob(path):
        is_copied_blob = is_gemma4 and metadata.get("tokenizer.ggml.model") == "llama"  # as only Ollama's files say
        return {_TEMPLATE: gemma4_template(metadata)} | metadata if is_copied_blob else metadata
    manifests = manifests_in(path.parents[1])
    is_named = name in manifests
    parts = _parts(manifests[name]) if is_named else _parts_beside(path, manifests)
    parameters = Settings.read(parts["params"]) if "params" in parts else Settings({}, path)
    keys: dict[str, Any] = {}

    template = metadata.get(_TEMPLATE) or None
    if template is None and "template" in parts:
        template = to_jinja(_text(parts["template"]))
    if template is None and is_gemma4:
        template = gemma4_template(metadata)
    if isinstance(template, str):
        keys[_TEMPLATE] = _opening(parts) + template if is_named else template
    keys |= _stop_keys(parameters, Settings(metadata, path))
    if is_named:
        keys |= _sampling_keys(parameters)
    return metadata | keys


def _stop_keys(parameters: Settings, vocabulary: Settings) -> dict[str, Any]:
    """The stop texts that are special tokens join the end tokens. The others are the default stop strings."""
    stops = [stop for stop in parameters.get("stop", list, []) if stop and isinstance(stop, str)]
    tokens = vocabulary.get("tokenizer.ggml.tokens", list, [])
    kinds = vocabulary.get("tokenizer.ggml.token_type", list, [])  # 1 is an ordinary token
    ids = [id for id, (token, kind) in enumerate(zip(tokens, kinds, strict=False)) if kind != 1 and token in stops]
    keys: dict[str, Any] = {}
    if ids:
        keys["tokenizer.ggml.eos_token_ids"] = vocabulary.get("tokenizer.ggml.eos_token_ids", list, []) + ids
    special = {tokens[id] for id in ids}
    if texts := [stop for stop in stops if stop not in special]:
        keys["general.sampling.stop"] = texts
    return keys


def _sampling_keys(parameters: Settings) -> dict[str, Any]:
    values = {key: parameters.get(name, float) for name, key in _SAMPLING.items() if name in parameters}
    top_k = parameters.values.get("top_k")
    if type(top_k) is int:
        values["top_k"] = max(top_k, 0)
    return {f"general.sampling.{key}": value for key, value in values.items()}


def _parts(manifest: Path) -> dict[str, Path]:
    """The blobs of the first form of the model whose GGUF weights are here."""
    with_weights = [parts for parts in variants(manifest) if "model" in parts]
    present = [parts for parts in with_weights if parts["model"].exists()]
    return next(iter(present or with_weights), {})


def _parts_beside(blob: Path, manifests: dict[str, Path]) -> dict[str, Path]:
    """The parts of the first model that uses the blob: the one that was pulled, from which any others were made."""
    for manifest in sorted(manifests.values(), key=lambda path: path.lstat().st_mtime):
        with contextlib.suppress(ModelError):
            for parts in variants(manifest):
                if parts.get("model") == blob:
                    return {kind: path for kind, path in parts.items() if path.exists()}
    return {}


def _opening(parts: dict[str, Path]) -> str:
    """Jinja that puts a Modelfile's MESSAGE lines first, and its SYSTEM unless the chat starts with its own."""
    opening = ""
    if "messages" in parts:
        try:
            given = [{key: str(m[key]) for key in ("role", "content")} for m in json.loads(_text(parts["messages"]))]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ModelError(f"{parts['messages']} should hold a list of messages; pull the model again") from error
        opening = f"{{% set messages = {json.dumps(given, ensure_ascii=False)} + messages %}}"
    if "system" in parts:
        system = json.dumps([{"role": "system", "content": _text(parts["system"])}], ensure_ascii=False)
        opening = f'{{% set own_system = messages[0].role == "system" %}}{opening}'
        opening += f"{{% set messages = messages if own_system else {system} + messages %}}"
    if opening:
        opening += '{{ "" }}'  # a block would swallow a newline after it
    return opening


def _text(path: Path) -> str:
    return read_small_file(path).decode(errors="replace")

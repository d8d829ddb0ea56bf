"""Finds a model's family. pyggml_models stands on pyggml, so it is loaded by name on first use, as a plugin is."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyggml.formats.hf.checkpoint import ORDERING_PREFIX, Checkpoint
from pyggml.formats.hf.tower_checkpoint import TowerCheckpoint
from pyggml.formats.settings import Settings
from pyggml.formats.stored import ModelFiles

HOW_TO_ADD = "docs/adding-a-model.md in pyggml's source repository shows how to add one"

_NEVER_READ_BY_LLAMA_CPP = ("rope.scaling.yarn_attn_factor",)  # in the families that pyggml has


def _tables() -> Any:
    return importlib.import_module("pyggml_models")


def _registered(table: dict[str, Any], settings: Settings, key: str, what: str) -> Any:
    """The table's entry for the name under `key`. A refusal says `what` the file is."""
    name = settings.get(key, str)
    if name not in table:
        raise settings.error(f"this is {what} {name!r:.60}, which is not supported; {HOW_TO_ADD}")
    return table[name]


def architecture_of(files: ModelFiles) -> Any:
    """The class that runs the model."""
    if files.metadata.get("general.architecture") == "clip":
        raise files.settings.error("this is a vision tower: give it as mmproj= or --mmproj, with its text model")
    settings = Settings(files.metadata, files.name)
    return _registered(_tables().ARCHITECTURES, settings, "general.architecture", "a GGUF model of the architecture")


def is_draft_head(architecture: str) -> bool:
    """Whether files of this architecture only guess for another model."""
    return bool(getattr(_tables().ARCHITECTURES.get(architecture), "is_draft_head", False))


def checkpoint_for(config: Settings) -> Checkpoint:
    """The translation of a checkpoint with this config.json, which is refused now if it is not supported."""
    architecture, translation = _registered(_tables().CHECKPOINTS, config, "model_type", "a checkpoint of the type")
    checkpoint: Checkpoint = translation(architecture, config)
    checkpoint.settings  # noqa: B018 - checks them
    return checkpoint


def tower_of(files: ModelFiles) -> Any:
    """The class that runs the tower in an mmproj file."""
    settings = Settings(files.metadata, files.name)
    key = "clip.vision.projector_type" if "clip.vision.projector_type" in settings else "clip.projector_type"
    return _registered(_tables().TOWERS, settings, key, "a vision tower of the projector type")


def tower_checkpoint_for(config: Settings) -> Callable[[Path, int], TowerCheckpoint] | None:
    """What translates the tower of a checkpoint with this config.json, given its folder and the text model's width."""
    found = _tables().TOWER_CHECKPOINTS.get(config.get("model_type", str))
    if found is None:
        return None
    projector_type, translation = found
    return functools.partial(translation, projector_type)


def inner_tower_for(files: ModelFiles) -> Callable[[ModelFiles], ModelFiles] | None:
    """What makes an mmproj of the tower inside this model's file, if its layout is known."""
    readers: dict[str, Callable[[ModelFiles], ModelFiles]] = _tables().INNER_TOWERS
    return readers.get(str(files.metadata.get("general.architecture")))


def translation_of(files: ModelFiles, *, with_tower: bool = False) -> Checkpoint:
    """How this model's checkpoint was translated, even if it came as a GGUF file, perhaps one `with_tower`."""
    if files.folder:
        return checkpoint_for(Settings.read(files.folder / "config.json"))
    architecture_of(files)  # refuses an unknown one
    model_types = [*(_tables().TOWER_CHECKPOINTS if with_tower else ()), *_tables().CHECKPOINTS]
    noted = [key for key in files.metadata if key.startswith(ORDERING_PREFIX)]
    config = {key.removeprefix(ORDERING_PREFIX): files.metadata[key] for key in noted}
    for architecture, translation in filter(None, map(_tables().CHECKPOINTS.get, model_types)):
        if architecture == files.metadata["general.architecture"]:
            checkpoint: Checkpoint = translation(architecture, Settings(config, files.name))
            checkpoint.settings = files.settings
            return checkpoint
    raise files.settings.error("its architecture was registered without checkpoints, so it takes only GGUF adapters")


def upgraded(files: ModelFiles) -> ModelFiles:
    """The model in the layout that its architecture reads, if an older or another converter wrote it."""
    upgrade = _tables().UPGRADES.get(str(files.metadata.get("general.architecture")))
    return upgrade(files) if upgrade else files


def ignored_by_llama_cpp(metadata: dict[str, Any]) -> list[str]:
    """The settings that differ from what llama.cpp assumes without reading them."""
    files = ModelFiles("", metadata, {})
    keys = dict(files.settings.values)

    def differs(value: Any, usual: Any) -> bool:
        return not math.isclose(value, usual, rel_tol=1e-5) if isinstance(value, float) else bool(value != usual)

    assumed = architecture_of(files).assumed_by_llama_cpp(keys)
    ignored = [key for key, usual in assumed.items() if differs(keys.get(key, usual), usual)]
    return ignored + [key for key in _NEVER_READ_BY_LLAMA_CPP if key in keys]

"""Find and open a model's vision tower: in its checkpoint, in an mmproj file, or inside the model's own file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from pyggml.errors import ModelError
from pyggml.formats import families
from pyggml.formats.gguf import reader
from pyggml.formats.gguf.file_names import gguf_models
from pyggml.formats.gguf.tower_names import stem, tower_files, towers_for
from pyggml.formats.hf.checkpoint import IN_A_TOWER
from pyggml.formats.hf.safetensors_reader import read_safetensors
from pyggml.formats.hf.tower_checkpoint import PROCESSOR_FILES
from pyggml.formats.mixes import Mix
from pyggml.formats.settings import Settings
from pyggml.formats.stored import ModelFiles, keeps_precision
from pyggml.formats.stores import ollama
from pyggml.formats.stores.locate import Source, locate_adapter
from pyggml.formats.stores.snapshots import Snapshot
from pyggml.graph.types import F16, F32, Q8_0, Type

Opener = Callable[[], ModelFiles]

_GIVE = "give its tower as mmproj= or --mmproj"


class NoTowerError(ModelError):
    """Nothing suggests that the model has a tower."""


class TowerSource:
    """Where a model's tower is. `mmproj` is its file, None to look for one, or False to do without.

    `mix` and `lora` are those that the model was loaded with. Nothing is looked for until it is asked for.
    """

    def __init__(
        self,
        model: ModelFiles,
        mmproj: Source | Literal[False] | None = None,
        *,
        mix: Mix | None = None,
        lora: Source | None = None,
    ) -> None:
        self._model = replace(model, tensors={})  # which would keep the weights mapped
        self._has_inner_weights = any(name.startswith("v.") for name in model.tensors)
        self._is_wanted = mmproj is not False
        self._given = None if mmproj is None or mmproj is False else _checked_path(mmproj)
        self._mix = mix
        self._adapter = None if lora is None else locate_adapter(lora)

    def exists(self) -> bool:
        """Whether there is a tower to open. Nothing is downloaded."""
        try:
            self._find()
        except ModelError:
            return False
        return True

    def open(self) -> ModelFiles:
        """The tower as an mmproj file holds it, downloaded first if need be. No weight is read."""
        files = self._fitting(self._find()())
        if self._adapter and _changes_tower(self._adapter):
            raise self._blind(
                "its adapter also changes the vision tower, which lora= does not do; merge the adapter into the "
                "checkpoint with PEFT's merge_and_unload"
            )
        return converted_tower(files, self._mix) if self._mix else files

    def _find(self) -> Opener:
        """What opens the tower. Without one, the error says why."""
        model = self._model
        if not self._is_wanted:
            raise self._blind("it was loaded without its tower; leave out mmproj=False or --no-mmproj", NoTowerError)
        if self._given:
            return partial(_read_mmproj, self._given)
        if model.folder:
            return self._in_checkpoint(model.folder)
        if not model.paths:
            raise self._blind("it came from no file", NoTowerError)
        path = model.paths[0]
        if ollama.is_blob(path):
            projector = ollama.projector(path, model.name)
            return self._found(projector) if projector else self._inside(path)
        try:
            return self._beside(path)
        except ModelError:
            if self._has_inner_tower:
                return self._inside(path)
            raise

    @property
    def _n_embd(self) -> int:
        return self._model.settings.size("embedding_length")

    @property
    def _has_inner_tower(self) -> bool:
        return self._has_inner_weights or "vision.block_count" in self._model.settings

    def _fitting(self, files: ModelFiles) -> ModelFiles:
        """The tower, unless it is of an unknown kind or has rows of another width."""
        families.tower_of(files)
        width = Settings(files.metadata, files.name).size("clip.vision.projection_dim")
        if width != self._n_embd:
            raise ModelError(
                f"the tower {files.name} does not belong to {self._model.name}: its rows have {width} values, and the "
                f"model's {self._n_embd}; {_GIVE}"
            )
        return files

    def _found(self, path: Path) -> Opener:
        """A file that nobody asked for counts only if its header fits."""
        files = self._fitting(_read_mmproj(path))
        return lambda: files

    def _in_checkpoint(self, folder: Path) -> Opener:
        config = Settings.read(folder / "config.json")
        if "vision_config" not in config:
            raise self._blind("it is a text model; use one with a vision tower, such as SmolVLM", NoTowerError)
        translation = families.tower_checkpoint_for(config)
        if translation is None:
            model_type = config.get("model_type", str)
            raise self._blind(f"the vision tower of {model_type!r:.60} is not supported; {families.HOW_TO_ADD}")

        def read() -> ModelFiles:
            if snapshot := Snapshot.holding(folder):
                snapshot.complete(PROCESSOR_FILES)
            return translation(folder, self._n_embd).read(self._model.name)

        return read

    def _inside(self, path: Path) -> Opener:
        if not self._has_inner_tower:
            raise self._blind(f"Ollama has no vision tower for it; if there is one, {_GIVE}", NoTowerError)
        extract = families.inner_tower_for(self._model)
        if extract is None:
            raise self._blind(
                "its file holds a vision tower in a layout of Ollama's that is not supported; get the model with its "
                "mmproj file from the hub"
            )
        return lambda: extract(replace(reader.read_gguf(path), name=self._model.name))

    def _beside(self, path: Path) -> Opener:
        snapshot = Snapshot.holding(path)
        if snapshot is None:
            return self._found(self._in_folder(path))
        here = [file.relative_to(snapshot.folder).as_posix() for file in snapshot.folder.rglob("*")]
        known = snapshot.known_files()

        def choose(listed: list[str]) -> str:
            towers = tower_files([*here, *listed])
            # A repository's models share its tower, unless that is named after one of them.
            rivals = [name for name in gguf_models([*here, *listed]) if stem(name) in map(stem, towers)]
            own = self._own(path.name, towers, rivals, snapshot.repo)
            return next((name for name in own if name in here), own[0])

        might_see = "image" in str(self._model.metadata.get("tokenizer.chat_template"))
        if known is None and might_see and not tower_files(here):  # another program downloaded the model
            return lambda: _read_mmproj(snapshot.fetch(choose(snapshot.files())))
        name = choose(known or [])
        return lambda: _read_mmproj(snapshot.fetch(name))

    def _in_folder(self, path: Path) -> Path:
        folder = path.parent
        names = _names_in(folder)
        if not tower_files(names) and not stem(folder.name):  # a folder for one type, as in Q8_0/name-Q8_0.gguf
            folder = folder.parent
            names = _names_in(folder)
        towers = tower_files(names)
        models = gguf_models(names)
        if not towers_for(path.name, towers, models):
            title = self._model.metadata.get("general.name")
            namesakes = [name for name in towers if title and _title(folder / name) == title]
            if namesakes:
                return folder / namesakes[0]
        return folder / self._own(path.name, towers, models, folder)[0]

    def _own(self, model: str, towers: list[str], models: list[str], place: object) -> list[str]:
        if not towers:
            raise self._blind(f"{place} has no mmproj file; if it is a vision model, {_GIVE}", NoTowerError)
        own = towers_for(model, towers, models)
        if not own:
            raise self._blind(f"no mmproj file in {place} is named after it ({', '.join(towers):.300}); {_GIVE}")
        return own

    def _blind(self, reason: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind(f"{self._model.name} cannot see pictures: {reason}")


def converted_tower(files: ModelFiles, mix: Mix) -> ModelFiles:
    """The tower for a model of that mix. Its blocks get no fewer than 8 bits, and the rest stays in floats."""
    usual = Q8_0 if mix.usual.is_quantized else mix.usual
    floats = F16 if usual is Q8_0 else usual
    tensors = {}
    for name, tensor in files.tensors.items():
        type: Type = floats
        if keeps_precision(name, tensor) or (len(tensor.ne) > 2 and usual is not F16):  # llama.cpp's convolution
            type = F32
        elif name.startswith("v.blk.") and tensor.ne[0] % usual.block_size == 0:
            type = usual
        tensors[name] = tensor.converted(type)
    return replace(files, tensors=tensors)


def _checked_path(mmproj: Source) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(mmproj)))
    if not os.path.isfile(path):
        raise ModelError(f"there is no file {os.fspath(mmproj)!r:.300}; mmproj is the GGUF file of a vision tower")
    return path


def _read_mmproj(path: Path) -> ModelFiles:
    files = reader.read_gguf(path)
    if files.metadata.get("general.architecture") != "clip" or "clip.vision.block_count" not in files.metadata:
        raise ModelError(f"{path} is not the mmproj file of a vision tower; those usually have mmproj in their names")
    return files


def _names_in(folder: Path) -> list[str]:
    try:
        return [file.name for file in folder.iterdir() if file.is_file()]
    except OSError:  # a folder may let us open a file, and not list it
        return []


def _title(path: Path) -> object:
    try:
        return reader.read_metadata(path).get("general.name")
    except ModelError:  # perhaps another model's, which is still downloading
        return None


def _changes_tower(adapter: Path) -> bool:
    """PEFT also puts factors on a tower that training never reaches. Their B stays zero."""
    if not adapter.is_dir():
        return False
    weights = read_safetensors(adapter / "adapter_model.safetensors", skip=lambda name: not re.search(IN_A_TOWER, name))
    return any(".lora_A" not in name and tensor.floats().any() for name, tensor in weights.items())

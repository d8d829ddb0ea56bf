"""`pyggml convert`."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import pyggml as gg
from pyggml.cli.options import Source
from pyggml.cli.outputs import Force, check_output, files_of, model_files_at
from pyggml.cli.terminal import note, progress_bar, size
from pyggml.formats import ModelFiles, families, open_model
from pyggml.formats.draft_heads import without_head
from pyggml.formats.gguf.tower_names import tower_name
from pyggml.formats.mixes import MIXES, as_mix
from pyggml.formats.towers import NoTowerError, TowerSource, converted_tower


def convert(
    source: Source,
    destination: Annotated[
        Path | None, Argument(metavar="[OUTPUT]", help="The file or folder to write to.  [default: ./NAME-TYPE.gguf]")
    ] = None,
    outfile: Annotated[Path | None, Option("--outfile", "-o", help="The same as OUTPUT.")] = None,
    outtype: Annotated[str, Option("--outtype", "--type", help=f"One of {', '.join(MIXES).lower()}.")] = "f16",
    force: Force = False,
    mmproj: Annotated[
        str | None, Option("-mm", "--mmproj", help="The vision tower's GGUF file, if it is not beside the model.")
    ] = None,
    no_mmproj: Annotated[bool, Option("--no-mmproj", help="Leave the vision tower out.")] = False,
) -> None:
    """Write a model as a GGUF file, and any vision tower as mmproj-OUTPUT. llama.cpp also runs them."""
    from pyggml.formats.hf.sentence_transformers import with_modules
    from pyggml.runtime.embed.encoder import is_encoder
    from pyggml.runtime.loaded import is_draft_head

    mix = as_mix(outtype)
    if destination and outfile:
        given = f"{destination} and {outfile}"
        raise ValueError(f"convert takes one model and one output, but was given {given} as outputs")
    if mmproj is not None and no_mmproj:
        raise ValueError("give --mmproj or --no-mmproj, not both")
    path = (destination or outfile or Path()).expanduser()
    if not path.is_dir():  # before a download
        _check_destination(path, force=force, inputs=model_files_at(Path(os.path.expanduser(source))))
    files = open_model(source, embeds=True)  # the result must not lack the pooling, if the model has any
    if path.is_dir():
        path /= re.sub("[:/]", "-", f"{files.name}-{mix}.gguf")
    _check_destination(path, force=force, inputs=files_of(files))

    # Loading checks the weights against the settings.
    embeds = is_encoder(files)
    tower = None
    if embeds:
        gg.Encoder(source).close()
        files = with_modules(files)
    elif not is_draft_head(files):  # which can be checked only beside its model
        tower = _checked_tower(source, files, False if no_mmproj else mmproj)
        files = _without_broken_head(files)
    tower_path = path.with_name(tower_name(path.name))
    if tower:
        for output in (path, tower_path):
            check_output(output, force=force, inputs=files_of(files) + files_of(tower))

    metadata = files.metadata | {"general.file_type": mix.file_type, "general.quantization_version": 2}
    metadata |= _tokenizer_keys(files)
    converted = replace(mix.applied(files), metadata=metadata)
    _warn_of_losses(files, converted, embeds=embeds)
    _write(converted, path, force=force)
    if tower:
        file_type = as_mix("q8_0").file_type if mix.usual.is_quantized else mix.file_type
        metadata = tower.metadata | {"general.file_type": file_type, "general.quantization_version": 2}
        _write(replace(converted_tower(tower, mix), metadata=metadata), tower_path, force=force)


def _checked_tower(source: str, files: ModelFiles, mmproj: str | Literal[False] | None) -> ModelFiles | None:
    """Loads the model and its tower. One that was not asked for and cannot be read is left out."""
    with gg.load(source, mmproj=mmproj) as model:
        try:
            model.tower  # noqa: B018 - checks it
        except NoTowerError:
            return None
        except gg.ModelError as error:
            if mmproj:
                raise
            note(f"warning: only the text model is written: {error}")
            return None
    return TowerSource(files, mmproj).open()


def _without_broken_head(files: ModelFiles) -> ModelFiles:
    """llama.cpp refuses a file that declares a draft head and has only a part of it."""
    bare = without_head(files)
    with gg.Model(files) as model:
        if model.draft_head or not model.network.has_next_block:
            return files
    if len(bare.tensors) < len(files.tensors):
        note("warning: the draft head is incomplete or does not fit the model, so it is left out")
    return bare


def _tokenizer_keys(files: ModelFiles) -> dict[str, Any]:
    """A checkpoint's tokenizer as GGUF metadata. A GGUF file has that already."""
    from pyggml.text.tokens.export import gguf_keys

    if not files.folder:
        return {}
    n_vocab = files.tensors["token_embd.weight"].ne[1]
    if gg.Tokenizer(files).available:
        return gguf_keys(files.folder, n_vocab, lambda message: note(f"warning: {message}"))
    note(f"warning: {files.folder} has no tokenizer.json, so the file will take token ids and not text")
    architecture = files.metadata["general.architecture"]
    return {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": n_vocab}


def _warn_of_losses(original: ModelFiles, converted: ModelFiles, *, embeds: bool) -> None:
    from pyggml.runtime.embed.encoder import llama_cpp_embeds_alike

    quantized = [name for name, tensor in original.tensors.items() if tensor.type.is_quantized]
    if any(original.tensors[name].type is not converted.tensors[name].type for name in quantized):
        note("warning: the weights are already quantized; converting the original would be more accurate")
    for key in families.ignored_by_llama_cpp(converted.metadata):
        note(f"warning: llama.cpp ignores {key}, so only pyggml will run this file exactly")
    if embeds and not llama_cpp_embeds_alike(original):
        note("warning: llama.cpp lacks this model's pooling or dense stages, so only pyggml will run this file")


def _write(files: ModelFiles, path: Path, *, force: bool) -> None:
    from pyggml.formats.gguf.writer import write_gguf

    n_bytes = sum(tensor.nbytes for tensor in files.tensors.values())
    with progress_bar("converting", n_bytes) as advance:
        try:
            write_gguf(files, path, advance, replace=force)
        except OSError as error:
            raise gg.Error(f"cannot write {path}: {error.strerror or error}") from error
    note(f"wrote {path} ({size(path.stat().st_size)})")


def _check_destination(path: Path, *, force: bool, inputs: list[Path]) -> None:
    check_output(path, force=force, inputs=inputs)
    names_a_format = path.suffix[1:].isalpha()  # unlike the end of "llama-3.2"
    if names_a_format and path.suffix.lower() not in (".gguf", ".bin"):
        raise ValueError(f"cannot write {path}: convert writes only GGUF, so give a name that ends in .gguf")

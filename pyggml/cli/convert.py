"""`pyggml convert`."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pyggml as gg
from pyggml.cli.options import Source
from pyggml.cli.terminal import note, size
from pyggml.formats import ModelFiles, families, open_model
from pyggml.formats.mixes import MIXES, as_mix


def convert(
    source: Source,
    output: Annotated[
        Path | None, Argument(help="The file or folder to write to.  [default: ./NAME-TYPE.gguf]")
    ] = None,
    outfile: Annotated[Path | None, Option("--outfile", "-o", help="The same as OUTPUT.")] = None,
    outtype: Annotated[str, Option("--outtype", "--type", help=f"One of {', '.join(MIXES).lower()}.")] = "f16",
) -> None:
    """Write a model as one GGUF file, which llama.cpp also runs."""
    from rich.console import Console
    from rich.progress import Progress

    from pyggml.formats.gguf_writer import write_gguf
    from pyggml.formats.sentence_transformers import with_modules
    from pyggml.runtime.encoder import is_encoder
    from pyggml.text.export import gguf_keys

    mix = as_mix(outtype)
    files = open_model(source)
    path = _destination(files, output or outfile or Path(), re.sub("[:/]", "-", f"{files.name}-{mix}.gguf"))
    embeds = is_encoder(files)
    (gg.Encoder if embeds else gg.load)(source).close()  # checks the weights against the settings
    files = with_modules(files) if embeds else files

    metadata = files.metadata | {"general.file_type": mix.file_type, "general.quantization_version": 2}
    if files.folder:
        n_vocab = files.tensors["token_embd.weight"].ne[1]
        if gg.Tokenizer(files).available:
            metadata |= gguf_keys(files.folder, n_vocab, lambda message: note(f"warning: {message}"))
        else:
            note(f"warning: {files.folder} has no tokenizer.json, so the file will take token ids and not text")
            metadata |= {"tokenizer.ggml.model": "none", f"{metadata['general.architecture']}.vocab_size": n_vocab}
    converted = mix.applied(files)
    if any(
        old.type.is_quantized and old.type is not converted.tensors[name].type for name, old in files.tensors.items()
    ):
        note("warning: the weights are already quantized; converting the original would be more accurate")
    for key in families.ignored_by_llama_cpp(metadata):
        note(f"warning: llama.cpp ignores {key}, so only pyggml will run this file exactly")
    if embeds and (
        not files.settings.get("pooling_type", int, 1) or any(n.startswith("dense_") for n in files.tensors)
    ):
        note("warning: llama.cpp lacks this model's pooling or dense stages, so only pyggml will run this file")

    files = replace(converted, metadata=metadata)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("converting", total=sum(tensor.nbytes for tensor in files.tensors.values()))
        try:
            write_gguf(files, path, lambda n_bytes: progress.advance(task, n_bytes))
        except OSError as error:
            raise gg.Error(f"cannot write {path}: {error.strerror or error}") from error
    note(f"wrote {path} ({size(path.stat().st_size)})")


def _destination(files: ModelFiles, path: Path, default_name: str) -> Path:
    path = path.expanduser()
    if path.is_dir() and (path := path / default_name).exists():
        raise ValueError(f"{path} exists; give that name as the output to replace it")
    if not path.exists():
        return path
    inputs = [*files.paths, *(files.folder.iterdir() if files.folder else ())]
    inputs = [file for file in inputs if file in files.paths or file.suffix.lower() != ".gguf"]
    if any(file.exists() and path.samefile(file) for file in inputs):
        raise ValueError(f"{path} is part of the input; give another name for the output")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return path

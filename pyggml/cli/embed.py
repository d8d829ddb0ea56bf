"""`pyggml embed`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

import pyggml as gg
from pyggml.atomic import replacing
from pyggml.cli.options import Source
from pyggml.cli.terminal import note, read_input, show


def embed(
    source: Source,
    texts: Annotated[list[str] | None, Argument(metavar="[TEXT]...", help="By default, the lines of stdin.")] = None,
    more: Annotated[list[str] | None, Option("-p", "--prompt", help="A text; may be repeated.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="A text on each line; - is stdin.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write a NumPy .npy file instead.")] = None,
    query: Annotated[str | None, Option("--query", help="Score each text against this, with a cross-encoder.")] = None,
    prompt_name: Annotated[str | None, Option("--prompt-name", help="One of the model's prefixes.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut a text that is too long.")] = False,
    quantize: Annotated[str | None, Option("-q", "--quantize", help="Convert at load, for example to q8_0.")] = None,
    n_threads: Annotated[int | None, Option("-t", "--threads", min=1, help="By default, the usable cores.")] = None,
) -> None:
    """Write each text's embedding, or its score, as a line of JSON. An empty line counts as a text."""
    from rich.console import Console
    from rich.progress import Progress

    texts = [*(texts or ()), *(more or ())]
    if not (texts or file) and sys.stdin.isatty():
        raise ValueError("give texts as arguments, in a file with -f, or on stdin")
    if file or not texts:
        texts += lines.split("\n") if (lines := read_input(file or Path("-"))) else []
    if output:
        output = output.expanduser()
        if not output.parent.is_dir() or output.is_dir() or (output.exists() and output.suffix != ".npy"):
            raise ValueError(f"cannot write {output}: give a new file or a .npy file, in a folder that exists")

    encoder = gg.Encoder(source, quantize=quantize, n_threads=n_threads)
    if encoder.is_reranker != (query is not None):
        raise ValueError(f"--query is for cross-encoders, and {encoder.name} is {'one' if query is None else 'not'}")
    try:
        tokens = encoder.tokenize(texts, query=query, truncate=truncate, prompt_name=prompt_name)
    except ValueError as error:
        raise ValueError(str(error).replace("truncate=True", "--truncate")) from None
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("embedding", total=len(texts))
        rows = encoder.run(tokens, lambda n_texts: progress.advance(task, n_texts))
    rows = rows[:, 0] if encoder.is_reranker and rows.shape[1] == 1 else rows

    if output:
        with replacing(output) as draft, draft.open("wb") as opened:
            np.save(opened, rows)
        note(f"wrote {output}, of shape {rows.shape}")
    else:
        for row in rows:  # by way of text, which has the fewest digits that give the same float32
            show(json.dumps(row.astype(str).astype(float).tolist()) + "\n")

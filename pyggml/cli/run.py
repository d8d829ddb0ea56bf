"""`pyggml run`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import pyggml as gg
from pyggml.cli.options import ChatTemplate, Drafts, ModelOptions, Sampling, Source, System
from pyggml.cli.terminal import figures, note, read_input, show


def run(
    source: Source,
    options: ModelOptions,
    drafts: Drafts,
    sampling: Sampling,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text to continue; by default, stdin.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from this file.")] = None,
    as_chat: Annotated[bool, Option("--chat", help="Answer the prompt as a user's message.")] = False,
    system: System = None,
    chat_template: ChatTemplate = None,
    json_schema: Annotated[str | None, Option("-j", "--json-schema", help="Answer in JSON of this schema.")] = None,
) -> None:
    """Continue one prompt. Only the generated text goes to stdout."""
    if prompt is not None and file is not None:
        raise ValueError("give the prompt with -p or with -f, not both")
    if prompt is None and file is None and sys.stdin.isatty():
        raise ValueError("give a prompt with -p TEXT, -f FILE or a pipe, or use `pyggml chat`")
    text = read_input(file or Path("-")) if prompt is None else prompt
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    try:
        schema = None if json_schema is None else json.loads(json_schema)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--json-schema is not valid JSON: {error}") from None

    with gg.LLM(options.load(source, chat_template), draft=drafts.draft, **options.context) as llm:
        is_chat = as_chat or system or chat_template
        stream = llm.stream(messages if is_chat else text, json_schema=schema, **sampling.keywords)
        for piece in stream:
            show(piece)
        if sys.stdout.isatty():
            show("\n")
        assert stream.completion
        note(figures(stream.completion, llm.context.n_ctx))

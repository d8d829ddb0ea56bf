"""`pyggml run`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import pyggml as gg
from pyggml.cli.answers import note_ending, note_start, texts_of
from pyggml.cli.inputs import read_picture, read_schema
from pyggml.cli.options import (
    ChatTemplate,
    Drafts,
    ModelOptions,
    PromptsOnDisk,
    ReasoningFormat,
    Sampling,
    Source,
    System,
    Vision,
)
from pyggml.cli.terminal import read_input, show


def run(
    source: Source,
    options: ModelOptions,
    drafts: Drafts,
    on_disk: PromptsOnDisk,
    vision: Vision,
    sampling: Sampling,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text to continue; by default, stdin.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from this file.")] = None,
    as_chat: Annotated[bool, Option("--chat", help="Answer the prompt as a user's message.")] = False,
    images: Annotated[
        list[str] | None,
        Option("--image", metavar="FILE", help="A picture to ask about, as with --chat; may be repeated."),
    ] = None,
    system: System = None,
    chat_template: ChatTemplate = None,
    reasoning_format: ReasoningFormat = "auto",
    json_schema: Annotated[
        str | None,
        Option("-j", "--json-schema", "-jf", "--json-schema-file", help="Answer in JSON of this schema, or its file."),
    ] = None,
) -> None:
    """Continue one prompt. Only the generated text goes to stdout."""
    text = _prompt_text(prompt, file)
    pictures = [read_picture(path) for path in images or ()]
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": [*pictures, {"type": "text", "text": text}]})
    schema = None if json_schema is None else read_schema(json_schema)
    keywords: dict[str, Any] = sampling.keywords | {"json_schema": schema}

    model = options.load(source, chat_template, vision.tower)
    for_llm = options.context | on_disk.keywords
    with gg.LLM(model, draft=drafts.draft, image_max_tokens=vision.image_max_tokens, **for_llm) as llm:
        if as_chat or system or chat_template or pictures:
            stream = llm.stream(messages, separate_reasoning=reasoning_format != "none", **keywords)
        else:
            stream = llm.stream(text, **keywords)
        note_start(llm)
        for piece in texts_of(stream, shows_progress=bool(pictures)):
            show(piece)
        if sys.stdout.isatty():
            show("\n")
        done = stream.completion
        assert done
        note_ending(llm, done)
    if schema is not None and not _is_whole_json(done):
        cause = "--stop ended it" if done.stop_string else "it ran out of tokens"
        raise ValueError(f"the JSON is incomplete, because {cause}")


def _prompt_text(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise ValueError("give the prompt with -p or with -f, not both")
    if prompt is not None:
        return prompt
    if file is None and sys.stdin.isatty():
        raise ValueError("give a prompt with -p TEXT, -f FILE or a pipe, or use `pyggml chat`")
    return read_input(file or Path("-"))


def _is_whole_json(done: gg.Completion) -> bool:
    """A schema lets the model stop only at the end. A limit, too, may fall just there."""
    if not (done.cut_off or done.stop_string):
        return True
    try:
        value = json.loads(done.text)
    except (ValueError, RecursionError):
        return False
    return type(value) not in (int, float)  # more digits may have been coming

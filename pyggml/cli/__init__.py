"""The `pyggml` command. Results go to stdout; progress, figures and errors go to stderr.

Each command is a function in the file of its name, such as run.py, or in models.py. To add one, list it below.
They share:

    options.py    the options of several commands, such as `Sampling`
    command.py    turns a function into a command, with `-m MODEL` and errors as one line
    inputs.py     options whose value is a text or a file of it
    outputs.py    which files a command may write
    answers.py    shows an answer as it comes
    terminal.py   reads and shows text, and progress
"""

from __future__ import annotations

import gc
import io
import logging
import sys
from typing import Annotated

import typer

import pyggml
from pyggml.cli import batch, bench, chat, convert, embed, finetune, inspect, models, perplexity, run, serve
from pyggml.cli.command import as_command
from pyggml.cli.terminal import NoteHandler

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (
    chat.chat,
    run.run,
    serve.serve,
    embed.embed,
    batch.batch,
    finetune.finetune,
    inspect.inspect,
    convert.convert,
    bench.bench,
    perplexity.perplexity,
):
    app.command()(as_command(function))
app.command()(as_command(models.pull))
app.command("list")(as_command(models.list_models))
app.command()(as_command(models.rm))


@app.callback(invoke_without_command=True)
def _program(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """Run language models on the CPU. MODEL is a GGUF file, a checkpoint folder or a Hugging Face id."""
    if version:
        print(f"pyggml {pyggml.__version__}")
        raise typer.Exit


def main() -> None:
    """Runs the command line."""
    gc.freeze()  # what has been imported stays to the end, so the collector need not search it
    logger = logging.getLogger("pyggml")  # says when kernels are compiling
    logger.addHandler(NoteHandler())
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write any character, whatever the locale has
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    app(prog_name="pyggml")

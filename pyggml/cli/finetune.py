"""`pyggml finetune`."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import re
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import pyggml as gg
from pyggml.cli.options import ChatTemplate, ModelOptions, Source
from pyggml.cli.terminal import note

if TYPE_CHECKING:
    from pyggml.train.run import Progress

SECONDS_BETWEEN_LINES = 10
N_SMOOTHED = 10  # the loss that is shown is the mean of so many steps'


@dataclass(frozen=True)
class Training:
    """Keywords for `gg.finetune`, which has the defaults."""

    rank: Annotated[int | None, Option(min=1, help="The adapter's rank; by default 16.")] = None
    alpha: Annotated[float | None, Option(help="The adapter is scaled by alpha / rank; by default 32.")] = None
    epochs: Annotated[int | None, Option(min=1, help="Passes over the rows; by default 2, or up to 8 for few.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="Rows in a step; by default 1 for every 100, up to 8.")] = None
    learning_rate: Annotated[float | None, Option("--learning-rate", "--lr", help="The peak; by default 5e-4.")] = None
    weight_decay: Annotated[float | None, Option(help="AdamW's; by default 0.01.")] = None
    max_grad_norm: Annotated[float | None, Option(help="Clip gradients to this norm; by default 1. 0 is off.")] = None
    seed: Annotated[int | None, Option("-s", "--seed", min=0, help="By default 0.")] = None
    max_length: Annotated[int | None, Option(min=2, help="Most tokens in a row; by default the trained length.")] = None
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Name the bad rows, and train without them.")] = False
    checkpoint_seconds: Annotated[float | None, Option(min=0, help="Between checkpoints; by default 60.")] = None
    force: Annotated[bool, Option("--force", help="Replace another run's adapter or checkpoint.")] = False
    n_threads: Annotated[int | None, Option("-t", "--threads", min=1, help="By default, the usable cores.")] = None


def finetune(
    source: Source,
    rows: Annotated[Path, Option("-i", "--input", help='A JSONL file whose rows have "messages" or "text".')],
    output: Annotated[Path, Option("-o", "--output", help="The adapter's folder.")],
    training: Training,
    held_out: Annotated[
        str | None, Option(metavar="N|SHARE|FILE", help="Rows to measure on and not learn; by default 0.05, up to 100.")
    ] = None,
    quantize: Annotated[
        str | None, Option("-q", "--quantize", help="Convert the model at load, such as q8_0: faster and smaller.")
    ] = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Train a LoRA adapter on chats or texts. The same command resumes a run that was stopped."""
    model = ModelOptions(quantize=quantize).load(source, chat_template, mmproj=False)
    keywords = {name: value for name, value in dataclasses.asdict(training).items() if value is not None}
    if held_out is not None:
        keywords["held_out"] = float(held_out) if re.fullmatch(r"-?\d*\.?\d+", held_out) else held_out
    with _reporter() as report:
        result = gg.finetune(model, rows, output, on_progress=report, **keywords)

    if result.was_done:
        note(f"already done: {output} holds the adapter of this very run")
    else:
        note(f"wrote {output}; use it with --lora")
    if held_out_losses := list(result.held_out_losses.values()):
        note(f"the held-out loss went from {held_out_losses[0]:.4f} to {held_out_losses[-1]:.4f}")


@contextlib.contextmanager
def _reporter() -> Iterator[Callable[[Progress], None]]:
    """A line for each held-out loss. Between those, a terminal gets a bar, and a file a line now and then."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    has_bar = sys.stderr.isatty() and console.is_terminal
    columns = bars.BarColumn(bar_width=20), bars.TextColumn("{task.description}")
    bar = bars.Progress(*columns, console=console, transient=True, disable=not has_bar)
    task = bar.add_task("")
    losses: deque[float] = deque(maxlen=N_SMOOTHED)
    next_line_at = 0.0

    def report(progress: Progress) -> None:
        nonlocal next_line_at
        if progress.loss is not None:
            losses.append(progress.loss)
        line = _line(progress, statistics.fmean(losses) if losses else None)
        is_due = progress.seconds_left is not None and time.monotonic() >= next_line_at and not has_bar
        if is_due or progress.held_out_loss is not None or progress.step == progress.n_steps:
            note(line)
        if is_due:
            next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
        if has_bar:
            bar.update(task, total=progress.n_steps, completed=progress.step, description=line)
            bar.start()  # only now, since loading has a bar of its own

    try:
        yield report
    finally:
        bar.stop()


def _line(progress: Progress, loss: float | None) -> str:
    parts = [f"step {progress.step:,}/{progress.n_steps:,}"]
    if loss is not None:
        parts.append(f"loss {loss:.4f}")
    if progress.held_out_loss is not None:
        parts.append(f"held-out loss {progress.held_out_loss:.4f}")
    if progress.seconds_left is not None:
        parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
        parts.append(f"{datetime.timedelta(seconds=round(progress.seconds_left))} left")
    return ", ".join(parts)

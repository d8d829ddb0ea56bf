"""Reading and showing text. What a model or a file says is shown as text, and never steers the terminal."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

MAX_INPUT_CHARACTERS = 8_000_000

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def show(text: str, file: TextIO | None = None) -> None:
    """Writes at once, to stdout by default. A pipe gets the text as it is."""
    file = file or sys.stdout
    if file.isatty():
        text = _harmless(text)
    file.write(text)
    file.flush()


def show_dimmed(text: str, file: TextIO) -> None:
    """As `show`, but faint on a terminal."""
    if file.isatty():
        text = f"\x1b[2m{_harmless(text)}\x1b[22m"
    file.write(text)
    file.flush()


def note(text: str) -> None:
    """A line on stderr."""
    show(text + "\n", sys.stderr)


class NoteHandler(logging.Handler):
    """Shows the log as notes, since its lines quote the names of models, files and tensors."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            note(self.format(record))
        except Exception:  # such as a terminal that has gone, which must fail no request
            self.handleError(record)


def _harmless(text: str) -> str:
    return text.replace("\r", "").translate(_CONTROLS)


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. It gives the function that moves the bar on."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)
        yield lambda amount: progress.advance(task, amount)


def read_input(path: Path) -> str:
    """The text of a file, or of stdin for `-`, with Unix line ends and without the last one."""
    is_stdin = str(path) == "-"
    name = "the input" if is_stdin else path
    source = sys.stdin.fileno() if is_stdin else path.expanduser()
    with open(source, encoding="utf-8-sig") as file:
        try:
            text = file.read(MAX_INPUT_CHARACTERS + 1)
        except UnicodeDecodeError:
            raise ValueError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_INPUT_CHARACTERS:
        raise ValueError(f"{name} is over the limit of {MAX_INPUT_CHARACTERS:,} characters")
    if "\0" in text:
        raise ValueError(f"{name} holds NUL characters, so it is not UTF-8 text; save it as UTF-8")
    return text.removesuffix("\n")


def size(n_bytes: int) -> str:
    """A size in the largest binary unit that fits."""
    for name, unit in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if n_bytes >= unit:
            return f"{n_bytes / unit:,.1f} {name}"
    return f"{n_bytes} B"

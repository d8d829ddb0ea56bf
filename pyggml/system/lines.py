"""Read a file of JSON lines as people save them, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path


def numbered_lines(path: Path, max_characters: int) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, with their numbers.

    A line that is too long is cut to one character over the limit. Bad bytes spoil only their line, as lone surrogates.
    """
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        pieces = iter(lambda: file.readline(max_characters + 1), "")
        for number, line in enumerate(pieces, 1):
            if len(line) > max_characters and not line.endswith("\n"):
                _skip_to_line_end(pieces)
                yield number, line
            elif text := line.strip("\ufeff \t\n"):  # files that were joined have a BOM each
                yield number, text


def _skip_to_line_end(pieces: Iterator[str]) -> None:
    for piece in pieces:
        if piece.endswith("\n"):
            return

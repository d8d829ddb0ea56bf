"""From a file or a list of rows to token ids, each marked if it counts in the loss. All bad rows are named at once."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ContextFullError, ModelError
from pyggml.system.lines import numbered_lines
from pyggml.system.log import LOG
from pyggml.text.chat.exchanges import end_of_text, exchanges
from pyggml.text.chat.writer import writer_of
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tokens.lengths import Limit
from pyggml.train.rows import Chat, read_row

MAX_ROW_CHARACTERS = 8_000_000
MAX_FAULTS_SHOWN = 20
MAX_NUMBERS_SHOWN = 30  # for one fault

_ARRAY_START = re.compile(r'\[\s*($|\]|\{(?!\s*"(role|content)"))')  # but not a row that is only its messages

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


class Example(NamedTuple):
    """One sequence for the model."""

    ids: NDArray[np.int32]
    counted: NDArray[np.bool_]


Lesson = list[Example]  # a row's: one, or more where a template rewrites the earlier turns of a chat


class Lessons(NamedTuple):
    """What a file or a list of rows teaches."""

    by_number: dict[int, Lesson]  # of the line or row
    unit: str  # "line" or "row"
    digest: str  # of the rows, however they were spelled


def read_lessons(
    rows: Rows, tokenizer: BaseTokenizer, max_length: int, *, n_vocab: int | None = None, skip_bad_rows: bool = False
) -> Lessons:
    """Checks and encodes all the rows. A ValueError lists the bad ones, unless they are to be skipped."""
    is_file = isinstance(rows, str | os.PathLike)
    name = str(rows) if is_file else "the data"
    unit = "line" if is_file else "row"
    encoder = _Encoder(tokenizer, max_length, n_vocab)
    lessons = {}
    faults: dict[str, list[int]] = defaultdict(list)
    digest = hashlib.sha256()
    for number, given in _numbered(rows):
        try:
            row = read_row(_data_in(given if is_file else _as_line(given)))
            lessons[number] = encoder.lesson(row, number)
            digest.update(json.dumps(row).encode())
        except RecursionError:
            faults["it is nested too deeply"].append(number)
        except (ValueError, TypeError) as error:
            faults[str(error)[:300]].append(number)

    if faults:
        n_bad = sum(map(len, faults.values()))
        listed = _listed(faults, unit)
        if not (skip_bad_rows and lessons):
            way_out = "\nmend them, or leave them out with --skip-bad-rows" if lessons else ""
            raise ValueError(f"{n_bad:,} of {n_bad + len(lessons):,} rows in {name} are bad:\n{listed}{way_out}")
        LOG.warning("%s bad rows of %s are left out:\n%s", f"{n_bad:,}", name, listed)
    if not lessons:
        raise ValueError(f"{name} has no rows")
    if encoder.without_thoughts:
        where = named(encoder.without_thoughts, unit)
        LOG.warning("The thoughts in %s of %s are left out: the chat template has no place for them.", where, name)
    return Lessons(lessons, unit, digest.hexdigest())


def named(numbers: list[int], unit: str) -> str:
    """Such as "lines 3, 8 and 120 more"."""
    shown = ", ".join(map(str, numbers[:MAX_NUMBERS_SHOWN]))
    more = f" and {len(numbers) - MAX_NUMBERS_SHOWN:,} more" if len(numbers) > MAX_NUMBERS_SHOWN else ""
    return f"{unit}{'s' if len(numbers) > 1 else ''} {shown}{more}"


def _listed(faults: dict[str, list[int]], unit: str) -> str:
    lines = [f"  {named(numbers, unit)}: {fault}" for fault, numbers in list(faults.items())[:MAX_FAULTS_SHOWN]]
    if others := sorted(number for numbers in list(faults.values())[MAX_FAULTS_SHOWN:] for number in numbers):
        lines.append(f"  {named(others, unit)}: other faults")
    return "\n".join(lines)


def _numbered(rows: Rows) -> Iterator[tuple[int, Any]]:
    if isinstance(rows, str | os.PathLike):
        return _lines(Path(rows).expanduser())
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise TypeError(f"the rows should be a file's name or a list of dictionaries, not {type(rows).__name__}")
    return enumerate(rows, 1)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The first line shows whether the file is JSON lines at all."""
    for index, (number, line) in enumerate(numbered_lines(path, MAX_ROW_CHARACTERS)):
        if index == 0 and "\0" in line[:100]:
            raise ValueError(f"{path} is not UTF-8 text; save it as JSON lines in UTF-8")
        if index == 0 and _ARRAY_START.match(line):
            raise ValueError(f"{path} holds a JSON array; put each row on a line of its own, as `jq -c '.[]'` does")
        if index == 0 and line == "{":
            raise ValueError(f"{path} has a row over several lines; put each on one line, as `jq -c .` does")
        yield number, line


def _as_line(row: object) -> str:
    """A program's row is read as if it had been saved. pandas keeps lists as arrays."""

    def as_plain(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise ValueError(f"it holds a {type(value).__name__}, which is not JSON data")

    return json.dumps(row, ensure_ascii=False, default=as_plain)


def _data_in(line: str) -> Any:
    if len(line) > MAX_ROW_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters")
    try:
        line.encode()
        return json.loads(line, parse_constant=_constant)
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise ValueError(f"it is not JSON ({reason}); put each row on one line") from None


def _constant(name: str) -> float | None:
    """pandas fills an empty cell with NaN."""
    return None if name == "NaN" else float(name)


class _Encoder:
    """Makes lessons for one tokenizer. A fault of the row is a ValueError, and one of the model a ModelError."""

    def __init__(self, tokenizer: BaseTokenizer, max_length: int, n_vocab: int | None) -> None:
        self._n_vocab = n_vocab
        self._tokenizer = tokenizer
        self._limit = Limit(max_length, can_grow=False)
        self._too_long = f"it is over the limit of {max_length:,} tokens (--max-length); shorten or split it"
        self.without_thoughts: list[int] = []  # the numbers of such rows

    def lesson(self, row: Chat | str, number: int) -> Lesson:
        try:
            return [self._of_text(row)] if isinstance(row, str) else self._of_chat(row, number)
        except ContextFullError:
            raise ValueError(self._too_long) from None

    def _of_text(self, text: str) -> Example:
        """Encoded as a prompt is, and ended, so that the model learns where such a text stops."""
        tokenizer = self._tokenizer
        self._limit.check_text(tokenizer, text)
        ids = tokenizer.encode(text, parse_special=True)
        trimmed = tokenizer.encode(text.rstrip()[-200:], add_special=False, parse_special=True)
        if tokenizer.vocabulary.stop_ids.isdisjoint(ids[-1:] + trimmed[-1:]):
            ids.append(end_of_text(tokenizer))
        if len(ids) < 2:
            raise ValueError("its text has no token to learn")
        return self._example(ids, [False] + [True] * (len(ids) - 1))

    def _of_chat(self, chat: Chat, number: int) -> Lesson:
        """Turns share a sequence for as long as each prompt begins with all that came before."""
        if not self._tokenizer.template_for(chat.tools):
            way_out = 'give rows of {"text": ...}, or a template with --chat-template'
            raise ModelError(f"{self._tokenizer.name} has no chat template for messages; {way_out}")
        lesson = []
        ids: list[int] = []
        counted: list[bool] = []
        loses_thought = False
        try:
            for exchange in exchanges(self._tokenizer, *chat, self._limit):
                if exchange.prompt[: len(ids)] != ids:
                    lesson.append(self._example(ids, counted))
                    counted = []
                ids = exchange.prompt + exchange.answer
                counted += [False] * (len(exchange.prompt) - len(counted)) + [True] * len(exchange.answer)
                loses_thought |= exchange.loses_thought
        except ModelError as error:
            if not writer_of(self._tokenizer, chat.tools).turns.shows_question:
                raise
            raise ValueError(str(error)) from None  # the template works, but not with this row
        if not ids:
            raise ValueError("it has nothing to learn: no answer of the assistant follows a question and has weight")
        if loses_thought:
            self.without_thoughts.append(number)
        return [*lesson, self._example(ids, counted)]

    def _example(self, ids: list[int], counted: list[bool]) -> Example:
        if len(ids) > self._limit.n_tokens:
            raise ValueError(self._too_long)
        if self._n_vocab and max(ids) >= self._n_vocab:
            raise ValueError(f"the model has no embedding for its token {self._tokenizer.piece(max(ids)).decode()!r}")
        return Example(np.array(ids, np.int32), np.array(counted))

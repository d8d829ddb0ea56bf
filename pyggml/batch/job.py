"""A job's two files. The output is the only record of what is done, so a job can always go on from there."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from pyggml.api import ApiError
from pyggml.batch.rows import MAX_ROW_CHARACTERS, RESULT_START, read_row, result_row
from pyggml.errors import Error


class Job:
    """Gives the requests that have no result yet, and appends results. `advance` is called once for each row."""

    def __init__(self, requests: Path, results: IO[bytes], ids: sqlite3.Connection) -> None:
        self._requests, self._results, self._ids = requests, results, ids
        self.n_kept = self.n_written = self.n_failed = 0
        self.advance: Callable[[], object] = lambda: None
        ids.execute("CREATE TABLE done (key TEXT PRIMARY KEY) WITHOUT ROWID")
        ids.execute("CREATE TABLE asked (key TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def count(self) -> int | None:
        """The rows of the input, unless it is a pipe, which can be read only once."""
        return sum(1 for _ in _lines(self._requests)) if self._requests.is_file() else None

    def pending(self) -> Iterator[str]:
        """The rows to run. One without an id of its own gets its error here, under its line's number."""
        for number, line in _lines(self._requests):
            refusal = None
            try:
                key = self._claim(read_row(line)["custom_id"], number)
            except ApiError as error:
                refusal = result_row(None, ApiError(error.status, f"line {number}: {error}"), f"line_{number}")
                key = _key(json.loads(refusal))
            if self._ids.execute("SELECT 1 FROM done WHERE key = ?", (key,)).fetchone():
                self.n_kept += 1
                self.advance()
            elif refusal:
                self.write(refusal)
            else:
                yield line

    def write(self, result: str) -> None:
        """Appends a result at once, unless its row has one."""
        row = json.loads(result)
        if self._note_done(row):
            self._append(result.encode() + b"\n")
            self.n_written += 1
            self.n_failed += row["error"] is not None
            self.advance()

    def resume(self, path: Path) -> None:
        """Notes the results that the output has, and removes a last line that was cut off."""
        with path.open("rb") as file:
            end = 0
            for number, line in enumerate(file, 1):
                try:
                    if line.strip(b"\xef\xbb\xbf \t\r\n"):
                        self._note_done(json.loads(line))
                except (ValueError, LookupError, TypeError, RecursionError):
                    start = line[: len(RESULT_START)].rstrip(b"\0")  # a power cut can leave zeros
                    if line.endswith(b"\n") or not RESULT_START.encode().startswith(start):
                        raise ValueError(
                            f"line {number} of {path} is no result of a batch job; give another name for the output"
                        ) from None
                    self._results.truncate(end)
                    return
                end += len(line)
            if end and not line.endswith(b"\n"):
                self._append(b"\n")

    def _claim(self, custom_id: object, number: int) -> str:
        key = json.dumps(custom_id)
        if first := self._ids.execute("SELECT line FROM asked WHERE key = ?", (key,)).fetchone():
            raise ApiError(400, f"line {first[0]} has the same custom_id, {key:.100}")
        self._ids.execute("INSERT INTO asked VALUES (?, ?)", (key, number))
        return key

    def _note_done(self, result: Any) -> bool:
        if "response" not in result:
            raise KeyError("response")
        return self._ids.execute("INSERT OR IGNORE INTO done VALUES (?)", (_key(result),)).rowcount > 0

    def _append(self, data: bytes) -> None:
        try:
            while data:  # a disk that fills up takes a part
                data = data[self._results.write(data) :]
        except OSError as error:
            raise Error(f"cannot write {self._results.name}: {error.strerror}; the same command will go on") from error


@contextlib.contextmanager
def open_job(requests: Path, results: Path) -> Iterator[Job]:
    """The ids are kept in a temporary database, which moves to the disk as it grows."""
    if requests.is_file() or not requests.exists() or requests.is_dir():
        with requests.open("rb") as file:
            if b"\0" in file.read(4):
                raise ValueError(f"{requests} is not UTF-8 text; save it as UTF-8")
    if results.is_file() and results.samefile(requests):
        raise ValueError(f"{results} is the input; give another name for the output")
    with results.open("ab", buffering=0) as file, contextlib.closing(sqlite3.connect("")) as ids:
        try:
            job = Job(requests, file, ids)
            if results.is_file():
                _lock(file)
                job.resume(results)
            yield job
        except sqlite3.OperationalError as error:
            raise Error(f"cannot keep the ids in the temporary folder: {error}; the same command will go on") from error
        if results.is_file():
            os.fsync(file.fileno())


def _lock(file: IO[bytes]) -> None:
    """Two jobs on one output would answer each row twice. The lock ends with the process."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another job is writing {file.name}; wait for it, or give another name") from None
        except OSError:  # some network file systems have no locks
            pass


def _key(result: Any) -> str:
    return json.dumps([result["id"]] if result["custom_id"] is None else result["custom_id"])


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, numbered. One that is too long is cut, and bad bytes spoil only their line."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        pieces = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(pieces, 1):
            if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                next((rest for rest in pieces if rest.endswith("\n")), None)
                yield number, line
            elif text := line.strip("\ufeff \t\n"):  # files that were joined have a BOM each
                yield number, text

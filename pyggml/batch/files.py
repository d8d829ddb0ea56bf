"""A job's two files, as lines."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pyggml.api import ApiError
from pyggml.batch.rows import MAX_LINE_CHARACTERS, RESULT_START, VERSION, Result, read_row, request_of
from pyggml.errors import Error
from pyggml.system import atomic
from pyggml.system.lines import numbered_lines

_ARRAY_START = re.compile(r"\[\s*([{\]]|$)")


class Requests:
    """The input, which can be read any number of times. Iterating gives the lines that are not empty, numbered."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return numbered_lines(self._path, MAX_LINE_CHARACTERS)

    def check(self, name: Path) -> None:
        """Refuses a file that is not JSONL with at least one request."""
        with self._path.open("rb") as file:
            if b"\0" in file.read(4):
                raise ValueError(f"{name} is not UTF-8 text; save it as UTF-8")
        first_fault = ""
        for number, line in self:
            fault = _fault_in(line)
            if not fault:
                return
            # An array's last item may look like a row, which would hide that all the others are lost.
            is_item = line.endswith(",") and not _fault_in(line[:-1])
            opens_array = not first_fault and _ARRAY_START.match(line)
            if is_item or opens_array:
                way_out = "put each request on a line of its own, without commas, as `jq -c '.[]'` does"
                raise ValueError(f"{name} holds a JSON array; {way_out}")
            first_fault = first_fault or f"in line {number}, {fault}"
        raise ValueError(f"{name} has no usable row: {first_fault or 'it is empty'}")


@contextlib.contextmanager
def open_requests(path: Path) -> Iterator[Requests]:
    """The checked input. A pipe is copied to a temporary file first."""
    with contextlib.ExitStack() as stack:
        readable = path
        if not path.is_file():
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pyggml-"))
            readable = Path(folder, "requests")
            with path.open("rb") as pipe, readable.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        requests = Requests(readable)
        requests.check(path)
        yield requests


def _fault_in(line: str) -> str | None:
    try:
        request_of(read_row(line))
    except ApiError as error:
        return str(error)
    return None


class Results:
    """The output, locked and open for appending. Only `tidy` and `append` change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = self._open()
        self._end = 0  # of the last whole result

    def read(self) -> Iterator[tuple[int, Result]]:
        """The results with their lines' numbers, but for a last one that was cut off."""
        if not self.path.is_file():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip(b"\xef\xbb\xbf \t\r\n"):
                    result = self._result_in(line, number)
                    if result is None:
                        return
                    yield number, result
                self._end += len(line)

    def tidy(self, is_dropped: Callable[[int], bool] | None) -> None:
        """After `read`, removes a last line that was cut off, and the lines whose numbers are dropped."""
        if not self.path.is_file():
            return
        if self.path.stat().st_size > self._end:
            self._file.truncate(self._end)
        if self._end:
            with self.path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":
                    self.append("")
        if is_dropped:
            self._rewrite(is_dropped)

    def append(self, line: str) -> None:
        """Writes the line and its end at once."""
        data = line.encode() + b"\n"
        try:
            while data:  # a disk that fills up takes a part
                n_written = self._file.write(data)
                data = data[n_written:]
        except OSError as error:
            raise Error(f"cannot write {self.path}: {error.strerror}; the same command will go on") from error

    def close(self) -> None:
        """Waits for the disk, and gives up the lock."""
        with self._file:
            if not self._file.closed and self.path.is_file():
                os.fsync(self._file.fileno())

    def _result_in(self, line: bytes, number: int) -> Result | None:
        """None if the line was cut off."""
        try:
            row = json.loads(line)
            self._check_version(row)
            return Result.of(row)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if _is_torn(line, is_first=number == 1):
                return None
        raise ValueError(f"line {number} of {self.path} is no result of a batch job; give another name for the output")

    def _check_version(self, row: dict[str, dict[str, int]]) -> None:
        if row.get("pyggml", {}).get("version", 1) > VERSION:
            raise Error(f"{self.path} was written by a later pyggml; upgrade, or give another name for the output")

    def _rewrite(self, is_dropped: Callable[[int], bool]) -> None:
        target = self.path.resolve()
        with atomic.replacing(target) as draft:
            with target.open("rb") as old, draft.open("wb") as new:
                new.writelines(line for number, line in enumerate(old, 1) if not is_dropped(number))
            shutil.copymode(target, draft)
            if sys.platform == "win32":  # where an open file cannot be replaced
                self._file.close()
        self._file.close()
        self._file = self._open()

    def _open(self) -> IO[bytes]:
        file = self.path.open("ab", buffering=0)
        if not self.path.is_file():  # such as a pipe, which needs no lock
            return file
        is_locked = atomic.claim(file.fileno())  # two jobs on one output would answer each row twice
        was_replaced = not os.path.samestat(os.fstat(file.fileno()), self.path.stat())  # by another job's `tidy`
        if was_replaced or not is_locked:
            file.close()
            raise Error(f"another job is writing {self.path}; wait for it, or give another name")
        return file


def _is_torn(line: bytes, *, is_first: bool) -> bool:
    """Whether it is the start of a result. A power cut can leave zeros, but zeros alone may be any file."""
    written = line.rstrip(b"\0")
    if line.endswith(b"\n") or (is_first and not written):
        return False
    return RESULT_START.encode().startswith(written[: len(RESULT_START)])

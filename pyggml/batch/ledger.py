"""Which rows of a job are still to do. The output is the only record of that, so a job can always go on from there."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyggml.api import ApiError
from pyggml.batch.files import Requests, Results, open_requests
from pyggml.batch.identity import PICTURE_PARTS, differences
from pyggml.batch.rows import Result, read_row, request_digest, result_row
from pyggml.batch.unstamped import mismatch
from pyggml.batch.worker import Worker
from pyggml.errors import Error

_TABLES = """
    CREATE TABLE asked (key TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;  -- the ids of the input so far
    CREATE TABLE found (line INTEGER PRIMARY KEY, key TEXT, result TEXT);  -- what the output held at the start
    CREATE INDEX found_keys ON found (key);
    CREATE TABLE dropped (line INTEGER PRIMARY KEY);  -- those of them that make way
    CREATE TABLE done (key TEXT PRIMARY KEY) WITHOUT ROWID;
"""


@dataclass
class Tally:
    """Counts of the input's rows. The outcomes are those of kept and written results together."""

    rows: int = 0
    kept: int = 0
    written: int = 0
    unstamped: int = 0  # kept, although they do not record their request
    failed: int = 0
    failed_by_us: int = 0
    cut_by_max_tokens: int = 0
    cut_by_context: int = 0

    def add(self, result: Result) -> None:
        """Counts a row's outcome."""
        if result.status != 200:
            self.failed += 1
        if result.status >= 500:
            self.failed_by_us += 1
        if result.cut_off == "max_tokens":
            self.cut_by_max_tokens += 1
        if result.cut_off == "context":
            self.cut_by_context += 1


class Ledger:
    """Gives the requests that have no result yet, and appends results.

    It first holds the whole output against the input and the model, and changes nothing if they do not belong together.
    """

    def __init__(self, requests: Requests, results: Results, worker: Worker, ids: sqlite3.Connection) -> None:
        self._requests = requests
        self._results = results
        self._worker = worker
        self._ids = ids
        self.tally = Tally()
        ids.executescript(_TABLES)
        self._read_results()
        self._match_requests()
        self.n_others = self._one(
            "SELECT count(*) FROM found WHERE key NOT IN (SELECT key FROM asked) AND line NOT IN dropped"
        )
        self.n_dropped = self._one("SELECT count(*) FROM dropped")
        results.tidy(self._is_dropped if self.n_dropped else None)

    def pending(self) -> Iterator[str]:
        """The rows to run. One without an id of its own gets its error here, under its line's number."""
        for key, line, refusal in self._rows():
            if refusal:
                self.write(refusal)
            elif not self._one("SELECT count(*) FROM done WHERE key = ?", key):
                yield line

    def write(self, line: str) -> None:
        """Appends a result at once, unless its row has one."""
        row = json.loads(line)
        result = Result.of(row)
        if self._note_done(result):
            row["pyggml"]["model"] = self._worker.identity | (result.model or {})
            self._results.append(json.dumps(row))
            self.tally.written += 1

    def _read_results(self) -> None:
        for number, result in self._results.read():
            if result.status == 200:
                self._check_model(number, result)
            self._ids.execute("INSERT INTO found VALUES (?, ?, ?)", (number, result.key, json.dumps(result)))
            if result.key.startswith("["):  # the error of a line that had no id, unless the line still has it
                self._ids.execute("INSERT INTO dropped VALUES (?)", (number,))

    def _check_model(self, number: int, result: Result) -> None:
        if result.model is not None:
            parts = differences(result.model, self._worker.identity)
            self._refuse_other(number, [part for part in parts if part not in PICTURE_PARTS])
        elif result.name not in (None, self._worker.served.name):
            raise self._foreign(number, f"is from another model, {result.name!r:.100}")

    def _refuse_other(self, number: int, parts: list[str]) -> None:
        if parts:
            raise self._foreign(number, f"is from another model or other options (not the same {', '.join(parts)})")

    def _match_requests(self) -> None:
        for key, line, refusal in self._rows():
            self.tally.rows += 1
            found = self._ids.execute("SELECT line, result FROM found WHERE key = ?", (key,)).fetchall()
            for number, text in found:
                result = Result(*json.loads(text))
                if refusal:
                    holds = result.message == Result.of(json.loads(refusal)).message
                else:
                    holds = self._still_holds(number, result, line)
                if holds:
                    self._ids.execute("DELETE FROM dropped WHERE line = ?", (number,))
                    self._keep(result)
                else:
                    self._ids.execute("INSERT OR IGNORE INTO dropped VALUES (?)", (number,))

    def _still_holds(self, number: int, result: Result, line: str) -> bool:
        """Whether the row keeps its result, or runs again. Another request's answer may do neither."""
        if result.status != 200:  # nothing is lost with an error, so it stays only if it would come again
            refusal = self._worker.refusal(line) if result.status < 500 else None
            if refusal and result.status == 404:  # it may end with the list of routes, which grows
                return refusal.startswith(result.message)
            return refusal == result.message
        row = read_row(line)
        another = f"answers another request with the custom_id {result.key:.100}"
        if result.request is None:
            if reason := mismatch(result, row, self._worker.served):
                raise self._foreign(number, f"{another} ({reason})")
        elif result.request != request_digest(row):
            raise self._foreign(number, another)
        if result.model is not None:
            present = self._worker.identity | self._worker.picture_identity(row)
            self._refuse_other(number, differences(result.model, present))
        has_more_room = result.max_length is not None and result.max_length < self._worker.max_length
        return not (result.cut_off == "context" and has_more_room)

    def _foreign(self, number: int, what: str) -> Error:
        return Error(
            f"line {number} of {self._results.path} {what}, and nothing was changed; "
            "give another name for the output, or delete the results that no longer hold"
        )

    def _keep(self, result: Result) -> None:
        if self._note_done(result):
            self.tally.kept += 1
            if result.request is None and result.status == 200:
                self.tally.unstamped += 1

    def _note_done(self, result: Result) -> bool:
        is_new = self._ids.execute("INSERT OR IGNORE INTO done VALUES (?)", (result.key,)).rowcount > 0
        if is_new:
            self.tally.add(result)
        return is_new

    def _rows(self) -> Iterator[tuple[str, str, str | None]]:
        """Each row's key and line, and its result if it has no id of its own."""
        self._ids.execute("DELETE FROM asked")
        for number, line in self._requests:
            try:
                key = json.dumps(read_row(line)["custom_id"])
                self._claim(key, number)
            except ApiError as error:
                refusal = result_row(None, ApiError(error.status, f"line {number}: {error}"), id=f"line_{number}")
                key = Result.of(json.loads(refusal)).key
                self._claim(key, number)
                yield key, line, refusal
            else:
                yield key, line, None

    def _claim(self, key: str, number: int) -> None:
        if first := self._ids.execute("SELECT line FROM asked WHERE key = ?", (key,)).fetchone():
            raise ApiError(400, f"line {first[0]} has the same custom_id, {key:.100}")
        self._ids.execute("INSERT INTO asked VALUES (?, ?)", (key, number))

    def _is_dropped(self, number: int) -> bool:
        return self._one("SELECT count(*) FROM dropped WHERE line = ?", number) > 0

    def _one(self, query: str, *values: object) -> int:
        return int(self._ids.execute(query, values).fetchone()[0])


@contextlib.contextmanager
def open_ledger(requests: Path, results: Path, worker: Worker) -> Iterator[Ledger]:
    """The ledger of these files. The ids are kept in a temporary database, which moves to the disk as it grows."""
    if results.is_file() and results.samefile(requests):
        raise ValueError(f"{results} is the input; give another name for the output")
    with (
        open_requests(requests) as lines,
        contextlib.closing(Results(results)) as output,
        contextlib.closing(sqlite3.connect("")) as ids,
    ):
        try:
            yield Ledger(lines, output, worker, ids)
        except sqlite3.OperationalError as error:
            raise Error(f"cannot keep the ids in the temporary folder: {error}; the same command will go on") from error

"""Parties, such as a server's models, that take turns at the cores.

A run's threads spin while they wait for each other, so two runs on the same cores would spin against each other.
A party keeps its turn across runs. Turns of one run each would give a small model 5 ms for every 50 of a large one.
No turn is held for long outside a native run, so Python code inside a pass may do anything, even wait for a party.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from pyggml.errors import Error
from pyggml.system.forking import at_fork

TURN_SECONDS = 0.04  # while others wait, a turn ends with the first run that passes this
IDLE_SECONDS = 0.004  # or when its party has run nothing for this long: more than the Python between two steps


@dataclass
class _Turn:
    began: float
    last_run_ended: float
    n_runs: int = 0  # that are under way

    @property
    def is_spent(self) -> bool:
        return time.monotonic() - self.began > TURN_SECONDS

    @property
    def can_end(self) -> bool:
        if self.n_runs:
            return False
        return self.is_spent or time.monotonic() - self.last_run_ended > IDLE_SECONDS


class Cores:
    """Room for `n_at_once` parties. The others wait, in the order in which they came."""

    def __init__(self, n_at_once: int) -> None:
        self._n_at_once = n_at_once
        self._turns: dict[object, _Turn] = {}  # by party
        self._waiting = deque[object]()
        self._changed = threading.Condition(threading.Lock())
        self._is_closed = False

    @contextlib.contextmanager
    def used_by(self, party: object) -> Iterator[None]:
        """The graphs that this thread runs inside the block are the party's."""
        token = current_party.set((self, party))
        try:
            yield
        finally:
            current_party.reset(token)

    def begin_run(self, party: object) -> None:
        """Waits for the party's turn. `end_run` must follow."""
        with self._changed:
            turn = self._turns.get(party)
            if turn is None or (self._waiting and turn.is_spent):
                turn = self._next_turn(party)
            if self._is_closed:
                raise Error("the server is shutting down")
            turn.n_runs += 1

    def end_run(self, party: object) -> None:
        """Lets the next party in, if this one's time is up."""
        with self._changed:
            turn = self._turns[party]
            turn.n_runs -= 1
            turn.last_run_ended = time.monotonic()
            if self._waiting and turn.is_spent:
                self._changed.notify_all()

    def close(self) -> None:
        """Makes all further runs fail, which ends work that cannot be cancelled otherwise."""
        self._is_closed = True

    def _next_turn(self, party: object) -> _Turn:
        ticket = object()
        self._waiting.append(ticket)
        try:
            while not (self._waiting[0] is ticket and self._has_room_for(party)):
                is_next = self._waiting[0] is ticket
                self._changed.wait(IDLE_SECONDS if is_next else None)  # nobody announces that a party has gone idle
        finally:
            self._waiting.remove(ticket)
            self._changed.notify_all()
        now = time.monotonic()
        return self._turns.setdefault(party, _Turn(began=now, last_run_ended=now))

    def _has_room_for(self, party: object) -> bool:
        self._turns = {holder: turn for holder, turn in self._turns.items() if not turn.can_end}
        if party in self._turns:  # through another of its threads
            return not self._turns[party].is_spent
        return len(self._turns) < self._n_at_once


current_party = ContextVar[tuple[Cores, object] | None]("current_party", default=None)

at_fork(after_in_child=lambda: current_party.set(None))  # the child has none of the threads that hold turns

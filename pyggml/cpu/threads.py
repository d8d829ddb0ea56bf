"""Long-lived worker threads. A run borrows a team of them, and an idle team uses no CPU."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from typing import Any

from pyggml.cpu.interpreter import address_of, ffi, interpreter
from pyggml.cpu.simd import CACHE_LINE
from pyggml.graph.graph import MAX_THREADS
from pyggml.graph.storage import address, allocate
from pyggml.system.forking import at_fork
from pyggml.system.sharing import current_party

ffi.cdef("int sched_yield(void); int usleep(unsigned); int SwitchToThread(void); void Sleep(unsigned);")
_system = ffi.dlopen("kernel32" if sys.platform == "win32" else None)


def ways_to_wait(platform: str, system: Any) -> tuple[Any, Any, int]:
    """The C functions that offer the core to another thread and that sleep briefly, and the latter's argument."""
    if platform == "win32":  # any Sleep but 0 lasts until a clock tick, up to 15.6 ms, and the run would wait for it
        return system.SwitchToThread, system.Sleep, 0
    return system.sched_yield, system.usleep, 50


class Team:
    """Workers, and the struct through which they meet the calling thread."""

    def __init__(self) -> None:
        self._memory = allocate(ffi.sizeof("team") + 2 * MAX_THREADS * CACHE_LINE)
        self._address = address(self._memory)
        shared: Any = ffi.cast("team *", self._address)
        shared.cursors = self._address + ffi.sizeof("team")
        shared.counters = shared.cursors + MAX_THREADS * CACHE_LINE
        yield_cpu, sleep, shared.sleep_time = ways_to_wait(sys.platform, _system)
        shared.yield_cpu = address_of(yield_cpu)
        shared.sleep = address_of(sleep)
        self._interpret: Any = ffi.cast("void (*)(int64_t, int64_t, int64_t)", interpreter())  # it releases the GIL
        self._bells: list[threading.Lock] = []  # a worker sleeps on its own, until it is released
        self._workers: list[threading.Thread] = []
        self._dismissed = False

    def run(self, job: int, n_threads: int) -> None:
        """Runs the job struct at an address."""
        while len(self._bells) < n_threads - 1:
            self._hire()
        self._ring(n_threads - 1)
        self._interpret(self._address, 0, job)

    def dismiss(self) -> None:
        """Ends the workers."""
        self._dismissed = True
        self._ring(len(self._bells))
        for thread in self._workers:
            thread.join()

    def _ring(self, n_workers: int) -> None:
        for bell in self._bells[:n_workers]:
            if bell.locked():
                bell.release()

    def _hire(self) -> None:
        bell = threading.Lock()
        index = len(self._bells) + 1
        bell.acquire()

        def serve() -> None:
            while not self._dismissed and bell.acquire() and not self._dismissed:
                self._interpret(self._address, index, 0)

        thread = threading.Thread(target=serve, name=f"pyggml-{index}", daemon=True)
        self._bells.append(bell)  # first, so that no Ctrl-C can make two workers share an index and its scratch
        thread.start()
        self._workers.append(thread)


_idle: list[Team] = []


def run(job: int, n_threads: int) -> None:
    """`Team.run` on a team that nobody else is using. A thread that works for a party waits for that party's turn."""
    sharing = current_party.get()
    if sharing is None:
        _run_on_idle_team(job, n_threads)
        return
    cores, party = sharing
    cores.begin_run(party)
    try:
        _run_on_idle_team(job, n_threads)  # the next party gets the same team, whose workers are still spinning
    finally:
        cores.end_run(party)


def _run_on_idle_team(job: int, n_threads: int) -> None:
    try:
        team = _idle.pop()
    except IndexError:
        team = Team()
    try:
        team.run(job, n_threads)
    finally:
        _idle.append(team)


@atexit.register
def _dismiss_idle_teams() -> None:
    with contextlib.suppress(IndexError):  # another thread may take the last one at any moment
        while True:
            _idle.pop().dismiss()


# Threads do not survive a fork, and Python warns of any that are running.
at_fork(before=_dismiss_idle_teams, after_in_child=_idle.clear)

"""A plan written out as the table that the interpreter walks."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pyggml.cpu import threads
from pyggml.cpu.encoding import FIRST_TASK, LEVEL_SIZE, NEXT_SIZE, NEXT_WEIGHTS, ROW, TAIL_SIZE, Code, Level, Words
from pyggml.cpu.interpreter import NODE, address_of, ffi
from pyggml.cpu.plan import Memory, Plan
from pyggml.cpu.schedule import Schedule, Stage, lay_out, levels_of
from pyggml.cpu.stages import schedule_chain
from pyggml.errors import Error
from pyggml.graph.repeats import Chain
from pyggml.graph.storage import Arena, Bytes, address
from pyggml.graph.tensor import Tensor

PAUSE_NS = 50e6  # a run comes back to Python about this often, so that Ctrl-C works

_MAX_WORKING_THREADS = 4 * (os.cpu_count() or 1)  # more could only stand in each other's way
_PAGE = 4096


class Program:
    """Runs a plan, as often as it is asked to. With `one_by_one`, each step has a level to itself."""

    def __init__(
        self,
        plan: Plan,
        outputs: Sequence[Tensor],
        arena: Arena,
        chain: Chain | None = None,
        *,
        one_by_one: bool = False,
    ) -> None:
        self.plan = plan  # which also keeps every leaf alive
        if chain:
            schedule = schedule_chain(plan, chain)
        else:
            levels = [[step] for step in plan.steps] if one_by_one else levels_of(plan, plan.steps)
            schedule = Schedule([Stage(levels)], [0], [])
        self._schedule = schedule  # and this their substitutes
        self.levels = [level for stage in schedule.stages for level in stage.levels]
        self.offsets, size = lay_out(self.levels, [*outputs, *schedule.kept])
        widest = max((sum(step.n_tasks for step in level) for level in self.levels), default=1)
        self._n_threads = min(plan.n_threads, widest, _MAX_WORKING_THREADS)
        self._scratch = _whole_pages(size)
        self.scratch_size = _whole_pages(max((step.scratch for step in plan.steps), default=0))
        self.arena_size = self._scratch + self._n_threads * self.scratch_size
        self._arena = arena
        self._encoded_for = 0  # the arena's address, as it is in the arguments now
        self._status = plan.status.memory.data.cast("q")
        self._token = object()  # stands for this program in the arena, without a reference cycle
        self._codes = [Code(stage, self.offsets) for stage in schedule.stages]
        self._write_table()

    @property
    def has_results(self) -> bool:
        """Whether the arena holds the outputs of a whole run."""
        return self._arena.last_run is self._token

    def memory(self, output: Tensor) -> Bytes:
        """An output's bytes, in place."""
        base = output.base or output
        if base.storage:
            return output.memory
        start = self.offsets[base] + output.offset
        return self._arena.memory[start : start + output.nbytes]

    def run(self) -> None:
        """Runs every level."""
        arena = self._arena
        arena.last_run = None
        if self._encoded_for != arena.address:
            self._move_into_arena()
        self._status[0] = 0
        for job, calls in self._stretches:
            threads.run(job, self._n_threads)
            if self._status[0]:
                raise self.plan.failures[self._status[0] - 1](self._status[1])
            for call in calls:
                call(self.memory)
                if arena.last_run is not None or arena.address != self._encoded_for:
                    raise Error("a custom op ran the graph that it is part of; give it a graph of its own")
        arena.last_run = self._token

    def _move_into_arena(self) -> None:
        arena = self._arena
        arena.reserve(self.arena_size)
        for code in self._codes:
            code.move_arena(arena.address)
        for job in self._jobs:
            job.scratch = arena.address + self._scratch
        self._encoded_for = arena.address

    def _write_table(self) -> None:
        turns = self._schedule.turns
        next_turns = [iter(code.rows) for code in self._codes]
        parts = [next(next_turns[stage]) for stage in turns]
        rows = np.concatenate([*parts, np.zeros((1, ROW), np.int64)])
        n_tasks = rows[:, FIRST_TASK]
        rows[:, FIRST_TASK] = n_tasks.cumsum() - n_tasks
        _look_ahead(rows)
        # Not of a memoryview: in a cycle, Python may release that first and then crash.
        self.table: Any = ffi.from_buffer("node[]", cast(Any, rows))
        self._mark_levels(rows, [level for stage in turns for level in self._codes[stage].levels])

    def _mark_levels(self, rows: Words, levels: list[Level]) -> None:
        """Makes short levels the tails of others, and cuts the table into the stretches between returns to Python."""
        level_sizes = [0] * len(rows)
        tail_sizes = [0] * len(rows)
        pauses = [0]
        calls: list[list[Callable[[Memory], None]]] = [[]]  # the Python steps that follow each stretch
        longest = PAUSE_NS * self._n_threads
        nanoseconds = 0.0
        head = 0  # the first row of the latest level that has not become a tail
        row = 0
        for level in levels:
            if calls[-1] or nanoseconds > longest:
                pauses.append(row)
                calls.append([])
                nanoseconds = 0.0
            if level.is_serial and row > pauses[-1]:
                tail_sizes[head] += level.n_rows
            elif level.n_rows:
                head = row
                level_sizes[head] = level.n_rows
            calls[-1] += level.calls
            nanoseconds += level.nanoseconds
            row += level.n_rows
        rows[:, LEVEL_SIZE] = level_sizes
        rows[:, TAIL_SIZE] = tail_sizes

        bounds = [address(rows) + NODE * pause for pause in (*pauses, row)]
        settings = self._n_threads, 0, self.scratch_size, address(self.plan.status.memory)
        self._jobs: list[Any] = [ffi.new("job *", [*nodes, *settings]) for nodes in itertools.pairwise(bounds)]
        self._stretches = list(zip(map(address_of, self._jobs), calls, strict=True))


def _look_ahead(rows: Words) -> None:
    """Gives each row the weights of the next level that streams any, in place of its own."""
    last = len(rows) - 1  # which is empty
    streaming = np.append(np.flatnonzero(rows[:, NEXT_SIZE]), last)
    following = streaming[streaming.searchsorted(np.arange(last), side="right")]
    rows[:last, NEXT_WEIGHTS] = rows[following, NEXT_WEIGHTS]
    rows[:last, NEXT_SIZE] = rows[following, NEXT_SIZE]


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE

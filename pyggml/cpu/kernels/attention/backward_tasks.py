"""Who computes which of attention's gradients.

The gradient of q sums over cells, and those of k and v over tokens. A task that has a whole crew of heads gives all
three from five products. To share a crew, some tasks take cells and give k's and v's, and others take tokens and give
q's, which makes seven. The sums have the same order either way, so the threads may decide.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pyggml.cpu.kernels.values import WIDTH
from pyggml.cpu.plan import MAX_TASKS, TASKS_A_THREAD, Plan, table
from pyggml.cpu.simd import inline, peek
from pyggml.graph.tensor import Tensor

_WHOLE_PRODUCTS = 5
_SHARED_PRODUCTS = 7


class Work(NamedTuple):
    """A task's row of the table. Crews are counted through all batches. Runs of cells and tokens start on a tile."""

    first_crew: int
    end_crew: int
    first_cell: int
    end_cell: int
    first_token: int
    end_token: int
    gives_q: int = 0
    gives_kv: int = 0
    gives_mask: int = 0


@inline
def work_at(address: int) -> Work:
    return Work._make(peek(address + 8 * i) for i in range(len(Work._fields)))


def _runs(count: int, n_runs: int, unit: int) -> Iterator[tuple[int, int]]:
    """At most so many starts and ends, of equal numbers of units."""
    length = -(-count // (n_runs * unit)) * unit
    for start in range(0, count, length):
        yield start, min(start + length, count)


def _dealt_out(plan: Plan, tasks: list[Work]) -> Tensor:
    """Each thread starts on a slice of the table, so each slice begins with some of the first tasks."""
    slices = [tasks[thread :: plan.n_threads] for thread in range(plan.n_threads)]
    return table(np.array([work for own in slices for work in own], np.int64))


def tasks_for_operands(plan: Plan, n_crews: int, n_tokens: int, n_kv: int) -> Tensor:
    """The longest tasks come first, if the attention is causal."""
    n_shared = n_crews % plan.n_threads  # these would keep only some of the threads busy
    if n_shared * _SHARED_PRODUCTS >= plan.n_threads * _WHOLE_PRODUCTS:
        n_shared = 0
    tasks = []
    if n_crews > n_shared:
        for crews in _runs(n_crews - n_shared, MAX_TASKS // 2, 1):
            tasks.append(Work(*crews, 0, n_kv, 0, n_tokens, gives_q=1, gives_kv=1))
    if n_shared:
        shared = range(n_crews - n_shared, n_crews)
        n_runs = -(-TASKS_A_THREAD * plan.n_threads // (2 * n_shared))
        for cells in _runs(n_kv, n_runs, WIDTH):
            tasks += [Work(crew, crew + 1, *cells, 0, n_tokens, gives_kv=1) for crew in shared]
        for tokens in reversed(list(_runs(n_tokens, n_runs, WIDTH))):
            tasks += [Work(crew, crew + 1, 0, n_kv, *tokens, gives_q=1) for crew in shared]
    return _dealt_out(plan, tasks)


def tasks_for_mask(plan: Plan, n_crews: int, n_tokens: int, n_kv: int) -> Tensor:
    """Heads and batches may share a mask, so a task has them all."""
    runs = _runs(n_tokens, TASKS_A_THREAD * plan.n_threads, WIDTH)
    return _dealt_out(plan, [Work(0, n_crews, 0, n_kv, *tokens, gives_mask=1) for tokens in runs])

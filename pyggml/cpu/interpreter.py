"""The native loop that every thread runs over the node table.

Nodes come in levels, whose tasks are independent. Each thread owns an equal slice of a level's tasks, so that it
streams through neighbouring memory, and then helps with the slices of slower threads. A level is over when its tasks
are done, not when every thread has arrived: a thread that is asleep or descheduled holds nobody up.
While a thread waits it fetches its slice of the next weights, so that memory stays busy between two products.
"""

from __future__ import annotations

from typing import Any

import cffi

from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.simd import (
    CACHE_LINE,
    atomic_add,
    atomic_load,
    atomic_store,
    call_address,
    compare_and_swap,
    helper,
    pause,
    peek,
    prefetch,
)

ffi = cffi.FFI()
ffi.cdef("""
    typedef struct {
        int64_t kernel;      // void kernel(arguments, task, n_tasks, scratch)
        int64_t arguments;
        int64_t first_task;  // tasks are numbered through the whole table, which ends with an empty node
        int64_t level_size;  // nodes in this node's level
        int64_t next_weights, next_size;  // what the next level that streams weights will read
    } node;

    typedef struct {
        int64_t first_node, end_node, n_threads;
        int64_t scratch, scratch_size;  // for each thread
        int64_t status;                 // points to a word that a kernel sets to stop the run
    } job;

    typedef struct {
        int64_t job;
        int64_t yield_cpu, sleep, sleep_time;
        int64_t cursors;                // for each slice a cache line, with the first task that nobody has claimed
        int64_t last_run, apart_0[2];
        int64_t open_run, apart_1[7];   // the number of the run that workers may join, or 0
        int64_t n_inside, apart_2[7];   // the workers that may be reading the table
        int64_t n_done, apart_3[7];
    } team;
""")


def address_of(pointer: Any) -> int:
    """A cffi pointer, array or function as an integer."""
    return int(ffi.cast("intptr_t", pointer))


def _offsets(struct: str) -> list[int]:
    return [field.offset for name, field in ffi.typeof(struct).fields or () if not name.startswith("apart")]


NODE = ffi.sizeof("node")
KERNEL, ARGUMENTS, FIRST_TASK, LEVEL_SIZE, NEXT_WEIGHTS, NEXT_SIZE = _offsets("node")
FIRST_NODE, END_NODE, N_THREADS, SCRATCH, SCRATCH_SIZE, STATUS = _offsets("job")
JOB, YIELD_CPU, SLEEP, SLEEP_TIME, CURSORS, LAST_RUN, OPEN_RUN, N_INSIDE, N_DONE = _offsets("team")

# Turns of a waiting loop, after which a thread:
HELP_AFTER = 16  # looks at the other slices; at once would only pull their cursors out of their owners' caches
YIELD_AFTER = 256  # offers its core to other threads
SLEEP_AFTER = 8192  # sleeps; some milliseconds, which outlasts the Python between two decoding steps

MAX_FETCHED = 192 << 10  # bytes; they must stay in the L2 cache until they are used


@helper
def wait(team: int, turns: int) -> None:
    if turns < YIELD_AFTER:
        pause()
    elif turns < SLEEP_AFTER:
        call_address(peek(team + YIELD_CPU))
    else:
        call_address(peek(team + SLEEP), peek(team + SLEEP_TIME))


@helper
def run_slice(team: int, job: int, node: int, end: int, owner: int, scratch: int) -> None:
    """Claims and runs what is left of one thread's slice of the level that starts at `node` and ends at task `end`."""
    n_threads, begin = peek(job + N_THREADS), peek(node + FIRST_TASK)
    first = begin + ((end - begin) * owner + n_threads - 1) // n_threads
    last = begin + ((end - begin) * (owner + 1) + n_threads - 1) // n_threads
    cursor, finished = peek(team + CURSORS) + owner * CACHE_LINE, 0
    while first < last:
        seen = atomic_load(cursor)
        task = max(seen, first)
        if task >= last:
            break
        if compare_and_swap(cursor, seen, task + 1):
            while task >= peek(node + NODE + FIRST_TASK):
                node += NODE
            if atomic_load(peek(job + STATUS)) == 0:
                offset = peek(node + FIRST_TASK)
                n_tasks = peek(node + NODE + FIRST_TASK) - offset
                call_address(peek(node + KERNEL), peek(node + ARGUMENTS), task - offset, n_tasks, scratch)
            finished += 1
    if finished:
        atomic_add(team + N_DONE, finished)


@helper
def run_levels(team: int, job: int, thread: int) -> None:
    node, n_threads = peek(job + FIRST_NODE), peek(job + N_THREADS)
    scratch = peek(job + SCRATCH) + thread * peek(job + SCRATCH_SIZE)
    weights = fetched = fetch_end = 0
    while node < peek(job + END_NODE):
        if weights != peek(node + NEXT_WEIGHTS):
            weights, size = peek(node + NEXT_WEIGHTS), peek(node + NEXT_SIZE) // n_threads
            fetched = weights + thread * size
            fetch_end = fetched + min(size, MAX_FETCHED)
        next_level = node + peek(node + LEVEL_SIZE) * NODE
        end, visited, turns = peek(next_level + FIRST_TASK), 0, 0
        while atomic_load(team + N_DONE) < end:
            if visited == 0 or (turns >= HELP_AFTER and visited < n_threads):
                run_slice(team, job, node, end, (thread + visited) % n_threads, scratch)
                visited += 1
            elif fetched < fetch_end:
                for line in range(8):
                    prefetch(fetched + line * CACHE_LINE)
                fetched, turns = fetched + 8 * CACHE_LINE, turns + 1
            else:
                wait(team, turns)
                turns += 1
        node = next_level


@kernel
def leader() -> Body:
    """The calling thread's part: opens a run, works on it, and returns when no worker can touch its memory."""

    def run(team: int, job: int) -> None:
        atomic_store(team + JOB, job)
        for thread in range(peek(job + N_THREADS)):
            atomic_store(peek(team + CURSORS) + thread * CACHE_LINE, 0)
        atomic_store(team + N_DONE, peek(peek(job + FIRST_NODE) + FIRST_TASK))
        atomic_add(team + LAST_RUN, 1)
        atomic_store(team + OPEN_RUN, atomic_load(team + LAST_RUN))
        run_levels(team, job, 0)
        atomic_store(team + OPEN_RUN, 0)
        turns = 0
        while atomic_load(team + N_INSIDE):
            wait(team, turns)
            turns += 1

    return run


@kernel
def worker() -> Body:
    """Joins each run that needs this thread, and returns when there has been none for a while."""

    def run(team: int, thread: int) -> None:
        joined, turns = 0, 0
        while turns < SLEEP_AFTER:
            offered = atomic_load(team + OPEN_RUN)
            if offered != 0 and offered != joined:
                atomic_add(team + N_INSIDE, 1)
                job = atomic_load(team + JOB)
                if atomic_load(team + OPEN_RUN) == offered and thread < peek(job + N_THREADS):
                    run_levels(team, job, thread)
                    turns = 0
                atomic_add(team + N_INSIDE, -1)
                joined = offered
            wait(team, turns)
            turns += 1

    return run

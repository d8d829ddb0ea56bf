"""The one scheduler. At each step every running request proposes tokens, one pass runs, and each accepts some.

What to propose and to accept is up to a request's `Strategy`. This file decides only who runs: requests join and leave
at any step, and wait when the cache is full. It has no thread of its own; callers that wait for text take `Turns`.
A turn that touches other callers' requests is `shielded`, so that Ctrl-C can end only the caller's own.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pyggml.errors import ContextFullError
from pyggml.kv import reuse, room
from pyggml.runtime.engine.completion import FinishReason
from pyggml.runtime.engine.strategy import ROW_COST, Results, Strategy
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.graphs import PassGraph
from pyggml.runtime.forward.run import Run
from pyggml.runtime.speculate.drafts import BUSY
from pyggml.system.shield import shielded
from pyggml.system.turns import Turns

MAX_RUNNING = 64
CHUNKS = 16, 32, 64, 128  # the tokens in a step while some request is generating, which waits for the whole step
STEP_WORK = 12e9  # the tokens times the bytes of weights that a slow core gets through in a quarter of a second
HEADROOM = 16  # cells left for each running request when another joins, so that it is not suspended again at once
LOOKAHEAD = 256  # how many waiting requests are considered at a time
MIN_SHARED = 8  # a common start of this many tokens is worth waiting for


class Proposal(NamedTuple):
    """What a request wants evaluated in this step."""

    strategy: Strategy
    runs: list[Run]


class Scheduler:
    """Runs requests on a decoder. A token meets `weight_bytes` on its way. Any thread may call the public methods."""

    def __init__(self, decoder: Decoder, weight_bytes: int) -> None:
        self.decoder = decoder
        self._store = decoder.store
        self._turns = Turns()
        self._arrived = deque[Strategy]()  # this and the next are the only lists that are touched out of turn
        self._cancelled = deque[Strategy]()
        self._waiting: list[Strategy] = []
        self._running: list[Strategy] = []  # oldest first
        self._sole_caller: object = None  # the one whose requests are waiting and running, or None if there are more
        self._review_due = False  # whether a request has come or gone, or a waiting one may now fit
        self._was_full = False  # whether the last step's tokens did not fit
        affordable = STEP_WORK * decoder.n_threads
        self._chunk = max([n for n in CHUNKS if n * weight_bytes <= affordable], default=CHUNKS[0])
        self._max_running = min(MAX_RUNNING, decoder.n_ubatch)
        if self._store.recycling:  # the window layers have room for only so many
            self._max_running = min(self._max_running, self._store.size.n_seq_max)

    @property
    def n_running(self) -> int:
        """How many requests are in the batch."""
        return len(self._running)

    @property
    def n_requests(self) -> int:
        """How many requests are running or waiting."""
        return len(self._arrived) + len(self._waiting) + len(self._running)

    def submit(self, strategy: Strategy) -> None:
        """Queues a request. Nothing happens until somebody waits."""
        request = strategy.request
        if request.limit == request.n_prompt and not request.is_scoring:  # there is nothing to compute
            request.finish("length")
        else:
            self._arrived.append(strategy)

    def advance(self, needless: Callable[[], bool]) -> None:
        """One turn, for a thread that waits on behalf of coroutines. Cancelled requests need not wait for a step."""
        self._take_turn(self._drop_cancelled if self._cancelled else self._step, needless)

    def wait(self, strategy: Strategy, has_news: Callable[[], bool]) -> None:
        """Runs steps, or lets other threads run them, until the request has news, such as text or its end."""
        while not has_news():
            if self._has_others(strategy.caller):
                self._take_shielded_turn(self._step, has_news)
            else:
                self._take_turn(functools.partial(self._step_alone, strategy.caller), has_news)

    def cancel(self, strategy: Strategy, *, wait: bool = True) -> None:
        """Ends the request before the next step."""
        request = strategy.request
        if request.outcome is None:
            self._cancelled.append(strategy)
            self._review_due = True
        if wait and request.outcome is None and not self._turns.is_mine:
            take_turn = self._take_shielded_turn if self._has_others(strategy.caller) else self._take_turn
            take_turn(self._drop_cancelled, lambda: request.outcome is not None)

    def alone(self, work: Callable[[], None], *, cancel: bool = False) -> None:
        """Runs `work` with all requests suspended, or cancelled."""

        def turn() -> None:
            self._take_arrivals()
            if cancel:
                self._cancelled += self._running + self._waiting
            self._drop_cancelled()
            self._suspend(len(self._running))
            work()

        take_turn = self._take_shielded_turn if self.n_requests and not cancel else self._take_turn
        take_turn(turn, lambda: False, urgent=True)

    def _has_others(self, caller: object) -> bool:
        """Whether any request is another caller's. Out of turn, this may be a moment out of date."""
        if (self._running or self._waiting) and self._sole_caller is not caller:
            return True
        return bool(self._arrived) and any(strategy.caller is not caller for strategy in tuple(self._arrived))

    def _take_turn(self, work: Callable[[], None], needless: Callable[[], bool], *, urgent: bool = False) -> None:
        self._turns.take(functools.partial(self._guarded, work), needless, urgent=urgent)

    def _take_shielded_turn(
        self, work: Callable[[], None], needless: Callable[[], bool], *, urgent: bool = False
    ) -> None:
        turn = functools.partial(self._take_turn, work, needless, urgent=urgent)
        if self._store.is_held_by_this_thread:  # as in a hook; another thread would wait for it forever
            turn()
        else:
            shielded(turn)

    # All that follows runs in a turn.

    def _guarded(self, work: Callable[[], None]) -> None:
        with self._store.lock:
            try:
                work()
            except BaseException:  # such as Ctrl-C, which is no reason to fail other threads' requests
                reuse.release_all(self._store)
                self._suspend(len(self._running))
                raise

    def _step(self) -> None:
        self._take_arrivals()
        self._step_those_taken()

    def _step_alone(self, caller: object) -> None:
        """A step that Ctrl-C may cut short, so there is none if another caller's request has just come."""
        self._take_arrivals()
        if self._sole_caller is caller:
            self._step_those_taken()

    def _step_those_taken(self) -> None:
        if self._review_due or not self._running or self._store.unusable:
            self._store.check_open()
            self._review_due = False
            self._drop_cancelled()
            self._admit()
        if proposals := self._gather_proposals():
            self._run(proposals)

    def _take_arrivals(self) -> None:
        """Each request stays listed until it has been dealt with, in case of an interruption."""
        while self._arrived:
            strategy = self._arrived[0]
            if not self._running and not self._waiting:
                self._sole_caller = strategy.caller
            elif strategy.caller is not self._sole_caller:
                self._sole_caller = None
            if strategy not in self._waiting[-1:]:
                self._waiting.append(strategy)
            self._review_due = True
            self._arrived.popleft()

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            strategy = self._cancelled[0]
            if strategy.request.outcome is None:
                strategy.release()
                for strategies in (self._running, self._waiting, self._arrived):
                    if strategy in strategies:
                        strategies.remove(strategy)
                strategy.request.finish("cancelled")
            self._cancelled.popleft()

    def _admit(self) -> None:
        """Starts waiting requests in their order, each on the longest prefix there is, for as long as they fit."""
        for strategy in self._waiting[:LOOKAHEAD]:
            if len(self._running) >= self._max_running:
                break
            reusable = strategy.reusable()
            if any(other.promises(reusable, MIN_SHARED) for other in self._running):
                continue
            self._running.append(strategy)
            self._waiting.remove(strategy)
            n_cached = strategy.begin(self._running)
            needed = sum(running.n_pending() + HEADROOM for running in self._running)
            if len(self._running) > 1 and needed > room.n_available(self._store):
                self._suspend(1)
                break
            strategy.request.start(n_cached)

    def _gather_proposals(self) -> list[Proposal]:
        """Fills one micro-batch: first with those that have least to evaluate, and prompts in the room that is left."""
        pending = [(strategy.n_pending(), age, strategy) for age, strategy in enumerate(self._running)]
        load = sum([n_pending for n_pending, _, _ in pending])
        if self._was_full:
            load = max(load, BUSY)  # so that nobody drafts

        proposals = []
        space = self.decoder.n_ubatch
        for n_pending, _, strategy in sorted(pending):
            try:
                runs = strategy.propose(space, load)
            except Exception as error:
                self._end(strategy, error)
                continue
            if not runs:  # a slice of a tower's work has taken the rest of the step
                break
            proposals.append(Proposal(strategy, runs))
            if n_pending == 1 and strategy.request.is_answering:  # it waits for the whole step, so keep that short
                space = min(space, max(self._chunk, 2 * len(pending)))
            for run in runs:
                space -= _cost_in_tokens(run, is_prompt=n_pending > 1)
            if space <= 0:
                break
        return proposals

    def _run(self, proposals: list[Proposal]) -> None:
        """One pass for all the proposals, of which each request then accepts what it will."""
        try:
            results = self._evaluate(proposals)
        except ContextFullError as error:
            self._make_room(error)
            return
        except Exception as error:
            for strategy, _ in proposals:
                self._end(strategy, error)
            return

        self._was_full = False
        for strategy, runs in proposals:
            if not strategy.request.is_answering:
                self._review_due = True  # others may build on its prompt now
            ending: FinishReason | Exception | None
            try:
                ending = strategy.accept(runs, results[runs[0].seq])
            except Exception as error:
                ending = error
            if ending is not None:
                self._end(strategy, ending)

    def _evaluate(self, proposals: list[Proposal]) -> dict[int, Results]:
        """Gives the results of each sequence. Those of one request share theirs."""
        if self.decoder.network.long:  # each network gets one pass
            proposals.sort(key=lambda proposal: proposal.strategy.sequence.is_long)
        all_runs = []
        results = {}
        outputs = proposals[0].strategy.outputs
        for strategy, runs in proposals:
            all_runs += runs
            rows = Results(strategy.outputs)
            for run in runs:
                results[run.seq] = rows
            if strategy.outputs != outputs:
                outputs = outputs.joined(strategy.outputs)
        self.decoder.decode(all_runs, outputs, functools.partial(_collect, results))
        return results

    def _make_room(self, error: ContextFullError) -> None:
        """First the drafts give way, and then the newest request. One that does not fit alone ends."""
        if not self._was_full:
            self._was_full = True
        elif len(self._running) > 1:
            self._suspend(1)
        else:
            (strategy,) = self._running
            self._end(strategy, "length" if strategy.request.is_answering else error)

    def _suspend(self, n: int) -> None:
        """Sends the newest `n` running requests back to the front of the queue."""
        for strategy in self._running[::-1][:n]:
            strategy.release()
            if strategy not in self._waiting:
                self._waiting.insert(0, strategy)
            self._running.remove(strategy)

    def _end(self, strategy: Strategy, ending: FinishReason | Exception) -> None:
        self.cancel(strategy, wait=False)  # which ends it even if the following lines are interrupted
        strategy.release(failed=isinstance(ending, Exception))
        self._running.remove(strategy)  # before the outcome is set, because other threads watch that
        if isinstance(ending, Exception):
            strategy.request.outcome = ending
        else:
            strategy.request.finish(ending)


def _cost_in_tokens(run: Run, *, is_prompt: bool) -> int:
    """How much of a step the run takes."""
    cost = len(run.tokens)
    if is_prompt and run.n_logits > 1:  # it is being scored, and each further row goes through the output matrix
        cost += (ROW_COST - 1) * (run.n_logits - 1)
    return cost


def _collect(results: Mapping[int, Results], graph: PassGraph, runs: Sequence[Run]) -> None:
    """All rows are copied before any is used, since a logits processor may itself decode, which overwrites them."""
    row = 0
    for run in runs:
        results[run.seq].take(graph, row, row + run.n_logits)
        row += run.n_logits

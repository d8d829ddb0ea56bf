"""The one scheduler: requests join and leave a running batch, share prefixes, and wait when the cache is full.

It has no thread of its own. Whichever caller is waiting for text takes a turn, and runs one step for everybody.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from pyggml.errors import ContextFullError, Error
from pyggml.kv.cells import Integers
from pyggml.kv.prefixes import common_length
from pyggml.runtime.decoder import Decoder, Outputs, Plan, Run
from pyggml.runtime.request import FinishReason, Request

MAX_RUNNING = 64
CHUNK_BESIDE_STREAMS = 128  # the tokens in a step while some request is generating, which waits for the whole step
HEADROOM = 16  # cells left for each running request when another joins, so that it is not suspended again at once
LOOKAHEAD = 256  # how many waiting requests are considered at a time
MIN_SHARED = 8  # a common start of this many tokens is worth waiting for

_LOGITS = Outputs()

T = TypeVar("T")


class Scheduler:
    """Runs requests on a decoder. Its public methods may be called from any thread."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._store = decoder, decoder.store
        self._arrived = deque[Request]()  # this and the next are the only lists that are touched out of turn
        self._cancelled = deque[Request]()
        self._waiting: list[Request] = []
        self._running: list[Request] = []  # oldest first
        self._review_due = False  # whether a request has come or gone, or a waiting one may now fit
        size = self._store.size
        self._max_running = min(MAX_RUNNING, size.n_ubatch, size.n_seq_max if self._store.recycling else MAX_RUNNING)

        self._mutex = threading.Lock()
        self._turn_ended = threading.Condition(self._mutex)
        self._turn: int | None = None  # the thread whose turn it is
        self._contended = False  # whether a thread waits for a turn to end
        self._urgent: set[int] = set()  # threads that wait to have the cache to themselves

    @property
    def n_requests(self) -> int:
        """How many requests are running or waiting."""
        return len(self._arrived) + len(self._waiting) + len(self._running)

    def submit(self, request: Request) -> None:
        """Queues a request. Nothing happens until somebody waits."""
        if request.limit == request.n_prompt:
            request.finish("length")
        else:
            self._arrived.append(request)
            self._review_due = True

    def wait(self, request: Request) -> None:
        """Runs steps, or lets other threads run them, until the request has text to give or has ended."""
        while not request.pieces and request.outcome is None:
            self._take_turn(self._step, request.has_news)

    def cancel(self, request: Request, *, wait: bool = True) -> None:
        """Ends the request before the next step."""
        if request.outcome is None:
            self._cancelled.append(request)
            self._review_due = True
        if wait and request.outcome is None and self._turn != threading.get_ident():
            self._take_turn(self._drop_cancelled, lambda: request.outcome is not None)

    def alone(self, work: Callable[[], None], *, cancel: bool = False) -> None:
        """Runs `work` with all requests suspended, or cancelled."""

        def turn() -> None:
            self._take_arrivals()
            if cancel:
                self._cancelled += self._running + self._waiting
            self._drop_cancelled()
            self._suspend(len(self._running))
            work()

        self._take_turn(turn, lambda: False, urgent=True)

    def _take_turn(self, work: Callable[[], None], needless: Callable[[], bool], urgent: bool = False) -> None:
        me = threading.get_ident()
        if self._turn == me:
            raise Error("an LLM cannot be used from inside its own logits processors or hooks")
        try:
            with self._mutex:
                if urgent:
                    self._urgent.add(me)
                while self._turn is not None or (self._urgent and not urgent):
                    self._contended = True
                    self._turn_ended.wait()
                    if needless():
                        return
                self._turn = me
            with self._store.lock:
                try:
                    work()
                except BaseException:  # such as Ctrl-C, which is no reason to fail other threads' requests
                    self._store.release_all()
                    self._suspend(len(self._running))
                    raise
        finally:
            with self._mutex:
                if self._turn == me:
                    self._turn = None
                if urgent:
                    self._urgent.discard(me)
                if self._contended and self._turn is None:
                    self._turn_ended.notify_all()
                    self._contended = False

    # All that follows runs in a turn.

    def _step(self) -> None:
        if self._review_due or not self._running or self._store.closed:
            self._store.check_open()
            self._review_due = False
            self._drop_cancelled()
            self._take_arrivals()
            self._admit()
        if self._running:
            self._advance()

    def _take_arrivals(self) -> None:
        while self._arrived:
            self._waiting.append(self._arrived.popleft())

    def _drop_cancelled(self) -> None:
        """Each request stays listed until it has been dealt with, in case of an interruption."""
        while self._cancelled:
            self._take_arrivals()
            request = self._cancelled[0]
            if request.outcome is None:
                self._store.release(request.seq)
                for requests in (self._running, self._waiting):
                    if request in requests:
                        requests.remove(request)
                request.finish("cancelled")
            self._cancelled.popleft()

    def _n_pending(self, request: Request) -> int:
        """How many of its tokens are not in the cache."""
        return len(request.tokens) - self._store.full.next_position(request.seq)

    def _admit(self) -> None:
        """Starts waiting requests in their order, each on the longest stored prefix, for as long as they fit."""
        store = self._store
        if self._waiting and not store.recycling:  # with windows, each such copy would hold on to cells of its own
            for request in self._running:
                store.remember(request.seq)
        for request in self._waiting[:LOOKAHEAD]:
            if len(self._running) >= self._max_running:
                break
            reusable = np.array(request.tokens[:-1], np.int64)  # the last token is evaluated for its logits
            if any(self._will_provide(other, reusable) for other in self._running):
                continue
            request.seq = store.new_sequence()
            self._running.append(request)
            self._waiting.remove(request)
            n_cached = store.reuse(reusable, request.seq)
            needed = sum(self._n_pending(running) + HEADROOM for running in self._running)
            if len(self._running) > 1 and needed > store.n_available():
                self._suspend(1)
                break
            request.start(n_cached)

    def _will_provide(self, running: Request, tokens: Integers) -> bool:
        """Whether a running request is about to evaluate more of these tokens."""
        n_done = self._store.full.next_position(running.seq)
        if n_done >= min(running.n_prompt, len(tokens)):
            return False
        return common_length(np.array(running.tokens, np.int64), tokens) >= max(n_done + 1, MIN_SHARED)

    def _advance(self) -> None:
        """Decodes one micro-batch: a token for each generating request, and prompts in the room that is left."""
        batch: list[tuple[Request, Run]] = []
        runs, room, outputs = [], self.decoder.n_ubatch, _LOGITS
        for request in self._running if len(self._running) == 1 else sorted(self._running, key=self._n_pending):
            start = self._store.full.next_position(request.seq)
            tokens = request.tokens[start : start + room]
            runs.append(Run(request.seq, tokens, int(start + room >= len(request.tokens))))
            batch.append((request, runs[-1]))
            if start >= request.n_prompt and room > CHUNK_BESIDE_STREAMS:
                room = CHUNK_BESIDE_STREAMS
            if request.outputs > outputs:  # the longest shortlist serves all
                outputs = request.outputs
            if (room := room - len(tokens)) <= 0:
                break
        try:
            plan = self.decoder.decode(runs, outputs)
        except ContextFullError as error:
            if len(self._running) > 1:
                self._suspend(1)
            else:
                self._end(request, "length" if len(request.tokens) > request.n_prompt else error)
        except Exception as error:
            for request, _ in batch:
                self._end(request, error)
        else:
            self._sample(plan, batch)

    def _sample(self, plan: Plan, batch: list[tuple[Request, Run]]) -> None:
        # Whole rows are copied first and sampled last: a logits processor may itself decode, which overwrites results.
        row, later = 0, []
        for request, run in batch:
            if len(request.tokens) == request.n_prompt:
                self._share_prompt(request)
            if run.n_logits and request.outputs.n_best:
                self._choose(request, request.sampler.pick, plan.best(row))
            elif run.n_logits:
                later.append((request, plan.logits()[row].copy()))
            row += run.n_logits
        for request, logits in later:
            self._choose(request, request.sample, logits)

    def _choose(self, request: Request, choose: Callable[[T], int], candidates: T) -> None:
        ending: FinishReason | Exception | None
        try:
            ending = request.accept(choose(candidates))
        except Exception as error:
            ending = error
        if ending is not None:
            self._end(request, ending)

    def _share_prompt(self, request: Request) -> None:
        """Lets others build on as much of the prompt as is done. Its end stays stored for the next turn of a chat."""
        earlier, request.stored = request.stored, self._store.remember(request.seq)
        if earlier is not None:
            self._store.remove(earlier)
        self._review_due = True

    def _suspend(self, n: int) -> None:
        """Sends the newest `n` running requests back to the front of the queue."""
        for request in self._running[::-1][:n]:
            self._store.release(request.seq)
            if request not in self._waiting:
                self._waiting.insert(0, request)
            self._running.remove(request)

    def _end(self, request: Request, ending: FinishReason | Exception) -> None:
        self.cancel(request, wait=False)  # which ends it even if the following lines are interrupted
        self._store.release(request.seq)
        self._running.remove(request)  # before the outcome is set, because other threads watch that
        if isinstance(ending, Exception):
            request.outcome = ending
        else:
            request.finish(ending)

"""What the scheduler asks of a request at each step, and what all ways of choosing tokens share: the prompt."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from pyggml.kv.cells import Integers
from pyggml.kv.disk.prompts import DiskPrompt
from pyggml.kv.prefixes import common_length
from pyggml.kv.recurrent import SNAPSHOT_SPACING, SNAPSHOTS_BEFORE_END
from pyggml.kv.sequence import CachedSequence
from pyggml.runtime.engine.completion import FinishReason
from pyggml.runtime.engine.looking import Looking
from pyggml.runtime.engine.prompt_cache import PromptCache
from pyggml.runtime.engine.request import Request
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.graphs import Outputs, PassGraph
from pyggml.runtime.forward.run import Floats, PictureRows, Run

ROW_COST = 4  # a prompt's token whose logits are wanted takes the room of this many, in time and in memory


class Results:
    """A step's wanted rows for one request: `best` if it asked for a shortlist, else `logits`; and maybe `hidden`."""

    __slots__ = "_outputs", "best", "hidden", "logits"

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self.best: list[tuple[list[int], list[float]]] = []
        self.logits: list[Floats] = []
        self.hidden: list[Floats] = []

    def take(self, graph: PassGraph, start: int, end: int) -> None:
        """Copies these rows of a pass."""
        if self._outputs.n_best:
            self.best += map(graph.best, range(start, end))
        elif start < end:
            self.logits.extend(graph.logits()[start:end].copy())
            if self._outputs.hidden:
                self.hidden.extend(graph.hidden()[start:end])


class Strategy(ABC):
    """A request's way through the steps. While it runs, `sequence` holds those of its tokens that have been evaluated.

    It may be suspended before any step, and must then be able to begin again from `request.tokens`.
    `label` is what interventions call it.
    """

    outputs = Outputs()  # what it needs of each wanted row

    def __init__(self, request: Request, decoder: Decoder, label: int = 0) -> None:
        self.request = request
        self.sequence = decoder.new_sequence()
        self.caller: object = request  # the same for all the requests that one call has made
        self._prompt_cache: PromptCache | None = None
        self._on_disk: DiskPrompt | None = None
        self._has_begun_anew = False  # whether the disk has yet to be asked for more of the prompt
        self._decoder = decoder
        self._label = label
        self._looking = Looking(request.spans, decoder)
        self._stored: list[CachedSequence | None] = []  # the prefixes that it has stored on its way
        self._marks = {request.n_prompt - n for n in SNAPSHOTS_BEFORE_END}
        self._marks.update(range(SNAPSHOT_SPACING, request.n_prompt, SNAPSHOT_SPACING))

    @abstractmethod
    def propose(self, room: int, load: int) -> list[Run]:
        """Up to `room` tokens for the next pass. `load` is how many all running requests have pending.

        With no runs, it has spent the step on a picture. A picture that cannot be split may take more than `room`.
        """

    @abstractmethod
    def accept(self, runs: Sequence[Run], results: Results) -> FinishReason | None:
        """Makes what it will of the pass that has evaluated those runs, and says why the request ends, if it does."""

    def use_prompt_cache(self, prompt_cache: PromptCache | None) -> None:
        """Lets it start from what is on disk, and leave its prompt there."""
        self._prompt_cache = prompt_cache
        if prompt_cache:
            prompt_cache.prepare(self.request)

    def first_wanted(self) -> int:
        """The first position whose results it needs. Everything before that may come from the cache."""
        return len(self.request.tokens) - 1

    def n_pending(self) -> int:
        """How many tokens it has to evaluate before it can choose again."""
        return len(self.request.tokens) - self.sequence.length

    def reusable(self) -> Integers:
        """The tokens that it can take from others. Interventions must see every token, and so allow for none."""
        n_reusable = 0 if self._decoder.interventions.names else self.first_wanted()
        return self._keys()[:n_reusable]

    def _keys(self) -> Integers:
        tokens = self.request.tokens
        return self.sequence.keys_for(self._decoder.sight.keys_of(tokens, self.request.spans), len(tokens))

    def begin(self, running: Sequence[Strategy]) -> int:
        """Starts on the longest prefix that anybody has evaluated, and gives its length."""
        others = [other.sequence for other in running if other is not self]
        match = self.sequence.begin_on(self.reusable(), others)
        self._marks.add(match.common)
        self._has_begun_anew = True
        return match.reused

    def promises(self, keys: Integers, at_least: int) -> bool:
        """Whether its prompt is about to add to what is evaluated of these tokens. Then it keeps a state for them."""
        n_done = self.sequence.length
        if n_done >= min(self.request.n_prompt, len(keys)):
            return False
        n_common = common_length(self._keys(), keys)
        if n_common <= n_done or n_common < at_least:
            return False
        self._marks.add(n_common)
        return True

    def release(self, *, failed: bool = False) -> None:
        """Gives up its cells, which stay as a stored prefix. After a failure nothing stays: the cause may be in it."""
        if failed:
            for sequence in filter(None, [self.sequence, *self._stored]):
                sequence.discard()
        self._store_sequence()
        self._looking.stop()

    def _store_sequence(self) -> None:
        """Empties it. Its cells stay as a prefix, and its prompt on disk."""
        if on_disk := self._on_disk:
            self._on_disk = None
            on_disk.save(self._marks, ending=True)
        self._stored.append(self.sequence.release())

    def _catch_up(self, room: int) -> Run | None:
        """The next of the tokens that are not in the cache, unless they wait for the tower."""
        tokens = self.request.tokens
        if len(tokens) > self.sequence.longest and self.sequence.length:  # it starts over, in chunks like a prompt
            self.release()
            self.begin([])
        if self._prompt_cache:
            self._use_disk(self._prompt_cache)
        start = self.sequence.length
        first_wanted = max(self.first_wanted(), start)
        max_rows = max(1, room // ROW_COST)
        end = min(len(tokens), start + room, first_wanted + max_rows)
        pictures: Sequence[PictureRows] = ()
        if self.request.spans and start < self.request.n_prompt:
            end, pictures = self._looking.next_chunk(start, end)
            if end == start:
                return None
        n_logits = max(0, end - first_wanted)
        number = self.sequence.number
        return Run(number, tokens[start:end], n_logits, None, self._marks, self._label, len(tokens), pictures)

    def _use_disk(self, prompt_cache: PromptCache) -> None:
        """First takes what the disk has of the prompt, and then gives it what has been computed."""
        request = self.request
        if self._decoder.hooks or self._decoder.interventions.names:  # their cells must never mix with plain ones
            self._on_disk = None
        elif self._has_begun_anew:
            self._has_begun_anew = False
            self._on_disk = prompt_cache.open(request, self.sequence, self._keys()[: request.n_prompt])
            if self._on_disk:
                n_before = self.sequence.length
                self._marks.add(self._on_disk.restore(self.first_wanted()))
                if self.sequence.length > n_before and not request.is_answering:
                    request.n_cached = self.sequence.length
        if self._on_disk:
            self._on_disk.save(self._marks, ending=False)

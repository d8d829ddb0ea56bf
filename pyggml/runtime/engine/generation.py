"""Sampling one token after another, with a draft to get several from one pass."""

from __future__ import annotations

from collections.abc import Sequence

from pyggml.runtime.engine.completion import FinishReason
from pyggml.runtime.engine.request import Request
from pyggml.runtime.engine.strategy import Results, Strategy
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.run import Run
from pyggml.runtime.speculate.drafting import Drafting
from pyggml.runtime.speculate.drafts import Drafter


class Generation(Strategy):
    """Proposes its latest token, and then a guess at those that follow.

    Each row is sampled just as it would be without the draft. For as long as the result is what was guessed, the next
    row is valid too. So a draft decides how many tokens a pass gives, and never which.
    """

    def __init__(self, request: Request, decoder: Decoder, label: int, drafting: Drafting) -> None:
        super().__init__(request, decoder, label)
        self.outputs = request.outputs
        self._drafter = drafting.new_drafter(request.dictated, self.sequence)
        self._draft: list[int] = []

    def first_wanted(self) -> int:
        request = self.request
        next_token = request.next_scored if request.is_scoring else len(request.tokens)
        return next_token - 1

    def propose(self, room: int, load: int) -> list[Run]:
        request = self.request
        run = self._catch_up(room)
        if run is None:
            return []
        self._draft = []
        self.sequence.anchor(None)
        if self._decoder.interventions.names:  # which must never see a rejected token
            return [run]

        ends_prompt = run.n_logits == 1 and len(run.tokens) > 1
        if request.is_seeded and ends_prompt:
            # The same request again will evaluate only the prompt's last token, which must round the same way now.
            run = run.part(0, len(run.tokens) - 1)

        if self._drafter is None:
            return [run]
        if not request.is_answering:
            self._drafter.prepare(request.tokens[: self.sequence.length + len(run.tokens)])
        elif len(run.tokens) == 1 and run.n_logits == 1:
            self._add_draft(run, self._drafter, room, load)
        return [run]

    def _add_draft(self, run: Run, drafter: Drafter, room: int, load: int) -> None:
        length = len(self.request.tokens)
        fair_share = min(room, self._decoder.n_ubatch // load)
        max_guesses = min(fair_share - 1, self.request.limit - length - 1, self.sequence.longest - length)
        self._draft = drafter.guess(self.request.tokens, max_guesses, load)
        if self._draft:
            self.sequence.anchor(length)
            run.tokens.extend(self._draft)
            run.n_logits = len(run.tokens)

    def accept(self, runs: Sequence[Run], results: Results) -> FinishReason | None:
        request = self.request
        n_scored = 0
        if request.is_scoring:
            n_scored = request.score_prompt(results.logits)
            if not request.is_scoring and request.limit == request.n_prompt:
                return "length"
        if n_scored == runs[0].n_logits:  # no row is left to sample from
            return None
        if not request.is_answering:
            self._stored.append(self.sequence.keep_window())  # for a chat's next turn
        return self._sample(results, first_row=n_scored)

    def _sample(self, results: Results, first_row: int) -> FinishReason | None:
        """Takes a token from each row, up to the first that is not the one that was guessed."""
        request = self.request
        n_valid = len(request.tokens)  # of the tokens in the cache
        request.n_drafted += len(self._draft)
        for row, guess in enumerate((*self._draft, None), first_row):
            token = request.sampler.pick(results.best[row]) if results.best else request.sample(results.logits[row])
            ending = request.accept(token)
            if token == guess:
                request.n_accepted += 1
            if ending or token != guess:
                break
            n_valid += 1
        if self._draft:
            self.sequence.settle(n_valid)
        return ending

    def release(self, *, failed: bool = False) -> None:
        super().release(failed=failed)
        if self._drafter:
            self._drafter.release()

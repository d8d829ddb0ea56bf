"""Beam search and contrastive search. Their branches are sequences that share all the cells before the fork."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyggml.graph import ops
from pyggml.graph.leaves import tensor
from pyggml.kv.cells import Integers
from pyggml.kv.sequence import CachedSequence
from pyggml.runtime.engine.completion import FinishReason
from pyggml.runtime.engine.request import Request
from pyggml.runtime.engine.sampling import largest, log_softmax
from pyggml.runtime.engine.strategy import Results, Strategy
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.graphs import Outputs
from pyggml.runtime.forward.run import Floats, Run


class Branch(NamedTuple):
    """A sequence, and the token that is tried on it."""

    sequence: CachedSequence
    token: int


class Search(Strategy):
    """After the prompt, evaluates one token on each of its branches, in as many steps as that takes, and chooses."""

    def __init__(self, request: Request, decoder: Decoder) -> None:
        super().__init__(request, decoder)
        self._branches: list[Branch] = []
        self._n_done = 0  # of the branches
        self._position = 0  # of their tokens

    @abstractmethod
    def _accept_prompt(self, results: Results) -> FinishReason | None:
        """Takes the results for a piece of `request.tokens`; after the last piece, it forks."""

    @abstractmethod
    def _accept_branches(self, first: int, results: Results) -> FinishReason | None:
        """Takes the results for the branches from `first` on; after the last of them, it forks again or ends."""

    def n_pending(self) -> int:
        return len(self._branches) - self._n_done or super().n_pending()

    def promises(self, keys: Integers, at_least: int) -> bool:
        return not self._branches and super().promises(keys, at_least)

    def propose(self, room: int, load: int) -> list[Run]:
        if not self._branches_are_intact():
            self.release()
            self.begin([])
        if not self._branches:
            run = self._catch_up(room)
            return [run] if run else []
        pending = self._branches[self._n_done :][:room]
        return [Run(branch.sequence.number, array("i", [branch.token]), 1, label=0) for branch in pending]

    def _branches_are_intact(self) -> bool:
        """They are not if somebody has changed the cache."""
        n_pending = len(self._branches) - self._n_done
        lengths = [self._position + 1] * self._n_done + [self._position] * n_pending
        return [branch.sequence.length for branch in self._branches] == lengths

    def accept(self, runs: Sequence[Run], results: Results) -> FinishReason | None:
        if not self._branches:
            return self._accept_prompt(results) if runs[0].n_logits else None
        first = self._n_done
        self._n_done += len(runs)
        return self._accept_branches(first, results)

    def _fork(self, parents_and_tokens: Sequence[tuple[CachedSequence, int]]) -> None:
        """Replaces the branches by ones that each add a token to a parent sequence."""
        old = self._branches
        self._branches = [Branch(parent.fork(), token) for parent, token in parents_and_tokens]
        self._n_done = 0
        if self._branches:
            self._position = self._branches[0].sequence.length
        for branch in old:
            if branch.sequence is not self.sequence:
                branch.sequence.discard()

    def release(self, *, failed: bool = False) -> None:
        self._fork([])
        super().release(failed=failed)


class Beam(NamedTuple):
    """A continuation, its log-probability, and the sequence that holds all of it but the last token."""

    tokens: tuple[int, ...]
    score: float
    sequence: CachedSequence


class BeamSearch(Search):
    """Finds the likeliest continuations, which end up in `beams`, best first.

    A beam that has ended keeps competing with its score, which is not divided by its length.
    """

    def __init__(self, request: Request, decoder: Decoder, n_beams: int) -> None:
        super().__init__(request, decoder)
        self.beams: list[Beam] = []
        self._n_beams = n_beams
        self._growing: list[Beam] = []

    def _accept_prompt(self, results: Results) -> FinishReason | None:
        self.beams = []
        self._extend(Beam((), 0.0, self.sequence), results.logits[0])
        ending = self._branch_out()
        self._store_sequence()
        return ending

    def _accept_branches(self, first: int, results: Results) -> FinishReason | None:
        for i, logits in enumerate(results.logits, first):
            self._extend(self._growing[i]._replace(sequence=self._branches[i].sequence), logits)
        return self._branch_out() if self._n_done == len(self._branches) else None

    def _extend(self, beam: Beam, logits: Floats) -> None:
        logprobs = log_softmax(logits)
        for token in largest(logprobs, self._n_beams):
            self.beams.append(Beam((*beam.tokens, token), beam.score + float(logprobs[token]), beam.sequence))
        self.beams = sorted(self.beams, key=lambda beam: -beam.score)[: self._n_beams]

    def _branch_out(self) -> FinishReason | None:
        """Those of the best that have not ended grow further."""
        self._growing = [beam for beam in self.beams if not self._has_ended(beam)]
        self.beams = [beam for beam in self.beams if self._has_ended(beam)]
        self._fork([(beam.sequence, beam.tokens[-1]) for beam in self._growing])
        return None if self._growing else "stop"

    def _has_ended(self, beam: Beam) -> bool:
        request = self.request
        return beam.tokens[-1] in request.stop_ids or request.n_prompt + len(beam.tokens) >= request.limit


class Candidate(NamedTuple):
    """A branch of a contrastive search that has been evaluated."""

    score: float
    branch: Branch
    logits: Floats
    state: Floats


class ContrastiveSearch(Search):
    """Picks, among the `top_k` likeliest tokens, the best by `(1 - alpha) * probability - alpha * similarity`.

    The similarity is the greatest cosine between the token's last hidden state and any earlier token's. Those are
    not in the cache, so the whole prompt is evaluated.
    """

    outputs = Outputs(hidden=True)

    def __init__(self, request: Request, decoder: Decoder, top_k: int, alpha: float) -> None:
        super().__init__(request, decoder)
        self._top_k = top_k
        self._alpha = alpha
        self._history = np.empty((request.limit, decoder.network.n_embd), np.float32)  # at unit length
        self._n_known = 0  # of its rows
        self._probabilities = np.empty(0, np.float32)  # of the branches' tokens
        self._best: Candidate | None = None

    def first_wanted(self) -> int:
        return min(self._n_known, len(self.request.tokens) - 1)

    def _accept_prompt(self, results: Results) -> None:
        end = self.sequence.length
        self._history[end - len(results.hidden) : end] = _unit_length(results.hidden)
        self._n_known = end
        if end == len(self.request.tokens):
            self._try_likeliest(results.logits[-1])

    def _accept_branches(self, first: int, results: Results) -> FinishReason | None:
        states = _unit_length(results.hidden)
        cosines = ops.mul_mat(tensor(self._history[: self._n_known]), tensor(states)).numpy()
        similarities = cosines.reshape(len(states), -1).max(axis=1)
        scores = (1 - self._alpha) * self._probabilities[first : self._n_done] - self._alpha * similarities
        i = int(scores.argmax())
        if self._best is None or scores[i] > self._best.score:
            self._best = Candidate(scores[i], self._branches[first + i], results.logits[i], states[i])
        return self._go_on_with(self._best) if self._n_done == len(self._branches) else None

    def _go_on_with(self, best: Candidate) -> FinishReason | None:
        self._history[self._n_known] = best.state
        self._n_known += 1
        self.sequence.discard()
        self.sequence = best.branch.sequence
        ending = self.request.accept(best.branch.token)
        if not ending:
            self._try_likeliest(best.logits)
        return ending

    def _try_likeliest(self, logits: Floats) -> None:
        logprobs = log_softmax(logits)
        tokens = largest(logprobs, self._top_k)
        self._probabilities = np.exp(logprobs[tokens])
        self._best = None
        self._fork([(self.sequence, token) for token in tokens])


def _unit_length(rows: Sequence[Floats]) -> Floats:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))

"""Beam search and contrastive search. Their branches are sequences that share all the cells before the fork."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from pyggml.graph import ops
from pyggml.graph.leaves import tensor
from pyggml.runtime.decoder import Decoder, Floats, Outputs, Plan, Run
from pyggml.runtime.sampling import largest, log_softmax

_HIDDEN = "result_norm"


class Beam(NamedTuple):
    """A continuation, its log-probability, and the sequence that holds all of it but the last token."""

    tokens: tuple[int, ...]
    score: float
    seq: int


class Branches:
    """Sequences that a search has made. They are removed when it ends, however it ends."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.store = decoder, decoder.store
        self._own: set[int] = set()

    def fork(self, parent: int | None = None) -> int:
        """A new sequence, which shares its parent's cells."""
        self._own.add(seq := self.store.new_sequence())
        if parent is not None:
            self.store.copy(parent, seq)
        return seq

    def keep(self, *kept: int) -> None:
        """Removes the other branches."""
        for seq in self._own.difference(kept):
            self.store.remove(seq)
            self._own.remove(seq)

    def decode(self, runs: Sequence[Run], *, logits: bool = True, hidden: bool = False) -> tuple[Floats, Floats]:
        """The wanted rows' log-probabilities, and their last hidden states at unit length. Either may be left empty."""
        network = self._decoder.network
        logprobs, states = [np.empty((0, network.n_vocab), np.float32)], [np.empty((0, network.n_embd), np.float32)]

        def collect(plan: Plan, batch: Sequence[Run]) -> None:
            if logits and any(run.n_logits for run in batch):
                logprobs.append(log_softmax(plan.logits()))
            if hidden:
                states.append(np.atleast_2d(ops.l2_norm(tensor(plan.graph[plan.traced[_HIDDEN]])).numpy()))

        self._decoder.decode(runs, Outputs(logits, traced=(_HIDDEN,) if hidden else ()), collect)
        return np.concatenate(logprobs), np.concatenate(states)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.keep()


def beam_search(
    decoder: Decoder, prompt: array[int], n_beams: int, max_tokens: int, stop_ids: Collection[int]
) -> tuple[list[Beam], int]:
    """The likeliest continuations that were found, best first, and how many of the prompt's tokens were reused.

    A beam that has ended keeps competing with its score, which is not divided by its length.
    """
    with Branches(decoder) as branches:
        root = branches.fork()
        n_cached = branches.store.reuse(np.array(prompt[:-1], np.int64), root)
        logprobs, _ = branches.decode([Run(root, prompt[n_cached:], 1)])
        branches.store.remember(root)
        growing: list[Beam] = [Beam((), 0.0, root)]
        ended: list[Beam] = []
        while True:
            candidates = ended + [
                Beam((*beam.tokens, token), beam.score + float(row[token]), beam.seq)
                for beam, row in zip(growing, logprobs, strict=True)
                for token in largest(row, n_beams)
            ]
            best = sorted(candidates, key=lambda beam: -beam.score)[:n_beams]
            ended = [beam for beam in best if beam.tokens[-1] in stop_ids or len(beam.tokens) == max_tokens]
            growing = [beam._replace(seq=branches.fork(beam.seq)) for beam in best if beam not in ended]
            if not growing:
                return best, n_cached
            branches.keep(*(beam.seq for beam in growing))
            logprobs, _ = branches.decode([Run(beam.seq, array("i", beam.tokens[-1:]), 1) for beam in growing])


def contrastive_search(
    decoder: Decoder, prompt: array[int], top_k: int, alpha: float, max_tokens: int, stop_ids: Collection[int]
) -> list[int]:
    """Picks, among the `top_k` likeliest tokens, the best by `(1 - alpha) * probability - alpha * similarity`.

    The similarity is the greatest cosine between the token's last hidden state and any earlier token's. Those are
    not in the cache, so the whole prompt is evaluated.
    """
    with Branches(decoder) as branches:
        seq, n = branches.fork(), len(prompt)
        history = np.empty((n + max_tokens, decoder.network.n_embd), np.float32)
        if n > 1:
            history[: n - 1] = branches.decode([Run(seq, prompt[:-1], n - 1)], logits=False, hidden=True)[1]
        (logprobs,), history[n - 1 : n] = branches.decode([Run(seq, prompt[-1:], 1)], hidden=True)
        tokens: list[int] = []
        while len(tokens) < max_tokens and not (tokens and tokens[-1] in stop_ids):
            candidates = largest(logprobs, top_k)
            runs = [Run(branches.fork(seq), array("i", [token]), 1) for token in candidates]
            following, states = branches.decode(runs, hidden=True)
            cosines = ops.mul_mat(tensor(history[: n + len(tokens)]), tensor(states)).numpy().reshape(len(runs), -1)
            best = int(np.argmax((1 - alpha) * np.exp(logprobs[candidates]) - alpha * cosines.max(axis=1)))
            seq, logprobs, history[n + len(tokens)] = runs[best].seq, following[best], states[best]
            tokens.append(candidates[best])
            branches.keep(seq)
        branches.store.remember(seq)
        return tokens

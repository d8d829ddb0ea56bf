"""Drafts from a network, which pays for each guess: how far to let it go on, and when to leave it alone."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyggml.errors import ContextFullError
from pyggml.runtime.forward.graphs import Outputs, PassGraph
from pyggml.runtime.speculate.drafts import LENGTHS, Dictation, Drafter, Odds, Prices

N_BEST = 8  # a guess's logits that tell how sure it is
FIRST_HOPE = 0.75  # how often a network is expected to be right before anything is known,
HOPE_WEIGHT = 2  # which counts as so many guesses
FIRST_LIMIT = 2  # a draft has at most so many guesses, and one more for each that has been right
MEMORY = 32  # about so many of the latest guesses count
MAX_REST = 32  # the steps between two tries of a network that keeps being wrong


class Guess(NamedTuple):
    """A network's likeliest token, and the probability that it gives it."""

    token: int
    probability: float


def best_outputs(n_scores: int) -> Outputs:
    """What `best_guess` needs of a pass with this many scores."""
    return Outputs(n_best=min(N_BEST, n_scores))


def best_guess(graph: PassGraph, ids: Sequence[int]) -> Guess:
    """From a pass that has scored these tokens."""
    indices, logits = graph.best(0)
    return Guess(ids[indices[0]], 1 / sum([math.exp(logit - logits[0]) for logit in logits]))


class GuessingDrafter(Drafter, ABC):
    """Asks a network, a token at a time for as long as it is sure enough, unless looking up promises more."""

    def __init__(self, prices: Prices, dictated: Dictation) -> None:
        super().__init__(prices, dictated)
        self._odds = Odds((0.3, 0.5, 0.7, 0.9), (0.25, 0.4, 0.6, 0.85, 0.97))  # by the probability that it states
        self._usual = FIRST_HOPE  # how often it has been right lately, whatever it stated
        self._n_judged = HOPE_WEIGHT
        self._limit = FIRST_LIMIT
        self._rest = 1  # the steps that it is left alone after a try; each wrong guess doubles them
        self._n_resting = 0  # those that are still to come
        self._guesses: list[Guess] = []  # the latest
        self._start = 0  # their position

    @abstractmethod
    def _cost(self, tokens: array[int]) -> float:
        """That of a guess after these tokens, in readings of the main model's weights."""

    @abstractmethod
    def _ask(self, tokens: array[int], limit: int) -> Iterator[Guess]:
        """Up to `limit` guesses, each computed when it is taken. A `ContextFullError` just ends them."""

    def _settle(self, length: int) -> None:
        """Is told how many tokens, its latest guesses included, have turned out right."""

    def release(self) -> None:
        self._guesses = []

    def _better_guess(self, tokens: array[int], limit: int, load: int, gain: float) -> list[int]:
        self._learn(tokens)
        if self._n_resting:
            self._n_resting -= 1
            return []
        limit = min(limit, self._limit)
        cost = self._cost(tokens)
        hoped_gain, n_hoped = self._prices.best([self._usual] * limit, load, cost)
        is_promising = hoped_gain > gain
        is_on_trial = not n_hoped and self._usual < FIRST_HOPE
        if not (is_promising or is_on_trial):
            return []

        self._start = len(tokens)
        chances: list[float] = []
        with contextlib.suppress(ContextFullError):  # which is no reason to fail the request
            for guess in self._ask(tokens, limit if is_promising else 1):
                self._guesses.append(guess)
                chances.append(self._odds.chance(guess.probability))
                if not self._is_worth_going_on(chances, limit, load, cost):
                    break
        if not is_promising:  # the next token will show whether it was right, without a check
            self._n_resting = max(self._rest, load)
            return []
        own_gain, n_worth_checking = self._prices.best(chances, load)
        return [guess.token for guess in self._guesses[:n_worth_checking]] if own_gain > gain else []

    def _is_worth_going_on(self, chances: list[float], limit: int, load: int, cost: float) -> bool:
        """Whether some longer draft is expected to gain more than this one, for all the steps that it takes."""
        n = len(chances)
        hoped = chances + [self._usual] * (limit - n)
        longer = [self._prices.gain(hoped[:m], load, m * cost) for m in LENGTHS if n < m <= limit]
        shorter = [self._prices.gain(hoped[:m], load, n * cost) for m in LENGTHS if m <= n]
        return max(longer, default=0) > max(shorter)

    def _learn(self, tokens: array[int]) -> None:
        """Compares the latest guesses with what came."""
        if not self._guesses:
            return
        n_right = 0
        for guess, token in zip(self._guesses, tokens[self._start :], strict=False):
            is_right = guess.token == token
            self._odds.count(guess.probability, is_right)
            self._n_judged = min(self._n_judged + 1, MEMORY)
            self._usual += (float(is_right) - self._usual) / self._n_judged
            self._rest = 1 if is_right else min(2 * self._rest, MAX_REST)
            if not is_right:
                break
            n_right += 1
        self._limit += n_right
        self._guesses = []
        self._settle(min(self._start + n_right, len(tokens) - 1))

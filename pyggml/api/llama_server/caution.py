"""The sampler "infill" that editors ask for: a suggestion is worth showing only as far as the model is sure of it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from pyggml.runtime.engine.sampling import largest, log_softmax
from pyggml.runtime.forward.run import Floats
from pyggml.text import Tokenizer

MAX_CANDIDATES = 64

# Both numbers are llama.cpp's, to which the editors' defaults are tuned.
_LEAST_CHANCE = 0.2  # that the best way to go on must have
_END_WEIGHT = 3  # of an end's chance, against the mean of the candidates


@dataclass(frozen=True)
class Caution:
    """A logits processor that puts its choice on top. Use it with a temperature of 0."""

    tokenizer: Tokenizer
    end_ids: Collection[int]
    top_k: int
    top_p: float

    def __call__(self, tokens: object, logits: Floats) -> None:
        logits[self._choice(self._candidates(logits))] = logits.max() + 1

    def _candidates(self, logits: Floats) -> dict[int, float]:
        """The chances of the tokens within top-k and top-p, best first."""
        ids = largest(logits, min(self.top_k, MAX_CANDIDATES, len(logits)))
        chances = np.exp(log_softmax(logits[ids]))
        n_kept = int(np.searchsorted(np.cumsum(chances), self.top_p)) + 1
        chances = chances[:n_kept] / chances[:n_kept].sum()
        return dict(zip(ids[:n_kept], chances.tolist(), strict=True))

    def _choice(self, chances: dict[int, float]) -> int:
        end_chance = sum(chance for id, chance in chances.items() if id in self.end_ids)
        if _END_WEIGHT * end_chance * len(chances) > 1 - end_chance:
            return min(self.end_ids)
        pooled = self._pooled({id: chance for id, chance in chances.items() if id not in self.end_ids})
        best = max(pooled, key=pooled.__getitem__)
        return best if pooled[best] >= _LEAST_CHANCE else min(self.end_ids)

    def _pooled(self, chances: dict[int, float]) -> dict[int, float]:
        """`ret` and `return` are one way to go on, so the likelier gets the chances of both."""
        pieces = {id: self.tokenizer.piece(id) for id in chances}
        pooled: dict[int, float] = {}
        for id, chance in chances.items():
            alike = (other for other in pooled if _overlap(pieces[id], pieces[other]))
            owner = next(alike, id)
            pooled[owner] = pooled.get(owner, 0) + chance
        return pooled


def _overlap(first: bytes, second: bytes) -> bool:
    return bool(first and second) and (first.startswith(second) or second.startswith(first))

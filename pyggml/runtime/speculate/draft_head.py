"""Drafts from a head, which reads the model's own state and cache."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from pyggml.graph.order import depth_first
from pyggml.graph.tensor import Tensor
from pyggml.kv.sequence import CachedSequence
from pyggml.nn.layers import Linear
from pyggml.runtime.forward.head_runner import HeadRunner
from pyggml.runtime.speculate.drafts import Dictation, Prices
from pyggml.runtime.speculate.guessing import Guess, GuessingDrafter, best_guess, best_outputs
from pyggml.runtime.speculate.shortlist import Shortlist
from pyggml.text import Tokenizer


class Scorer(NamedTuple):
    """An output layer for the tokens `ids`, and what a guess with it costs, in readings of the model's weights."""

    output: Linear
    ids: Sequence[int]
    cost: float


class Head:
    """What an `LLM`'s requests share of its head. A step of the model reads `step_bytes`."""

    def __init__(self, runner: HeadRunner, tokenizer: Tokenizer, step_bytes: int) -> None:
        self.runner = runner
        self._tokenizer = tokenizer
        self._step_bytes = step_bytes

    def scorer_for(self, tokens: array[int]) -> Scorer:
        """The one to guess with after these tokens."""
        return self._shortlisted if self._shortlist.suits(tokens) else self._whole

    @cached_property
    def _shortlist(self) -> Shortlist:
        return Shortlist(self._tokenizer, self.runner.head.network.n_vocab)

    @cached_property
    def _shortlisted(self) -> Scorer:
        ids = self._shortlist.ids
        return self._scorer(self.runner.head.output.rows(ids), ids)

    @cached_property
    def _whole(self) -> Scorer:
        head = self.runner.head
        return self._scorer(head.output, range(head.network.n_vocab))

    def _scorer(self, output: Linear, ids: Sequence[int]) -> Scorer:
        logits, own = self.runner.guess_logits(output)
        return Scorer(output, ids, _bytes_multiplied([logits, *own.writes]) / self._step_bytes)


def _bytes_multiplied(results: Sequence[Tensor]) -> int:
    """The weights that one token meets on its way to these tensors."""
    total = 0
    for node in depth_first(results, set()):
        if node.op == "mul_mat":
            total += node.src[0].nbytes
        elif node.op == "mul_mat_id":
            experts, _, chosen = node.src
            total += experts.nb[2] * chosen.ne[0]
    return total


class HeadDrafter(GuessingDrafter):
    """Guesses from the end of the request's `sequence`, which holds all but its latest token."""

    def __init__(self, prices: Prices, dictated: Dictation, head: Head, sequence: CachedSequence) -> None:
        super().__init__(prices, dictated)
        self._head = head
        self._sequence = sequence

    def _cost(self, tokens: array[int]) -> float:
        return self._head.scorer_for(tokens).cost

    def _ask(self, tokens: array[int], limit: int) -> Iterator[Guess]:
        if not self._sequence.length:
            return
        output, ids, _ = self._head.scorer_for(tokens)
        outputs = best_outputs(len(ids))
        for graph in self._head.runner.guesses(self._sequence.number, tokens[-1], limit, output, ids, outputs):
            yield best_guess(graph, ids)

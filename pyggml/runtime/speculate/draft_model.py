"""Drafts from a smaller model with the same vocabulary."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyggml.errors import ContextFullError, ModelError
from pyggml.kv.recurrent import SNAPSHOTS_BEFORE_END
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.graphs import PassGraph
from pyggml.runtime.forward.run import Run
from pyggml.runtime.loaded import LoadedModel
from pyggml.runtime.speculate.drafts import BUSY, Dictation, Prices
from pyggml.runtime.speculate.guessing import Guess, GuessingDrafter, best_guess, best_outputs
from pyggml.runtime.speculate.shortlist import Shortlist

MAX_PADDING = 1024  # models of one family pad their embeddings to different sizes
CATCH_UP = 128  # the most tokens that the draft model evaluates between two steps of the answer


def check_vocabularies(model: LoadedModel, draft: LoadedModel) -> None:
    """Refuses a draft model in which an id stands for other text."""
    if difference := _difference(model, draft):
        raise ModelError(
            f"{draft.name} cannot draft for {model.name}, because its vocabulary differs: {difference}; "
            "use a smaller model of the same family, or draft=True"
        )


def _difference(model: LoadedModel, draft: LoadedModel) -> str | None:
    has_text = model.tokenizer.available and draft.tokenizer.available
    if abs(model.n_vocab - draft.n_vocab) > (MAX_PADDING if has_text else 0):
        return f"it has {draft.n_vocab:,} tokens, against {model.n_vocab:,}"
    if not has_text:
        return None
    for id in range(min(model.n_vocab, draft.n_vocab)):
        ours = model.tokenizer.piece(id, special=False)
        theirs = draft.tokenizer.piece(id, special=False)
        if ours and theirs and ours != theirs:  # fine-tunes make use of reserved tokens, which have no text
            return f"its token {id} is {theirs!r:.40}, against {ours!r:.40}"
    return None


class DraftModel(NamedTuple):
    """A draft model's decoders, which share a cache, and what a step of either costs in steps of the main model."""

    decoder: Decoder
    shortlisted: Decoder | None  # which scores only the `shortlist`
    shortlist: Shortlist
    per_guess: float


class ModelDrafter(GuessingDrafter):
    """Keeps the request's tokens in the draft model's cache. `n_vocab` is the size of the main model's vocabulary."""

    def __init__(self, prices: Prices, dictated: Dictation, model: DraftModel, n_vocab: int) -> None:
        super().__init__(prices, dictated)
        self._model = model
        self._decoder = model.decoder
        self._ids: Sequence[int] = range(model.decoder.network.n_vocab)  # the tokens that this decoder scores
        self._n_vocab = min(n_vocab, model.decoder.network.n_vocab)
        self._sequence = model.decoder.new_sequence()
        self._marks: list[int] = []  # where recurrent layers keep a snapshot for a chat's next turn

    def prepare(self, tokens: array[int]) -> None:
        self._marks = [len(tokens) - SNAPSHOTS_BEFORE_END[-1]]
        if self._decoder.store.n_live < BUSY:
            with self._giving_up():
                self._catch_up(tokens[: self._decoder.n_trained], self._decoder.n_ubatch, wants_guess=False)

    def release(self) -> None:
        super().release()
        self._sequence.release()

    def _cost(self, tokens: array[int]) -> float:
        return self._model.per_guess

    def _ask(self, tokens: array[int], limit: int) -> Iterator[Guess]:
        limit = min(limit, self._decoder.n_trained - len(tokens))
        if limit < 1:
            return
        self._choose_decoder(tokens)
        with self._giving_up():
            graph = self._catch_up(tokens, CATCH_UP, wants_guess=True)
            while graph and (guess := best_guess(graph, self._ids)).token < self._n_vocab:
                yield guess
                limit -= 1
                graph = self._step(array("i", [guess.token]), wants_guess=True) if limit else None

    def _choose_decoder(self, tokens: array[int]) -> None:
        model = self._model
        if model.shortlisted and model.shortlist.suits(tokens):
            self._decoder = model.shortlisted
            self._ids = model.shortlist.ids
        else:
            self._decoder = model.decoder
            self._ids = range(model.decoder.network.n_vocab)

    def _settle(self, length: int) -> None:
        self._sequence.settle(length)

    def _catch_up(self, tokens: array[int], at_most: int, *, wants_guess: bool) -> PassGraph | None:
        """Brings its sequence closer to these tokens, and scores the next one if it gets there."""
        sequence = self._sequence
        if not sequence.length:
            sequence.begin_on(sequence.keys_for(tokens[:-1], len(tokens)))
        sequence.anchor(len(tokens) - 1)
        missing = tokens[sequence.length :]
        if not missing:
            return None
        known = array("i", [token if token < self._n_vocab else 0 for token in missing[:at_most]])
        return self._step(known, wants_guess=wants_guess and len(missing) <= at_most)

    def _step(self, tokens: array[int], *, wants_guess: bool) -> PassGraph | None:
        run = Run(self._sequence.number, tokens, int(wants_guess), marks=self._marks)
        graph = self._decoder.decode([run], best_outputs(len(self._ids)))
        return graph if wants_guess else None

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        """A full cache is no reason to fail the request."""
        try:
            yield
        except ContextFullError:
            self._sequence.discard()

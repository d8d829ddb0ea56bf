"""Which tokens spell which characters of a thought or an answer.

The tokens  <think>  H  m  </think>  ␣\\xe2\\x82  \\xac  give the spans "H" and "m" of a thought, with one token each,
and the span "€" of the text, with two. The markers, and the space beside one, are in no span.
"""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from pyggml.runtime import TokenLogprob
from pyggml.text import Reasoning, Text
from pyggml.text.chat.answer import Answer, Piece
from pyggml.text.tokens.base import BaseTokenizer

Tokens = tuple[TokenLogprob, ...]


class Span(NamedTuple):
    """Characters that the same tokens spell. Where there are several tokens, each has some of a character's bytes."""

    text: str
    is_thought: bool
    tokens: Tokens


class _Character(NamedTuple):
    text: str
    tokens: Tokens


class SpanReader:
    """Reads the tokens with an `Answer` of its own: a stream's tokens may be any number ahead of its pieces."""

    def __init__(self, tokenizer: BaseTokenizer, answer: Answer) -> None:
        self._tokenizer = tokenizer
        self._answer = answer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished: Tokens = ()  # those of a character that lacks bytes
        self._latest: Tokens = ()  # the last token
        self._unclaimed: list[_Character] = []  # spelled since the last piece

    def push(self, token: TokenLogprob) -> list[Span]:
        """The spans that are certain with this token."""
        self._spell(token)
        return self._spans_of(self._answer.push(token.id))

    def flush(self) -> list[Span]:
        """The spans that were held back."""
        self._unclaimed += [_Character(text, self._unfinished) for text in self._utf8.decode(b"", final=True)]
        return self._spans_of(self._answer.flush())

    def _spell(self, token: TokenLogprob) -> None:
        self._latest = (token,)
        tokens = (*self._unfinished, token)
        for text in self._utf8.decode(self._tokenizer.piece(token.id, special=False)):
            self._unclaimed.append(_Character(text, tokens))
            tokens = self._latest
        unfinished_bytes, _ = self._utf8.getstate()
        self._unfinished = tokens if unfinished_bytes else ()

    def _spans_of(self, pieces: Iterable[Piece]) -> list[Span]:
        spans = []
        for piece in pieces:
            if not isinstance(piece, Text | Reasoning):
                continue
            for tokens, characters in itertools.groupby(self._claim(piece.text), lambda character: character.tokens):
                text = "".join(character.text for character in characters)
                spans.append(Span(text, isinstance(piece, Reasoning), tokens))
        return spans

    def _claim(self, text: str) -> list[_Character]:
        """The characters of a piece. What was spelled before them is markup."""
        start = "".join(character.text for character in self._unclaimed).rfind(text)
        if start < 0:  # it has characters of the format's own, such as the blank line between two thoughts
            return [_Character(character, self._latest) for character in text]
        end = start + len(text)
        claimed = self._unclaimed[start:end]
        del self._unclaimed[:end]
        return claimed

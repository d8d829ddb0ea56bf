"""The common tokens, among which a guess is looked for: the whole output matrix would be most of its cost."""

from __future__ import annotations

import string
from array import array

from pyggml.text import Tokenizer

N_FIRST = 32768  # vocabularies put their common words first, and so many make up about 97% of an English text
CHARACTERS = string.printable
MAX_RARE = 6  # of 32 tokens; a template's markers are rare too


class Shortlist:
    """The `ids` of a vocabulary's first tokens, and of single characters, which Gemma's has at its end."""

    def __init__(self, tokenizer: Tokenizer, n_vocab: int) -> None:
        characters = CHARACTERS if tokenizer.available else ""
        encoded = {id for character in characters for id in tokenizer.encode(character, add_special=False)}
        self._later = {id for id in encoded if N_FIRST <= id < n_vocab}
        self.ids = [*range(min(N_FIRST, n_vocab)), *sorted(self._later)]
        self._saves_much = n_vocab >= 1.5 * len(self.ids)

    def suits(self, tokens: array[int]) -> bool:
        """Whether the latest tokens are mostly on it. In another script, or in code, they may not be."""
        rare = [token for token in tokens[-32:] if token >= N_FIRST and token not in self._later]
        return self._saves_much and len(rare) <= MAX_RARE

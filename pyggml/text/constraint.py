"""Allow only the tokens that keep an answer inside a JSON schema, with llguidance."""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import Error, ModelError
from pyggml.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# llguidance recurses through references and properties until its stack overflows, and joins patterns in a time that
# explodes with their number.
MAX_SCHEMA_PARTS = 1500
MAX_PATTERNS = 64

_tries: weakref.WeakKeyDictionary[Tokenizer, LLTokenizer] = weakref.WeakKeyDictionary()


class JsonConstraint:
    """One answer's progress through a schema: `mask` the logits, sample, then `accept` the token."""

    def __init__(self, tokenizer: Tokenizer, schema: Mapping[str, Any]) -> None:
        try:
            from llguidance import LLMatcher
        except ImportError as error:
            raise Error("json_schema needs the llguidance package: pip install 'pyggml[server]'") from error
        if not isinstance(schema, Mapping):
            raise ValueError(f"json_schema should be a dictionary, not {type(schema).__name__}")
        _check_size(schema)
        if tokenizer not in _tries:
            _tries[tokenizer] = _token_trie(tokenizer)
        # With free whitespace, a small model may write nothing else.
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=layout)
        self._matcher = LLMatcher(_tries[tokenizer], grammar, log_level=0)
        self._check()

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Sets the logits of forbidden tokens to -inf. Once the value is complete, only stop tokens are left."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf

    def accept(self, id: int) -> None:
        """Moves past the token that was chosen."""
        self._matcher.consume_token(int(id))
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the JSON schema cannot be followed: {self._matcher.get_error().splitlines()[0]:.300}")


def _check_size(schema: Mapping[str, Any]) -> None:
    n_parts = n_patterns = 0
    todo: list[Any] = [schema]
    while todo:
        if isinstance(value := todo.pop(), Mapping):
            lists = (value.get("required"), value.get("properties"))
            n_parts += 1 + max((len(names) for names in lists if isinstance(names, list | Mapping)), default=0)
            n_patterns += isinstance(value.get("pattern"), str)
            todo += value.values()
        elif isinstance(value, list | tuple):
            todo += value
        if n_parts > MAX_SCHEMA_PARTS or n_patterns > MAX_PATTERNS:
            raise ValueError(
                f"the JSON schema is over the limit of {MAX_SCHEMA_PARTS:,} objects and properties, "
                f"or of {MAX_PATTERNS} patterns"
            )


def _token_trie(tokenizer: Tokenizer) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    vocabulary, stop_ids = tokenizer._vocabulary, sorted(tokenizer.stop_ids)
    if not stop_ids:
        raise ModelError("json_schema needs an end-of-text token, and this model has none")
    special = vocabulary.control.union(stop_ids)
    escape = tokenizer._escaper.text
    lead = "\x02" if vocabulary.space_prefix else ""  # takes the space that would go before the text

    def encode(text: str) -> list[int]:
        return list(vocabulary.encoder.encode(escape(text), add_special_tokens=False).ids)

    class Tokens:
        eos_token_id, bos_token_id = stop_ids[0], None
        special_token_ids = sorted(special)
        # A first byte of 0xFF tells llguidance that a token is not text.
        tokens = [b"\xff" * (id in special) + vocabulary.piece(id) for id in range(len(vocabulary.tokens))]  # noqa: RUF012

        def __call__(self, text: bytes) -> list[int]:
            """Spells the text that the schema forces, such as a key."""
            return encode(lead + text.decode())[len(encode(lead)) :]

    return LLTokenizer(TokenizerWrapper(Tokens()), eos_token=stop_ids)

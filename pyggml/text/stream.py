"""Turn generated tokens into text as they come, without showing half a character or the start of a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Iterable

from pyggml.text.tokenizer import Tokenizer


class TextStream:
    """`push` each token, and `flush` at the end. `strip_space` drops SentencePiece's leading space."""

    def __init__(
        self, tokenizer: Tokenizer, stop: str | Iterable[str] | None = (), *, strip_space: bool = False
    ) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in self._stops):
            raise ValueError("each stop should be a string that is not empty")
        self._tokenizer, self._texts = tokenizer, tokenizer._texts
        self._plain = False  # whether the next token's text can be given out as it is
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = strip_space and tokenizer.available and tokenizer._vocabulary.space_prefix
        self._given: list[str] = []
        self._held = ""  # could be the start of a stop string
        self.stopped = False

    @property
    def text(self) -> str:
        """Everything that was given out so far."""
        return "".join(self._given)

    def push(self, id: int) -> str:
        """The text that is safe to show now. Once a stop string is whole, `stopped` is set and nothing more comes."""
        if self._plain and (text := self._texts.get(id)) is not None:  # the usual case, which runs at every step
            self._given.append(text)
            return text
        piece = self._tokenizer.piece(id, special=False) if self._tokenizer.available else b""
        if "\ufffd" not in (text := piece.decode(errors="replace")):
            self._texts[id] = text
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        text = self._utf8.decode(piece)
        self._plain = not (self._stops or self._strip_space or self._utf8.getstate()[0])
        return self._release(text, final=False)

    def flush(self) -> str:
        """What was held back."""
        return self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, self.stopped = min(found), True
        else:
            end = len(text) if final else min((_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[end:]
        self._given.append(text[:end])
        return text[:end]


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that `stop` starts with."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start

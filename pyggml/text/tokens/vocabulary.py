"""A model's tokens and the encoder for them, whichever files they came from."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers

from pyggml.errors import ModelError
from pyggml.formats.settings import read_small_file
from pyggml.text.tokens.gap_tokens import KEYS, MARKERS, GapTokens, find_gap_tokens

MAX_ADDED_TOKENS = 65_536

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's token types
SPACE = "▁"  # SentencePiece's spelling of a space
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# These end a turn, although many files neither list them as an end nor mark them as control tokens.
_ENDS = frozenset((
    "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|EOT|>", "<EOT>", "_<EOT>", "[EOT]",
    "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<turn|>", "<|tool_response>",
    "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>", "[e~[",
))  # fmt: skip
# Padding, and the start of another file, end the filling of a gap in code. In other vocabularies some are plain text.
_ENDS_IF_ADDED = frozenset((
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>",
    "<reponame>", "<|file_sep|>",
))  # fmt: skip
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>|<start_of_turn>")

# Byte-level BPE spells each byte as a visible character: itself if it is one, or else the next free one from 256 up.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - _VISIBLE), 256))


@dataclass
class Vocabulary:
    """`added` are the tokens that are found in text before it is cut into words; `control` ones are never content.

    `tokens` are spelled as in GGUF, where WordPiece too marks the start of a word with ▁.
    """

    encoder: tokenizers.Tokenizer
    tokens: list[str]
    added: dict[int, AddedToken]
    byte_level: bool
    space_prefix: bool  # encoding puts a space before the text, so decoding takes one away
    named: dict[str, int]  # "bos", "eos", "unk", "pad" and so on, where the model has them
    add_bos: bool
    add_eos: bool
    stop_ids: set[int]
    control: set[int] = field(init=False)
    ends_by_name: set[int] = field(init=False)  # the stop ids that need no listing
    message_ends: set[int] = field(init=False)  # these close one message of a turn that goes on

    def __post_init__(self) -> None:
        if len(self.added) > MAX_ADDED_TOKENS:
            raise ValueError(f"it has {len(self.added):,} added tokens, and the limit is {MAX_ADDED_TOKENS:,}")
        for id, token in enumerate(self.tokens):
            if (token in _ENDS or token == "<start_of_turn>") and id not in self.added:
                self.added[id] = AddedToken(token, special=True)
        self._find_ends()
        self._find_control()
        self.encoder.add_tokens(list(self.added.values()))

    def _find_ends(self) -> None:
        ids = {token.content: id for id, token in self.added.items()}
        self.ends_by_name = {ids[name] for name in ids.keys() & (_ENDS | _ENDS_IF_ADDED)}
        if "</s>" in ids and not ids.keys() & {"<eos>", "<|tool_response>"}:  # to Gemma it is HTML
            self.ends_by_name.add(ids["</s>"])
        in_messages = "<|end|>" in ids and ids.keys() & {"<|call|>", "<|calls|>"}  # gpt-oss's format
        self.message_ends = {ids["<|end|>"]} if in_messages else set()
        if ids.keys() >= {"<|user|>", "<|observation|>"}:  # GLM has no end of turn, and starts the next one
            self.stop_ids |= {ids["<|user|>"], ids["<|observation|>"]}
        self.stop_ids = (self.stop_ids | self.ends_by_name) - self.message_ends

    def _find_control(self) -> None:
        markers = {id for id, token in self.added.items() if token.content in MARKERS}
        markers |= {self.named[key] for key in KEYS if key in self.named}
        markers |= self.ends_by_name
        self.control = {
            id
            for id, token in self.added.items()
            if token.special or id in markers or _LOOKS_LIKE_CONTROL.fullmatch(token.content)
        }
        for id in self.control:
            was = self.added[id]
            self.added[id] = AddedToken(was.content, lstrip=was.lstrip, rstrip=was.rstrip, normalized=False)

    @cached_property
    def gap_tokens(self) -> GapTokens | None:
        """Those for filling in the middle, if the model has them."""
        return find_gap_tokens(self.tokens, self.named)

    def piece(self, id: int) -> bytes:
        """The bytes that a token stands for. They may be part of a character."""
        token = self.tokens[id]
        if id in self.control or (self.byte_level and id in self.added):
            return token.encode()
        if self.byte_level:
            try:
                return token.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:  # not spelled in bytes after all
                return token.encode()
        if byte := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace(SPACE, " ").encode()

    def framed(self, ids: list[int]) -> list[int]:
        """The ids with the BOS and EOS that the model wants around a text. BOS is never doubled."""
        bos = [self.named["bos"]] if self.add_bos and "bos" in self.named else []
        eos = [self.named["eos"]] if self.add_eos and "eos" in self.named else []
        if ids[:1] == bos:
            return ids + eos
        return bos + ids + eos


def word_cutter(patterns: tuple[str, ...]) -> pre_tokenizers.PreTokenizer:
    """Cuts text by each pattern in turn, and spells the words' bytes."""
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def read_text(path: Path) -> str:
    """The text of a template or vocabulary file. As in Python's text files, any line ending becomes a newline."""
    try:
        return re.sub("\r\n?", "\n", read_small_file(path).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8") from error


@contextlib.contextmanager
def library_errors(origin: object) -> Iterator[None]:
    """The tokenizers library raises a bare Exception, or a BaseException where its Rust code panics."""
    try:
        yield
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ModelError(f"{origin} is cut off or damaged: {error}") from error

"""The prompt that asks a code model for the text between a prefix and a suffix. With one other file, Qwen's is:

    <|repo_name|>project
    <|file_sep|>util.py
    (its text)<|file_sep|>current
    <|fim_prefix|>def add(a, b):<|fim_suffix|>print(add(1, 2))<|fim_middle|>

Each text is encoded alone and as plain text, so a file that mentions such a token does not end its part.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from pyggml.errors import ModelError
from pyggml.formats import ModelFiles
from pyggml.formats.settings import Settings
from pyggml.text.chat.prompt import Chat
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tokens.gap_tokens import KEYS, MARKERS, GapTokens, find_gap_tokens
from pyggml.text.tokens.vocabulary import read_text

_N_MARKERS = 3
_SUFFIX_SHARE = 0.25  # of the room, if both sides of the gap have to be cut
_ANCHOR = "☺"  # merges with nothing that follows it


class OtherFile(NamedTuple):
    """A piece of the project that may help."""

    name: str
    text: str


class Gap(NamedTuple):
    """The text before and after the cursor. The last of the `others` matters most."""

    prefix: str
    suffix: str
    others: Sequence[OtherFile] = ()


def gap_prompt(tokenizer: BaseTokenizer, gap: Gap, room: int | None = None) -> tuple[Chat, bool]:
    """The prompt, and whether anything was left out to keep it within `room` tokens."""
    vocabulary = tokenizer.vocabulary
    markers = vocabulary.gap_tokens
    if markers is None:
        raise ModelError(
            f"{tokenizer.name} has no fill-in-the-middle tokens, so it cannot take a suffix; "
            "use a code model such as Qwen2.5-Coder"
        )
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    prefix = tokenizer.encode(gap.prefix, add_special=False)
    suffix = _without_space_before(tokenizer, gap.suffix)
    opening, files, closing = _project(tokenizer, markers, gap.others)

    is_cut = False
    if room is not None:
        room = max(0, room - len(start) - _N_MARKERS)
        n_whole = len(prefix) + len(suffix) + sum(map(len, files))
        prefix, suffix = _nearest(prefix, suffix, room)
        n_local = len(prefix) + len(suffix)
        files = _latest(files, room - n_local - len(opening) - len(closing))
        is_cut = n_local + sum(map(len, files)) < n_whole

    if files:
        start += [id for part in (opening, *files, closing) for id in part]
    if vocabulary.tokens[markers.prefix] == "[PREFIX]":  # Codestral reads the suffix first, and goes on with the prefix
        ids = [*start, markers.suffix, *suffix, markers.prefix, *prefix]
    else:
        ids = [*start, markers.prefix, *prefix, markers.suffix, *suffix, markers.middle]
    return Chat(ids, markers.ends.union(vocabulary.stop_ids), place="text"), is_cut


def has_gap_tokens(files: ModelFiles) -> bool:
    """Whether `gap_prompt` would take the model. Reading its whole vocabulary to find out may take a second."""
    if files.folder:
        path = files.folder / "tokenizer.json"
        text = read_text(path) if path.exists() else ""
        spelled = [token for token in MARKERS if f'"{token}"' in text or json.dumps(token) in text]
        return find_gap_tokens(spelled, {}) is not None
    keys = Settings(files.metadata, files.name)
    named = {key: files.metadata.get(f"tokenizer.ggml.{key}_token_id") for key in KEYS}
    ids = {key: id for key, id in named.items() if isinstance(id, int)}
    return find_gap_tokens(keys.get("tokenizer.ggml.tokens", list, []), ids) is not None


def _without_space_before(tokenizer: BaseTokenizer, text: str) -> list[int]:
    """SentencePiece puts a space before a text, which would be one more in the file."""
    if tokenizer.vocabulary.space_prefix:
        anchor = tokenizer.encode(_ANCHOR, add_special=False)
        anchored = tokenizer.encode(_ANCHOR + text, add_special=False)
        if anchored[: len(anchor)] == anchor:
            return anchored[len(anchor) :]
    return tokenizer.encode(text, add_special=False)


def _project(
    tokenizer: BaseTokenizer, markers: GapTokens, others: Sequence[OtherFile]
) -> tuple[list[int], list[list[int]], list[int]]:
    """What comes before the other files, each of them, and what starts the file that has the gap."""

    def marked(marker: int, text: str) -> list[int]:
        return [marker, *_without_space_before(tokenizer, text)]

    opening = [] if markers.repository is None else marked(markers.repository, "project\n")
    if markers.file is None:
        texts = [f"\n\n--- {other.name} ---\n\n{other.text}" for other in others]
        return opening, [_without_space_before(tokenizer, text) for text in texts], []
    files = [marked(markers.file, f"{other.name}\n{other.text}") for other in others]
    return opening, files, marked(markers.file, "current\n")


def _nearest(prefix: list[int], suffix: list[int], room: int) -> tuple[list[int], list[int]]:
    """The tokens nearest to the gap. What one side does not need goes to the other."""
    suffix = suffix[: max(int(room * _SUFFIX_SHARE), room - len(prefix))]
    n_dropped = max(0, len(prefix) + len(suffix) - room)
    return prefix[n_dropped:], suffix


def _latest(files: list[list[int]], room: int) -> list[list[int]]:
    """As many of the last files as fit."""
    n_tokens = sum(map(len, files))
    for first, file in enumerate(files):
        if n_tokens <= room:
            return files[first:]
        n_tokens -= len(file)
    return []

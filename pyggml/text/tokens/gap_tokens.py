"""The tokens with which a code model is asked to fill in the middle of a file. text/gaps.py writes the prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_BAR = "\uff5c"

# Prefix, suffix and middle, as each family spells them.
_TRIPLES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    (f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
_REPOSITORY = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|plamo:file_separator|>")
_ENDS = ("▁<EOT>",)  # beside those that end any text

# The names under which a GGUF file gives the ids itself. The second three are the older ones.
_KEY_TRIPLES = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))

KEYS = tuple(key for triple in _KEY_TRIPLES for key in triple)
MARKERS = frozenset(token for group in (*_TRIPLES, _REPOSITORY, _FILE, _ENDS) for token in group)


class GapTokens(NamedTuple):
    """Their ids. Only models that were trained on whole repositories have `repository` and `file`."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file: int | None
    ends: frozenset[int]  # all of these: a model that writes one has left the gap


def find_gap_tokens(tokens: Sequence[str], named: Mapping[str, int]) -> GapTokens | None:
    """By the ids that the file names, or else by their text."""
    by_text = {token: id for id, token in enumerate(tokens) if token in MARKERS}
    candidates = [[named.get(key) for key in triple] for triple in _KEY_TRIPLES]
    candidates += [[by_text.get(token) for token in triple] for triple in _TRIPLES]

    def first_of(key: str, spellings: Sequence[str]) -> int | None:
        found = [by_text[token] for token in spellings if token in by_text]
        return named.get(key, found[0] if found else None)

    for candidate in candidates:
        match candidate:
            case [int(prefix), int(suffix), int(middle)]:
                repository = first_of("fim_rep", _REPOSITORY)
                file = first_of("fim_sep", _FILE)
                ends = frozenset((prefix, suffix, middle, *by_text.values()))
                return GapTokens(prefix, suffix, middle, repository, file, ends)
    return None

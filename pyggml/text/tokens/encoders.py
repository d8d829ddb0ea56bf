"""Build an encoder of each kind from a plain list of tokens, for files that do not hold a whole tokenizer.json."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from pyggml.text.tokens.pre_tokenizers import Scheme
from pyggml.text.tokens.vocabulary import SPACE, word_cutter

MAX_PIECE_LENGTH = 256  # of a SentencePiece token; finding its merges takes the square of this


class _Merges(list[tuple[str, str]]):
    """The library copies a plain list with the GIL held. Between the items of this one, other threads can run."""

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for index in range(len(self)):
            yield self[index]


def byte_level(tokens: list[str], merges: Iterable[str], scheme: Scheme, *, nfc: bool) -> Tokenizer:
    """GPT-2's kind: text is cut into words, and each word's bytes are merged."""
    ids = _ids(tokens)
    encoder = Tokenizer(models.BPE(ids, _Merges(_pairs(merges, ids)), ignore_merges=scheme.whole_words))
    encoder.pre_tokenizer = word_cutter(scheme.patterns)
    encoder.decoder = decoders.ByteLevel()
    if nfc:
        encoder.normalizer = normalizers.NFC()
    return encoder


def by_merge_rank(tokens: list[str], merges: Iterable[str], unknown: int | None, *, space_prefix: bool) -> Tokenizer:
    """Gemma 4's kind: the characters of the whole text are merged, and one that has no token becomes bytes."""
    ids = _ids(tokens)
    encoder = _character_merger(tokens, ids, _pairs(merges, ids), unknown)
    scheme = "first" if space_prefix else "never"
    encoder.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    return encoder


def by_score(
    tokens: list[str], scores: list[float], pieces: Collection[str], unknown: int | None, *, space_prefix: bool
) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored piece: BPE, with each way to cut it as a merge."""
    if max(map(len, pieces), default=0) > MAX_PIECE_LENGTH:
        raise ValueError(f"it has a token of over {MAX_PIECE_LENGTH} characters")
    # Of equal scores it takes the leftmost pair, so a run of spaces grows from the left: long left parts go first.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in zip(tokens, scores, strict=True)
        if token in pieces
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    )
    encoder = _character_merger(tokens, _ids(tokens), [merge[2:] for merge in ranked], unknown)
    prefix = [normalizers.Prepend(SPACE)] if space_prefix else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    return encoder


def unigram(
    tokens: list[str], scores: list[float], unknown: int | None, charsmap: bytes, *, space_prefix: bool, squeeze: bool
) -> Tokenizer:
    """XLM-R's kind: each word is cut into its likeliest pieces. `squeeze` makes one space of many."""
    encoder = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown, False))
    if charsmap:
        encoder.normalizer = normalizers.Precompiled(charsmap)
    spaces = pre_tokenizers.Metaspace(SPACE, prepend_scheme="always" if space_prefix else "never")
    encoder.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces]) if squeeze else spaces
    encoder.decoder = decoders.Metaspace(SPACE)
    return encoder


def word_piece(tokens: list[str], unknown: str, *, lowercase: bool, strip_accents: bool) -> Tokenizer:
    """BERT's kind: each word is cut into its longest pieces, of which all but the first start with ##."""
    encoder = Tokenizer(models.WordPiece(_ids(tokens), unk_token=unknown))
    encoder.normalizer = normalizers.BertNormalizer(strip_accents=strip_accents, lowercase=lowercase)
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    encoder.decoder = decoders.WordPiece()
    return encoder


def _character_merger(
    tokens: list[str], ids: dict[str, int], merges: list[tuple[str, str]], unknown: int | None
) -> Tokenizer:
    encoder = Tokenizer(
        models.BPE(ids, _Merges(merges), unk_token=None if unknown is None else tokens[unknown], byte_fallback=True)
    )
    encoder.decoder = decoders.Metaspace(SPACE)
    return encoder


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}


def _pairs(merges: Iterable[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    parts = (merge.partition(" ") for merge in merges)
    return [(left, right) for left, _, right in parts if left in ids and right in ids and left + right in ids]

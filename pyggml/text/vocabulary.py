"""A model's tokens and the encoder for them, from GGUF metadata or from a checkpoint's tokenizer.json."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from pyggml.errors import ModelError
from pyggml.formats.settings import Settings, read_small_file
from pyggml.text.pre_tokenizers import ALIASES, SCHEMES

MAX_ADDED_TOKENS = 65_536
MAX_PIECE_LENGTH = 256  # of a SentencePiece token; finding its merges takes the square of this

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's token types
SPACE = "▁"  # SentencePiece's spelling of a space
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# These end a turn, although many files neither list them as an end nor mark them as control tokens.
_ENDS = frozenset((
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
))  # fmt: skip
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<(start|end)_of_turn>")

# Byte-level BPE spells each byte as a visible character: itself if it is one, or else the next free one from 256 up.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - _VISIBLE), 256))

T = TypeVar("T")


@dataclass
class Vocabulary:
    """`added` are the tokens that are found in text before it is cut into words; `control` ones are never content."""

    encoder: tokenizers.Tokenizer
    tokens: list[str]
    added: dict[int, AddedToken]
    byte_level: bool
    space_prefix: bool  # encoding puts a space before the text, so decoding takes one away
    named: dict[str, int]  # "bos", "eos", "unk" and "pad", where the model has them
    add_bos: bool
    add_eos: bool
    stop_ids: set[int]
    control: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.stop_ids |= {id for id, token in self.added.items() if token.content in _ENDS}
        self.control = {
            id for id, token in self.added.items() if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content)
        }
        for id in self.control:
            was = self.added[id]
            self.added[id] = AddedToken(was.content, lstrip=was.lstrip, rstrip=was.rstrip, normalized=False)
        self.encoder.add_tokens(list(self.added.values()))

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
        return bytes.fromhex(byte[1]) if (byte := BYTE_TOKEN.fullmatch(token)) else token.replace(SPACE, " ").encode()


def from_gguf(metadata: dict[str, Any], origin: object) -> Vocabulary:
    """The vocabulary under GGUF's `tokenizer.ggml` keys, which encodes as llama.cpp does."""
    keys = Settings(
        {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}, f"{origin}'s tokenizer"
    )
    keys.require("model", "llama", "gpt2")
    for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        keys.require(key, False)
    tokens = _array(keys, "tokens", str)
    kinds = _array(keys, "token_type", int, [NORMAL] * len(tokens))
    added = {
        id: AddedToken(token, normalized=False, special=kind != USER_DEFINED)
        for id, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if token and (kind in (UNKNOWN, CONTROL, USER_DEFINED) or token in _ENDS or token == "<start_of_turn>")
    }
    if len(added) > MAX_ADDED_TOKENS:
        raise keys.error(f"it has {len(added):,} added tokens, and the limit is {MAX_ADDED_TOKENS:,}")

    byte_level = keys.get("model", str) == "gpt2"
    space_prefix = not byte_level and keys.get("add_space_prefix", bool, True)
    defaults = {} if byte_level else {"unk": 0, "bos": 1, "eos": 2}
    spelled = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
    given = {name: metadata.get(f"tokenizer.ggml.{key}_token_id", defaults.get(name)) for name, key in spelled.items()}
    named = {name: id for name, id in given.items() if type(id) is int and 0 <= id < len(tokens)}
    with _library_errors(keys.origin):
        if byte_level:
            encoder, add_bos = _byte_level_encoder(keys, tokens)
        else:
            pieces = {tokens[id] for id, kind in enumerate(kinds) if kind in (NORMAL, USER_DEFINED)}
            encoder, add_bos = _sentencepiece_encoder(keys, tokens, pieces, named.get("unk"), space_prefix), True
        add_bos, add_eos = keys.get("add_bos_token", bool, add_bos), keys.get("add_eos_token", bool, False)
        stop_ids = {named[name] for name in ("eos", "eot", "eom") if name in named}
        return Vocabulary(encoder, tokens, added, byte_level, space_prefix, named, add_bos, add_eos, stop_ids)


def _array(keys: Settings, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
    """A GGUF array's items all have one type. With a default, it must be as long as that."""
    items: list[T] = keys.get(key, list, default)
    if not items or not (type(items[0]) is kind or (kind is float and type(items[0]) is int)):
        raise keys.error(f"{key} should be an array of {kind.__name__}")
    if default and len(items) < len(default):
        raise keys.error(f"{key} has {len(items):,} items for {len(default):,} tokens")
    return items[: len(default)] if default else items


def _byte_level_encoder(keys: Settings, tokens: list[str]) -> tuple[tokenizers.Tokenizer, bool]:
    name = keys.get("pre", str, "default")
    if (scheme := SCHEMES.get(ALIASES.get(name, name))) is None:
        raise keys.error(
            f"the pre-tokenizer {name!r:.60} is not supported; these are: {', '.join([*SCHEMES, *ALIASES])}"
            + ("; convert the model again, since this file does not name its own" if name == "default" else "")
        )
    ids = {token: id for id, token in enumerate(tokens)}
    pairs = (merge.partition(" ") for merge in (_array(keys, "merges", str) if keys.get("merges", list) else []))
    merges = [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=scheme.whole_words))
    encoder.pre_tokenizer = word_cutter(scheme.patterns)
    if keys.get("normalizer.nfc", bool, False):
        encoder.normalizer = normalizers.NFC()
    return encoder, scheme.add_bos


def word_cutter(patterns: tuple[str, ...]) -> pre_tokenizers.PreTokenizer:
    """Cuts text by each pattern in turn, and spells the words' bytes."""
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _sentencepiece_encoder(
    keys: Settings, tokens: list[str], pieces: set[str], unknown: int | None, space_prefix: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored piece: BPE, with each way to cut it as a merge."""
    if max(map(len, pieces), default=0) > MAX_PIECE_LENGTH:
        raise keys.error(f"it has a token of over {MAX_PIECE_LENGTH} characters")
    scores = _array(keys, "scores", float, [0.0] * len(tokens))
    # Of equal scores it takes the leftmost pair, so a run of spaces grows from the left: long left parts go first.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in zip(tokens, scores, strict=True)
        if token in pieces
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    )
    model = models.BPE(
        {token: id for id, token in enumerate(tokens)},
        [merge[2:] for merge in ranked],
        unk_token=None if unknown is None else tokens[unknown],
        byte_fallback=True,
    )
    encoder = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if space_prefix else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    return encoder


def from_checkpoint(folder: Path) -> Vocabulary:
    """The vocabulary in tokenizer.json, with the special tokens that the files beside it name."""
    path = folder / "tokenizer.json"
    data = read_small_file(path)
    with _library_errors(path):
        encoder = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
    encoder.no_truncation()
    encoder.no_padding()
    ids = encoder.get_vocab()
    if not ids or max(ids.values()) > 2 * len(ids):
        raise ModelError(f"{path} is damaged: its tokens are missing, or their ids are far apart")
    tokens = [""] * (max(ids.values()) + 1)
    for token, id in ids.items():
        tokens[id] = token

    decoding = encoder.decoder.__getstate__().decode() if encoder.decoder else ""
    if not (byte_level := '"ByteLevel"' in decoding) and SPACE not in decoding:
        raise ModelError(f"{path} is neither byte-level BPE nor SentencePiece, the two kinds that are supported")

    config, generation, model = (
        Settings.read(folder / f"{name}config.json", optional=True) for name in ("tokenizer_", "generation_", "")
    )
    spellings = {**Settings.read(folder / "special_tokens_map.json", optional=True).values, **config.values}
    named = {}
    for name in ("bos", "eos", "unk", "pad"):
        given = spellings.get(f"{name}_token")
        text = given.get("content") if isinstance(given, dict) else given
        fallback = [] if f"{name}_token" in spellings else _ids(model, f"{name}_token_id", len(tokens))
        if found := [ids[text]] if isinstance(text, str) and text in ids else fallback:
            named[name] = found[0]
    stop_ids = {id for source in (generation, model) for id in _ids(source, "eos_token_id", len(tokens))}
    stop_ids |= {named["eos"]} if "eos" in named else set()

    with _library_errors(path):
        sample = encoder.encode("a")
        space_prefix = not byte_level and any(token.startswith(SPACE) for token in sample.tokens)
        before, after = (sample.special_tokens_mask[end:][:1] == [1] for end in (0, -1))
        named |= {"bos": sample.ids[0]} if before else {}
        add_bos, add_eos = config.get("add_bos_token", bool, before), config.get("add_eos_token", bool, after)
        added = encoder.get_added_tokens_decoder()
        added |= {id: AddedToken(tokens[id], special=True) for id in named.values() if id not in added and tokens[id]}
        return Vocabulary(encoder, tokens, added, byte_level, space_prefix, named, add_bos, add_eos, stop_ids)


def _ids(settings: Settings, key: str, n_tokens: int) -> list[int]:
    """A setting that is one token id or a list of them."""
    value = settings.values.get(key)
    return [id for id in (value if isinstance(value, list) else [value]) if type(id) is int and 0 <= id < n_tokens]


def checkpoint_template(folder: Path) -> str | None:
    """The chat template, from the first of the files in which transformers has kept it."""
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    for name in ("tokenizer_config.json", "chat_template.json"):
        config = Settings.read(folder / name, optional=True)
        if isinstance(several := config.values.get("chat_template"), list):
            defaults = [entry for entry in several if isinstance(entry, dict) and entry.get("name") == "default"]
            return Settings(defaults[0], config.origin).get("template", str) if defaults else None
        if "chat_template" in config:
            return config.get("chat_template", str)
    return None


def read_text(path: Path) -> str:
    """The text of a template file."""
    try:
        return read_small_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8") from error


@contextlib.contextmanager
def _library_errors(origin: object) -> Iterator[None]:
    """The tokenizers library raises a bare Exception, or a BaseException where its Rust code panics."""
    try:
        yield
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ModelError(f"{origin} is cut off or damaged: {error}") from error

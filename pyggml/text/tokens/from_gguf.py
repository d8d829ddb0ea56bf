"""The vocabulary under GGUF's `tokenizer` keys, which encodes as llama.cpp does."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import tokenizers
from tokenizers import AddedToken, processors

from pyggml.formats.settings import Settings
from pyggml.system.memory import uncollected
from pyggml.text.tokens import encoders, gap_tokens
from pyggml.text.tokens.pre_tokenizers import ALIASES, SCHEMES, Scheme, recognized
from pyggml.text.tokens.vocabulary import CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Vocabulary, library_errors

WHOLE_TOKENIZER = "tokenizer.huggingface.json"  # GGUF's key for a tokenizer that its other keys only approximate
TEMPLATE = "tokenizer.chat_template"

# How GGUF spells each special token's name in `tokenizer.ggml.*_token_id`.
SPELLINGS = {name: name for name in ("bos", "eos", "eot", "eom", "cls", "mask", "fim_pad", "fim_rep", "fim_sep")}
SPELLINGS |= {name: name for name in gap_tokens.KEYS}
SPELLINGS |= {"unk": "unknown", "pad": "padding", "sep": "seperator"}
_USUAL_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"eos": 1, "unk": 2},
    "bert": {"unk": 100, "bos": 101, "sep": 102},
}

T = TypeVar("T")


def from_gguf(metadata: dict[str, Any], origin: object) -> Vocabulary:
    """The vocabulary. What is not supported is refused by name."""
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    keys = Settings(values, f"{origin}'s tokenizer")
    keys.require("model", "llama", "gpt2", "gemma4", "bert", "t5")
    model = "gemma4" if keys.get("pre", str, "") == "gemma4" else keys.get("model", str)  # Ollama's says "llama"
    tokens = _array(keys, "tokens", str)
    kinds = _array(keys, "token_type", int, [NORMAL] * len(tokens))
    usual = _USUAL_IDS.get(model, {})
    given = {name: keys.values.get(f"{key}_token_id", usual.get(name)) for name, key in SPELLINGS.items()}
    named = {name: id for name, id in given.items() if type(id) is int and 0 <= id < len(tokens)}
    stop_ids = {named[name] for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep") if name in named}
    stop_ids |= {id for id in keys.get("eos_token_ids", list, []) if type(id) is int and 0 <= id < len(tokens)}

    usually_has_bos = _scheme(keys, tokens).add_bos if model == "gpt2" else model != "t5"
    add_bos = keys.get("add_bos_token", bool, usually_has_bos)
    add_eos = keys.get("add_eos_token", bool, model == "t5")
    if model == "bert":  # always [CLS] text [SEP]
        named |= {new: named[old] for new, old in (("bos", "cls"), ("eos", "sep")) if old in named}
        add_bos = add_eos = True
    space_prefix = _space_prefix(keys, model, tokens)
    added = _added_tokens(keys, tokens, kinds)
    with library_errors(keys.origin):
        encoder = tokenizers.Tokenizer.from_str(keys.get(WHOLE_TOKENIZER, str)) if WHOLE_TOKENIZER in keys else None
        if encoder and max(encoder.get_vocab().values()) < len(tokens):
            encoder.no_truncation()
            encoder.no_padding()
            added = encoder.get_added_tokens_decoder()
            for id, token in added.items():
                token.special = kinds[id] in (UNKNOWN, CONTROL)
        else:
            with uncollected():  # it makes a tuple for each merge
                encoder = _encoder(keys, model, tokens, kinds, named.get("unk"), space_prefix)
            if model == "gemma4":  # it needs a BOS, and early files say that it does not
                add_bos = True
            if named.keys() >= {"bos", "eos", "sep"}:  # how an encoder joins a pair of texts
                has_two_separators = model != "bert" and keys.get("add_sep_token", bool, True)
                joiner = processors.RobertaProcessing if has_two_separators else processors.BertProcessing
                sep = (tokens[named["sep"]], named["sep"])
                bos = (tokens[named["bos"]], named["bos"])
                encoder.post_processor = joiner(sep, bos)
        byte_level = model == "gpt2"
        return Vocabulary(encoder, tokens, added, byte_level, space_prefix, named, add_bos, add_eos, stop_ids)


def gguf_templates(metadata: dict[str, Any], origin: object) -> dict[str, str]:
    """The chat templates by name. The usual one is "default"."""
    keys = Settings(metadata, origin)
    names = {key: key.removeprefix(f"{TEMPLATE}.") for key in metadata if key.startswith(f"{TEMPLATE}.")}
    names[TEMPLATE] = "default"
    return {name: text for key, name in names.items() if (text := keys.get(key, str, ""))}


def _encoder(
    keys: Settings, model: str, tokens: list[str], kinds: list[int], unknown: int | None, space_prefix: bool
) -> tokenizers.Tokenizer:
    if model == "bert":
        lowercase = keys.get("normalizer.lowercase", bool, True)
        strip_accents = keys.get("normalizer.strip_accents", bool, lowercase)
        pieces = [_word_piece(token, kind) for token, kind in zip(tokens, kinds, strict=True)]
        if unknown is None:
            raise keys.error("unknown_token_id is missing")
        return encoders.word_piece(pieces, pieces[unknown], lowercase=lowercase, strip_accents=strip_accents)
    keys.require("normalizer.lowercase", False)
    keys.require("normalizer.strip_accents", False)
    scores = _array(keys, "scores", float, [0.0] * len(tokens))
    if model == "t5":
        charsmap = keys.values.get("precompiled_charsmap")
        if not isinstance(charsmap, bytes):  # files hold INT8 or UINT8
            charsmap = bytes(byte & 0xFF for byte in keys.get("precompiled_charsmap", list, []))
        squeeze = keys.get("remove_extra_whitespaces", bool, False)
        return encoders.unigram(tokens, scores, unknown, charsmap, space_prefix=space_prefix, squeeze=squeeze)
    keys.require("remove_extra_whitespaces", False)
    if model == "llama":
        mergeable = {token for token, kind in zip(tokens, kinds, strict=True) if kind in (NORMAL, USER_DEFINED)}
        return encoders.by_score(tokens, scores, mergeable, unknown, space_prefix=space_prefix)
    merges = _array(keys, "merges", str) if keys.get("merges", list) else []
    if model == "gemma4":
        return encoders.by_merge_rank(tokens, merges, unknown, space_prefix=space_prefix)
    scheme = _scheme(keys, tokens)
    return encoders.byte_level(tokens, merges, scheme, nfc=keys.get("normalizer.nfc", bool, scheme.nfc))


def _word_piece(token: str, kind: int) -> str:
    """GGUF marks the start of a word, and WordPiece the rest of it."""
    if kind != NORMAL:
        return token
    return token[1:] if token.startswith(SPACE) else f"##{token}"


def _added_tokens(keys: Settings, tokens: list[str], kinds: list[int]) -> dict[int, AddedToken]:
    # Phi-3's markers swallow the white space after them. GGUF has no key for that, so llama.cpp goes by the name.
    strips = bool(re.search("phi-?3", str(keys.values.get("general.name")), re.IGNORECASE))
    # ModernBERT's [MASK] swallows that before it. Its tokens for runs of spaces are `normalized`, and so found later.
    is_modern_bert = keys.values.get("pre") == "modern-bert"
    return {
        id: AddedToken(
            token,
            normalized=is_modern_bert and kind == USER_DEFINED,
            special=kind != USER_DEFINED,
            lstrip=is_modern_bert and token == "[MASK]",
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for id, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if token and kind in (UNKNOWN, CONTROL, USER_DEFINED)
    }


def _space_prefix(keys: Settings, model: str, tokens: list[str]) -> bool:
    if model == "gemma4":
        keys.require("metaspace.prepend_scheme", "never", "first")
        return keys.get("metaspace.prepend_scheme", str, "never") == "first"
    if model == "llama":  # Gemma has none, and Ollama's files do not say so
        return keys.get("add_space_prefix", bool, "<start_of_turn>" not in tokens)
    return model == "bert" or (model == "t5" and keys.get("add_space_prefix", bool, False))


def _scheme(keys: Settings, tokens: list[str]) -> Scheme:
    name = keys.get("pre", str, "") or "default"
    if name == "default":
        name = recognized(tokens) or name
    schemes = SCHEMES | ALIASES
    if name not in schemes:
        advice = "load the model's checkpoint, which brings its own"
        if name == "default":
            advice = "convert the model again, since this file does not name its own"
        raise keys.error(f"the pre-tokenizer {name!r:.60} is not supported; {advice}")
    return schemes[name]


def _array(keys: Settings, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
    """A GGUF array's items all have one type. With a default, it must be as long as that."""
    items: list[T] = keys.get(key, list, default)
    allowed = (float, int) if kind is float else (kind,)
    if not items or type(items[0]) not in allowed:
        raise keys.error(f"{key} should be an array of {kind.__name__}")
    if default and len(items) < len(default):
        raise keys.error(f"{key} has {len(items):,} items for {len(default):,} tokens")
    return items[: len(default)] if default else items

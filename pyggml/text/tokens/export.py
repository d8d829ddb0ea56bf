"""Describe a checkpoint's tokenizer in GGUF's keys."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyggml.errors import ModelError
from pyggml.formats.settings import Settings
from pyggml.text.tokens import vocabulary as kinds
from pyggml.text.tokens.from_checkpoint import checkpoint_templates, from_checkpoint
from pyggml.text.tokens.from_gguf import SPELLINGS, TEMPLATE, WHOLE_TOKENIZER, from_gguf
from pyggml.text.tokens.pre_tokenizers import SCHEMES
from pyggml.text.tokens.vocabulary import BYTE_TOKEN, SPACE, Vocabulary

Keys = dict[str, Any]

# Tells all the schemes apart, by their digits, endings, cases, signs, marks, spaces and scripts.
_SAMPLE = (
    "It's 1234567 o'clock, WE'LL say: camelCase.attr(x_1) +=  2.50;\n\n\tindented   text  \r\n/path//to\n"
    "naïve café, cafe\u0301, русский हिन्दी 中文字かな 한국어 ½ “quoted” 😀 --- the end"
)


def gguf_keys(folder: Path, n_rows: int, warn: Callable[[str], object] = lambda message: None) -> Keys:
    """The `tokenizer.*` metadata, with as many tokens as the embeddings have rows. It is checked to encode alike."""
    vocabulary = from_checkpoint(folder)
    whole = json.loads(vocabulary.encoder.to_str())
    file = Settings(whole, folder / "tokenizer.json")
    tokens = (vocabulary.tokens + [""] * n_rows)[:n_rows]
    if extra := vocabulary.tokens[n_rows:]:
        warn(f"{len(extra):,} of the tokens have no embedding and are left out, from {extra[0]!r:.60} on")
    keys: Keys = {
        "tokens": [token or f"[PAD{id}]" for id, token in enumerate(tokens)],
        "token_type": [_token_type(vocabulary, id, token) for id, token in enumerate(tokens)],
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
    }
    keys |= _model_keys(vocabulary, file, keys)
    keys |= _special_ids(vocabulary, n_rows, warn)
    if "sep" in vocabulary.named and keys["model"] != "bert":  # whether two separators stand between a pair's texts
        keys["add_sep_token"] = len(vocabulary.encoder.encode("", "").ids) > 3
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys |= _template_keys(folder)

    described = from_gguf(keys, folder)
    if _sample_ids(described) != _sample_ids(vocabulary):
        raise file.error("GGUF has no way to describe this tokenizer, so the converted model would encode differently")
    # Its keys cannot say what becomes of spaces at the ends and around added tokens. Where that matters, keep it all.
    added = [tokens[id] for id in described.added]
    edges = ["", " a", "  a  ", "\na", *(f"{token}a {token} a\n{token}\n" for token in added)]
    differs_at_edges = _encoded(described, edges) != _encoded(vocabulary, edges)
    if differs_at_edges or _takes_whole_words(described) != _takes_whole_words(vocabulary):
        whole["added_tokens"] = [token for token in whole["added_tokens"] if token["id"] < n_rows]
        keys[WHOLE_TOKENIZER] = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    return keys


def _sample_ids(vocabulary: Vocabulary) -> list[int]:
    return list(vocabulary.encoder.encode(_SAMPLE, add_special_tokens=False).ids)


def _takes_whole_words(vocabulary: Vocabulary) -> bool:
    return getattr(vocabulary.encoder.model, "ignore_merges", False)


def _encoded(vocabulary: Vocabulary, texts: list[str]) -> list[list[int]]:
    return [vocabulary.framed(one.ids) for one in vocabulary.encoder.encode_batch(texts, add_special_tokens=False)]


def _model_keys(vocabulary: Vocabulary, file: Settings, keys: Keys) -> Keys:
    """What is particular to the kind of tokenizer."""
    model = file.section("model")
    tokens = keys["tokens"]
    model.require("type", "BPE", "WordPiece", "Unigram")
    normalizer = file.section("normalizer").values
    steps = {step.get("type"): step for step in normalizer.get("normalizers", [normalizer])}
    if model.get("type", str) == "WordPiece":
        bert = steps.get("BertNormalizer", {})
        lowercase = bert.get("lowercase", False)
        strip_accents = Settings(bert, file.origin).get("strip_accents", bool, lowercase)
        return {"model": "bert", "normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
    if model.get("type", str) == "Unigram":
        scores = [float(score) for _, score in model.get("vocab", list)] + [-10_000.0] * len(tokens)
        charsmap = base64.b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap") or "")
        return {
            "model": "t5",
            "scores": scores[: len(tokens)],
            "add_space_prefix": vocabulary.space_prefix,
            "remove_extra_whitespaces": True,
        } | ({"precompiled_charsmap": charsmap} if charsmap else {})

    merges = [" ".join(pair) for pair in model.get("merges", list)]
    if vocabulary.byte_level:
        nfc = {"normalizer.nfc": True} if "NFC" in steps else {}
        return {"model": "gpt2", "pre": _scheme_name(vocabulary, model), "merges": merges, **nfc}
    for id in vocabulary.added.keys() - vocabulary.control:
        if id < len(tokens) and SPACE in tokens[id]:  # never found in raw text, so it must come from merging
            keys["token_type"][id] = kinds.NORMAL
    if "<turn|>" in tokens:
        scheme = "first" if vocabulary.space_prefix else "never"
        return {"model": "gemma4", "merges": merges, "metaspace.prepend_scheme": scheme, "add_space_prefix": False}
    # A piece's score orders it as its first merge does.
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model.get("merges", list)):
        ranks.setdefault(left + right, rank)
    scores = [float(-ranks.get(token, 0)) for token in tokens]
    return {"model": "llama", "pre": "default", "add_space_prefix": vocabulary.space_prefix, "scores": scores}


def _special_ids(vocabulary: Vocabulary, n_rows: int, warn: Callable[[str], object]) -> Keys:
    """llama.cpp has three keys for the tokens that end a turn. The list of them all is under Ollama's key."""
    ids = {name: id for name, id in vocabulary.named.items() if id < n_rows}
    stop_ids = sorted(id for id in vocabulary.stop_ids if id < n_rows)
    others = sorted(set(stop_ids) - {ids.get("eos")}, key=lambda id: (id in vocabulary.ends_by_name, id))
    ids |= zip(("eot", "eom"), others, strict=False)
    if lost := [id for id in others[2:] if id not in vocabulary.ends_by_name]:
        warn(f"llama.cpp reads three end tokens, so only pyggml will stop at {', '.join(map(str, lost))}")
    keys: Keys = {f"{SPELLINGS[name]}_token_id": id for name, id in ids.items()}
    if stop_ids:
        keys["eos_token_ids"] = stop_ids
    return keys


def _template_keys(folder: Path) -> Keys:
    templates = checkpoint_templates(folder)
    keys: Keys = {TEMPLATE if name == "default" else f"{TEMPLATE}.{name}": text for name, text in templates.items()}
    if other_names := sorted(templates.keys() - {"default"}):
        keys[f"{TEMPLATE}s"] = other_names
    return keys


def _token_type(vocabulary: Vocabulary, id: int, token: str) -> int:
    if not token:
        return kinds.UNUSED
    if id in vocabulary.control:
        return kinds.CONTROL
    if id in vocabulary.added:
        return kinds.USER_DEFINED
    return kinds.BYTE if not vocabulary.byte_level and BYTE_TOKEN.fullmatch(token) else kinds.NORMAL


def _scheme_name(vocabulary: Vocabulary, model: Settings) -> str:
    """The scheme that cuts the sample into the same words as the checkpoint does."""

    def words(cutter: Any, text: str) -> list[str]:
        return [word for word, _ in cutter.pre_tokenize_str(f"{text}  ")] if cutter else []

    # GGUF's deepseek-llm keeps digits together and the original does not, which is the same if none are ever merged.
    merged = (token for id, token in enumerate(vocabulary.tokens) if id not in vocabulary.added)
    samples = [_SAMPLE]
    if not any(re.search("[0-9]{2}", token) for token in merged):
        samples.append(re.sub("[0-9]+", "1", _SAMPLE))
    for text in samples:
        wanted = words(vocabulary.encoder.pre_tokenizer, text)
        names = [name for name, scheme in SCHEMES.items() if words(kinds.word_cutter(scheme.patterns), text) == wanted]
        if names:
            whole_words = model.get("ignore_merges", bool, False)
            closest = [name for name in names if SCHEMES[name].whole_words == whole_words]
            return (closest or names)[0]
    raise ModelError(f"{model.origin} has a pre-tokenizer that pyggml cannot name in GGUF; run the checkpoint as it is")

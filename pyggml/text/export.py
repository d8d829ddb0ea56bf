"""Describe a checkpoint's tokenizer in GGUF's keys."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from pyggml.errors import ModelError
from pyggml.formats.settings import Settings
from pyggml.text import vocabulary as kinds
from pyggml.text.pre_tokenizers import SCHEMES
from pyggml.text.vocabulary import BYTE_TOKEN, SPACE, Vocabulary, checkpoint_template, from_checkpoint, from_gguf

# Tells all the schemes apart, by their digits, endings, cases, signs, spaces and scripts.
_SAMPLE = (
    "It's 1234567 o'clock, WE'LL say: camelCase.attr(x_1) +=  2.50;\n\n\tindented   text  \r\n/path//to\n"
    "naïve café, русский 中文字かな 한국어 ½ “quoted” 😀 --- the end  "
)


def gguf_keys(folder: Path, n_rows: int) -> dict[str, Any]:
    """The `tokenizer.*` metadata, with as many tokens as the embeddings have rows. It is checked to encode alike."""
    vocabulary = from_checkpoint(folder)
    file = Settings.read(folder / "tokenizer.json")
    model = file.section("model")
    model.require("type", "BPE")
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model.get("merges", list)]

    tokens = (vocabulary.tokens + [""] * n_rows)[:n_rows]
    types = [_token_type(vocabulary, id, token) for id, token in enumerate(tokens)]
    keys: dict[str, Any] = {
        "tokens": [token or f"[PAD{id}]" for id, token in enumerate(tokens)],
        "token_type": types,
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
    }
    if vocabulary.byte_level:
        keys |= {"model": "gpt2", "pre": _scheme_name(vocabulary, model), "merges": [" ".join(pair) for pair in merges]}
        if '"NFC"' in json.dumps(file.values.get("normalizer")):
            keys["normalizer.nfc"] = True
    else:
        # A piece's score orders it as its first merge does.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "pre": "default", "add_space_prefix": vocabulary.space_prefix}
        keys["scores"] = [float(-ranks.get(token, 0)) for token in tokens]
        for id in vocabulary.added.keys() - vocabulary.control:
            if id < n_rows and SPACE in tokens[id]:  # never found in raw text, so it must come from merging
                types[id] = kinds.NORMAL

    spelled = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {spelled[name]: id for name, id in vocabulary.named.items()}
    ids |= zip(("eot", "eom"), sorted(vocabulary.stop_ids - {ids.get("eos")}), strict=False)
    keys |= {f"{name}_token_id": id for name, id in ids.items() if id < n_rows}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if template := checkpoint_template(folder):
        keys["tokenizer.chat_template"] = template

    ours, theirs = (v.encoder.encode(_SAMPLE, add_special_tokens=False) for v in (from_gguf(keys, folder), vocabulary))
    if ours.ids != theirs.ids:
        raise file.error("GGUF has no way to describe this tokenizer, so the converted model would encode differently")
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
        return [word for word, _ in cutter.pre_tokenize_str(text)] if cutter else []

    # GGUF's deepseek-llm keeps digits together and the original does not, which is the same if none are ever merged.
    merges_digits = any(
        re.search("[0-9]{2}", t) for id, t in enumerate(vocabulary.tokens) if id not in vocabulary.added
    )
    for text in [_SAMPLE] if merges_digits else [_SAMPLE, re.sub("[0-9]+", "1", _SAMPLE)]:
        wanted = words(vocabulary.encoder.pre_tokenizer, text), model.get("ignore_merges", bool, False)
        for name, scheme in SCHEMES.items():
            if (words(kinds.word_cutter(scheme.patterns), text), scheme.whole_words) == wanted:
                return name
    raise ModelError(f"{model.origin} has a pre-tokenizer that is none of {', '.join(SCHEMES)}")

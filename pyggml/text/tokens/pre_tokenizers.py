"""How each byte-level BPE vocabulary cuts text into words before merging. GGUF stores only the scheme's name."""

from __future__ import annotations

from typing import NamedTuple


class Scheme(NamedTuple):
    """Each pattern cuts the pieces that the one before it left."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is itself in the vocabulary is that token, whatever the merges would give
    add_bos: bool = False  # for a file that does not say
    nfc: bool = False  # likewise: whether letters are joined with their accents first


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word takes along the space or sign before it
_ENDINGS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _llama3(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(upper: str, lower: str, ending: str, digits: str) -> str:
    words = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_TEKKEN = _by_case(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]", "", r"\p{N}")  # as in llama.cpp: ASCII's cases
_GPT4O = _by_case(r"[\p{L}\p{M}&&\P{Ll}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", f"(?:{_ENDINGS})?", r"\p{N}{1,3}")

_EAST_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED_LETTERS = (  # DeepSeek's own list, which no Unicode property gives
    r"A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    r"\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    r"\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    r"\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    r"\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    r"\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    r"\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    r"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    r"\uff41-\uff5a\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}"
    r"\x{118a0}-\x{118df}\x{1e900}-\x{1e943}"
)

SCHEMES = {
    "gpt-2": Scheme((_GPT2,)),
    "smollm": Scheme((r"\p{N}", _GPT2)),
    "llama-bpe": Scheme((_llama3(r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
    "dbrx": Scheme((_llama3(r"\p{N}{1,3}"),)),
    "qwen2": Scheme((_llama3(r"\p{N}"),)),
    "qwen35": Scheme((_llama3(r"\p{N}", r"\p{L}\p{M}"),)),
    "gpt-4o": Scheme((_GPT4O,), whole_words=True),
    "tekken": Scheme((_TEKKEN,), whole_words=True, add_bos=True),
    "deepseek-llm": Scheme(
        (
            r"[\r\n]",
            rf"\s?[{_CASED_LETTERS}]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"(?<!\s)\s++\z",  # trailing spaces; a plain \s+$ would be tried from each space of a long run
            _EAST_ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-coder": Scheme((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    "deepseek-v3": Scheme(
        (
            r"\p{N}{1,3}",
            r"[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}

# Other names in files. A converted model gets the name in SCHEMES.
ALIASES = {
    **dict.fromkeys(("phi-2", "roberta-bpe"), SCHEMES["gpt-2"]),
    **dict.fromkeys(("starcoder", "refact"), SCHEMES["smollm"]),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "lfm2"), SCHEMES["llama-bpe"]),
    "glm4": SCHEMES["llama-bpe"]._replace(add_bos=False),
    **dict.fromkeys(("smaug-bpe", "chatglm-bpe"), SCHEMES["dbrx"]),
    "deepseek-r1-qwen": SCHEMES["qwen2"],
    "modern-bert": SCHEMES["gpt-2"]._replace(nfc=True),
    "pixtral": SCHEMES["tekken"],
}

# For files that name no scheme: a token at an id where only one family of vocabularies has it.
_DEEPSEEK_BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
_DEEPSEEK_USER = "<\uff5cUser\uff5c>"
_MARKERS = (
    (128000, "<|begin_of_text|>", "llama-bpe"),
    (151644, "<|im_start|>", "qwen2"),
    (151644, _DEEPSEEK_USER, "qwen2"),
    (248045, "<|im_start|>", "qwen35"),
    (151331, "[gMASK]", "glm4"),
    (128803, _DEEPSEEK_USER, "deepseek-v3"),
    (100000, _DEEPSEEK_BOS, "deepseek-llm"),
    (32013, _DEEPSEEK_BOS, "deepseek-coder"),
    (50256, "<|endoftext|>", "gpt-2"),
    (1, "<fim_prefix>", "starcoder"),
    (3, "<repo_name>", "smollm"),
    (3, "[INST]", "tekken"),
)


def recognized(tokens: list[str]) -> str | None:
    """The name of the scheme that a byte-level vocabulary's own special tokens show."""
    if "<|constrain|>" in tokens:  # gpt-oss
        return "gpt-4o"
    return next((name for id, marker, name in _MARKERS if tokens[id : id + 1] == [marker]), None)

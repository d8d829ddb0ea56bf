import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from pyggml import ModelError, Tokenizer
from pyggml.formats import ModelFiles
from pyggml.text.tokens.export import gguf_keys
from pyggml.text.tokens.pre_tokenizers import SCHEMES
from pyggml.text.tokens.vocabulary import word_cutter
from tests.formats.files import checkpoint_copy

# As the models' own tokenizer.json files spell them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{ENDING}|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def exported(tmp_path, model, whole_words=False, **parts):
    folder = checkpoint_copy(tmp_path, model)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.model.ignore_merges = whole_words
    for name, part in parts.items():
        setattr(original, name, part)
    original.save(str(folder / "tokenizer.json"))
    return original, gguf_keys(folder, 400)


@pytest.mark.parametrize(
    ("name", "patterns", "whole_words"),
    [
        ("llama-bpe", [LLAMA3], True),
        ("qwen2", [LLAMA3.replace("{1,3}", "")], False),
        ("tekken", [TEKKEN], True),
        ("qwen35", [QWEN35], False),
        ("gpt-4o", [GPT4O], True),
        ("deepseek-llm", [*SCHEMES["deepseek-llm"].patterns[:-1], r"\p{N}"], False),
        *((name, scheme.patterns, scheme.whole_words) for name, scheme in SCHEMES.items()),
    ],
)
def test_a_pre_tokenizer_is_recognized_by_what_it_does(tmp_path, name, patterns, whole_words):
    _, keys = exported(tmp_path, "qwen2", whole_words, pre_tokenizer=word_cutter(patterns))
    assert (keys["tokenizer.ggml.pre"], len(keys["tokenizer.ggml.tokens"])) == (name, 400)


@pytest.mark.parametrize(
    ("model", "parts"),
    [
        ("qwen2", {"normalizer": normalizers.NFC()}),
        ("gemma3", {"normalizer": normalizers.Replace(" ", "▁"), "pre_tokenizer": None}),
    ],
)
def test_normalizing_and_the_space_prefix_are_kept(tmp_path, model, parts):
    original, keys = exported(tmp_path, model, **parts)
    text = "the  cafe\u0301"
    assert Tokenizer(ModelFiles("", keys, {})).encode(text) == original.encode(text).ids


@pytest.mark.parametrize(
    ("parts", "message"),
    [({"pre_tokenizer": pre_tokenizers.Whitespace()}, "GGUF;"), ({"normalizer": normalizers.Lowercase()}, "no way")],
)
def test_a_tokenizer_that_gguf_cannot_describe_is_refused(tmp_path, parts, message):
    with pytest.raises(ModelError, match=message):
        exported(tmp_path, "qwen2", **parts)


def test_spaces_around_added_tokens_are_kept_although_ggufs_keys_cannot_say_it(tmp_path):
    folder = checkpoint_copy(tmp_path, "llama")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.add_special_tokens([tokenizers.AddedToken("<|end|>", rstrip=True)])
    original.save(str(folder / "tokenizer.json"))
    converted = Tokenizer(ModelFiles("", gguf_keys(folder, 400), {}))
    for text in (" the", "<s>the", "the<|end|>\n the"):
        assert converted.encode(text, parse_special=True) == original.encode(text).ids
    assert 384 not in converted.encode("<|end|>")


def test_gemma_4s_tokenizer_keeps_its_merges(tmp_path):
    folder = checkpoint_copy(tmp_path, "gemma3")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.normalizer, original.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    original.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    original.add_special_tokens(["<turn|>"])
    original.save(str(folder / "tokenizer.json"))
    keys, text = gguf_keys(folder, 400), "the  --- a 😀\n\n<turn|>the"
    assert keys["tokenizer.ggml.model"] == "gemma4"
    assert "tokenizer.huggingface.json" not in keys
    assert Tokenizer(ModelFiles("", keys, {})).encode(text, parse_special=True) == original.encode(text).ids

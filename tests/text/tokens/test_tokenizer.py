import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from pyggml import ModelError, Tokenizer
from pyggml.formats import ModelFiles, open_model
from pyggml.text.tokens.escape import MARK
from pyggml.text.tokens.export import gguf_keys
from pyggml.text.tokens.pre_tokenizers import SCHEMES
from tests.formats.files import REFERENCE, checkpoint_copy, edit_json, write_gguf
from tests.text.published import PUBLISHED_VOCABULARIES

SOURCES = ["llama", "llama/model.gguf", "qwen2", "qwen2/model.gguf"]
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "the",
    "Word",
    "1234",
    "é",
    "中文",
    "한",
    "😀",
    "...",
    "/",
    "<s>",
]
TEXTS = st.lists(st.sampled_from([*FRAGMENTS, MARK, *MARK]) | st.text(max_size=3)).map("".join)


def changed(model, /, **keys):
    metadata = open_model(REFERENCE / model / "model.gguf").metadata
    return Tokenizer(ModelFiles(model, metadata | {f"tokenizer.ggml.{key}": v for key, v in keys.items()}, {}))


@pytest.mark.parametrize("source", SOURCES)
def test_any_text_comes_back_and_holds_no_control_token(source):
    tokenizer = Tokenizer.load(REFERENCE / source)

    @given(TEXTS.filter(lambda text: "▁" not in text))
    def check(text):
        ids = tokenizer.encode("a" + text, add_special=False)
        assert tokenizer.decode(ids) == "a" + text
        assert not {0, 1, 2} & set(ids)

    check()


@pytest.mark.parametrize("model", ["llama", "qwen2"])
def test_gguf_encodes_as_the_original_tokenizer(model):
    original = tokenizers.Tokenizer.from_file(str(REFERENCE / model / "tokenizer.json"))
    original.encode_special_tokens = True
    ours = [Tokenizer.load(REFERENCE / model), Tokenizer.load(REFERENCE / model / "model.gguf")]

    @given(TEXTS)
    def check(text):
        assert [t.encode("a" + text, add_special=False) for t in ours] == [original.encode("a" + text).ids] * 2

    check()


@pytest.mark.slow
@pytest.mark.parametrize(("fixture", "scheme"), [("smollm", "smollm"), ("gpt2", "gpt-2")])
def test_a_real_vocabulary_survives_the_trip_through_gguf(request, fixture, scheme):
    folder = Path(request.getfixturevalue(fixture))
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    keys = gguf_keys(folder, original.get_vocab_size())
    assert keys["tokenizer.ggml.pre"] == scheme
    tokenizer = Tokenizer(ModelFiles("", keys, {}))

    @given(TEXTS)
    def check(text):
        assert tokenizer.encode(text, parse_special=True) == original.encode(text).ids

    check()


@pytest.mark.slow
@pytest.mark.parametrize("path", PUBLISHED_VOCABULARIES, ids=lambda path: path.stem)
def test_llama_cpps_own_cases(path):
    """Beside each vocabulary, an .inp file has texts and an .out file their ids."""
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    wanted = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = Tokenizer.load(path)
    assert [tokenizer.encode(text, add_special=False) for text in texts] == wanted


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.parametrize("scheme", [*SCHEMES, "sentencepiece"])
def test_random_text_matches_llama_cpp(tmp_path, gpt2, scheme):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = REFERENCE / "llama/model.gguf"
    if scheme in SCHEMES:
        path = write_gguf(tmp_path / "v.gguf", gguf_keys(Path(gpt2), 50257) | {"tokenizer.ggml.pre": scheme})
    ours, theirs = Tokenizer.load(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)

    @given(TEXTS, st.booleans())
    def check(text, special):
        assert ours.encode(text, parse_special=special) == theirs.tokenize(text.encode(), special=special)

    check()


def test_special_tokens_are_parsed_only_on_request_and_bos_is_never_doubled():
    tokenizer = changed("llama")
    assert tokenizer.encode("") == [1]
    assert tokenizer.encode("<s></s>", parse_special=True) == [1, 2]
    assert tokenizer.decode(tokenizer.encode("<s></s>")) == "<s></s>"
    assert (tokenizer.decode([1, 2]), tokenizer.decode([1, 2], special=True)) == ("", "<s></s>")
    assert changed("llama", add_bos_token=False, add_eos_token=True).encode("") == [2]


def test_the_space_prefix_follows_the_file():
    assert [changed("llama").piece(id) for id in changed("llama").encode("the", add_special=False)] == [b" the"]
    without = changed("llama", add_space_prefix=False)
    assert b"".join(map(without.piece, without.encode("the", add_special=False))) == b"the"
    assert without.decode(without.encode(" the")) == " the"


@pytest.mark.parametrize(("scheme", "ids"), [("llama-bpe", [4]), ("qwen2", [3, 2])])
def test_llama_3_takes_a_whole_word_before_any_merge(scheme, ids):
    tokenizer = changed("qwen2", pre=scheme, tokens=["a", "b", "c", "ab", "abc"], token_type=[1] * 5, merges=["a b"])
    assert tokenizer.encode("abc") == ids


def test_a_checkpoint_may_ask_for_bos_in_its_config(tmp_path):
    folder = checkpoint_copy(tmp_path, "qwen2")
    assert Tokenizer.load(folder).encode("") == []
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token={"content": "<s>"})
    edit_json(folder / "generation_config.json", eos_token_id=[2, 77])
    assert Tokenizer.load(folder).encode("") == [1]
    assert Tokenizer.load(folder).stop_ids == {2, 3, 77}


def test_truncation_saved_in_tokenizer_json_is_not_applied(tmp_path):
    folder = checkpoint_copy(tmp_path, "qwen2")
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(Tokenizer.load(folder).encode("x" * 50)) == 50


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "falcon"}, "'falcon' is not supported; load the model's checkpoint"),
        ({"pre": None}, "convert the model again"),
        ({"model": "rwkv"}, "rwkv"),
        ({"model": "none"}, "takes token ids"),
        ({"token_type": [1]}, "1 items for 384 tokens"),
        ({"tokens": [1, 2]}, "array of str"),
        ({"merges": None}, "merges is missing"),
    ],
)
def test_an_unusable_vocabulary_is_refused_by_name_when_first_used(keys, message):
    tokenizer = changed("qwen2", **keys)
    with pytest.raises(ModelError, match=message):
        tokenizer.encode("a")


def test_a_damaged_tokenizer_json_is_named(tmp_path):
    path = checkpoint_copy(tmp_path, "qwen2") / "tokenizer.json"
    whole = json.loads(path.read_bytes())
    whole["model"]["merges"].append(["x", "y"])
    for text in (json.dumps(whole), json.dumps(whole)[:500]):
        path.write_text(text)
        with pytest.raises(ModelError, match=r"tokenizer\.json is cut off or damaged"):
            Tokenizer.load(path.parent).encode("a")


def test_bad_calls_name_their_cause():
    tokenizer = changed("qwen2")
    for id in (-1, 384):
        with pytest.raises(ValueError, match="outside the vocabulary of 384"):
            tokenizer.decode([id])
    with pytest.raises(ValueError, match="surrogate"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(TypeError, match="bytes"):
        tokenizer.encode(b"a")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_long_runs_of_one_character_are_encoded(scheme):
    tokenizer = changed("qwen2", pre=scheme)
    text = "".join(character * 20_000 for character in " A\n1.")
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_threads_share_a_tokenizer():
    tokenizer = changed("qwen2")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: tokenizer.encode("</s>", parse_special=bool(i % 2)), range(100)))
    assert [ids == [2] for ids in results] == [False, True] * 50


@pytest.mark.parametrize("source", SOURCES)
def test_a_models_tokenizer_can_be_sent_to_another_process(source):
    tokenizer = Tokenizer(open_model(REFERENCE / source))
    ids = tokenizer.encode("a </s>")
    assert pickle.loads(pickle.dumps(tokenizer)).encode("a </s>") == ids


@pytest.mark.parametrize(
    ("kind", "names", "ends"),
    [
        (1, "<eos> <turn|> <|tool_response> </s> <|turn>", "<eos> <turn|> <|tool_response>"),
        (3, "<|end|> <|return|> <|call|> <|start|>", "<|return|> <|call|>"),
        (3, "<|end|> <|user|> </s>", "<|end|> </s>"),
        (3, "<|user|> <|observation|> <|assistant|>", "<|user|> <|observation|>"),
        (4, "<eos> </s> <|file_sep|> <EOT> <|eot|>", "<eos> <|file_sep|> <EOT> <|eot|>"),
        (1, "</s> [PAD] [EOS]", "[EOS]"),
    ],
)
def test_turn_enders_are_known_by_name(kind, names, ends):
    tokens = names.split()
    tokenizer = changed("qwen2", tokens=tokens, token_type=[kind] * len(tokens), merges=[], eos_token_id=None)
    assert {tokens[id] for id in tokenizer.stop_ids} == set(ends.split())


def test_gemma_4s_markers_are_never_content_and_its_bos_is_always_added():
    tokens = ["<bos>", "<|tool_call>", "<tool_call|>", "a", "▁", "▁a", "aa", *(f"<0x{n:02X}>" for n in range(256))]
    keys = {"tokens": tokens, "token_type": [3, 4, 4, 1, 1, 1, 1] + [6] * 256, "merges": ["a a", "▁ a"]}
    tokenizer = changed("qwen2", model="gemma4", bos_token_id=0, eos_token_id=None, add_bos_token=False, **keys)
    assert tokenizer.encode("a aa a\n") == [0, 3, 4, 6, 5, 7 + ord("\n")]
    assert not {1, 2} & set(tokenizer.encode("<|tool_call><tool_call|>"))


def test_phi_3s_markers_swallow_the_space_after_them():
    metadata = open_model(REFERENCE / "llama/model.gguf").metadata | {"general.name": "Phi-3 mini"}
    tokenizer = Tokenizer(ModelFiles("", metadata, {}))
    assert tokenizer.encode("</s>\n the", parse_special=True) == changed("llama").encode("</s>the", parse_special=True)

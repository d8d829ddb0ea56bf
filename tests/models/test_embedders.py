"""EmbeddingGemma, ModernBERT and nomic-bert against sentence-transformers' results."""

import json
import tracemalloc

import numpy as np
import pytest

import pyggml as gg
from pyggml.cli.convert import convert
from pyggml.runtime.embed.encoder import is_encoder
from tests.conftest import downloaded
from tests.formats.files import edit_json, write_gguf
from tests.models.embedders import EXPECTED, FAMILIES, PUBLISHED, QUERY, TEXTS, THIRD, VARIANTS, variant

GEMMA = THIRD / "embeddinggemma"


def assert_close(got, expected, limit=1e-9):
    errors = ((got - expected) ** 2).sum(axis=-1) / (expected**2).sum(axis=-1)
    assert got.shape == expected.shape
    assert errors.max() < limit


def expected(name):
    return np.load(EXPECTED)[name]


def converted(folder, outtype="f32"):
    path = folder.parent / "converted.gguf"
    convert(str(folder), path, outtype=outtype)
    return path


def parts_of(path):
    metadata, tensors = gg.read_gguf(path)
    return dict(metadata), {name: tensor.numpy() for name, tensor in tensors.items()}


@pytest.mark.parametrize("file", ["", "model.gguf"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reference_matches_alone_and_packed(name, file):
    reference = np.load(THIRD / name / "expected.npz")
    texts = reference["texts"].tolist()
    encoder = gg.Encoder(THIRD / name / file)
    tokens = encoder.tokenize(texts)
    assert list(tokens[0].ids) == reference["tokens"].tolist()
    assert_close(encoder._states(tokens[:1]), reference["hidden"])
    assert_close(encoder._states(tokens[::-1] * 2)[-len(tokens[0].ids) :], reference["hidden"])
    assert_close(encoder.embed(texts), reference["embeddings"])
    if file:  # the folder's limit is below the longest text
        assert_close(encoder.embed(TEXTS), expected(name))
    assert is_encoder(THIRD / name / file)
    with pytest.raises(gg.ModelError, match="is an encoder"):
        gg.load(THIRD / name / file)


@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings_match_also_once_converted(tmp_path, name):
    folder = variant(name, tmp_path)
    for source in (folder, converted(folder)):
        encoder = gg.Encoder(source)
        if encoder.is_reranker:
            np.testing.assert_allclose(encoder.score(QUERY, filter(None, TEXTS)), expected(name), atol=1e-4)
        else:
            assert_close(encoder.embed(TEXTS), expected(name))
            assert_close(encoder.embed(TEXTS[3:4]), expected(name)[3:4])


@pytest.mark.parametrize("name", FAMILIES)
def test_quantizing_changes_little(tmp_path, name):
    folder = variant(name, tmp_path)
    for encoder in (gg.Encoder(folder, quantize="q8_0"), gg.Encoder(converted(folder, "q8_0"))):
        assert 0.99 < (encoder.embed(TEXTS) * expected(name)).sum(axis=1).min() < 0.999999


@pytest.mark.peer
@pytest.mark.parametrize("name", [*FAMILIES, "modernbert-older", "modernbert-listed"])
def test_llama_cpp_runs_a_converted_file_alike(tmp_path, capsys, name):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = converted(variant(name, tmp_path))
    assert "warning" not in capsys.readouterr().err
    peer = llama_cpp.Llama(str(path), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    assert_close(np.array([peer.embed(TEXTS[4], normalize=True)]), expected(name)[4:5], 1e-4)


def test_convert_warns_of_what_llama_cpp_lacks(tmp_path, capsys):
    converted(variant("nomic-bert-dynamic", tmp_path / "a"))
    assert "llama.cpp ignores rope.scaling.dynamic_factor" in capsys.readouterr().err
    folder = variant("embeddinggemma", tmp_path / "b")
    edit_json(folder / "2_Dense" / "config.json", activation_function="torch.nn.modules.activation.Tanh")
    converted(folder)
    assert "llama.cpp lacks this model's pooling or dense stages" in capsys.readouterr().err


def test_a_config_in_nomics_own_words_gives_the_same(tmp_path):
    folder = variant("nomic-bert", tmp_path)
    config = json.loads((folder / "config.json").read_bytes())
    own = {key: value for key, value in config.items() if key.startswith(("n_", "rotary_", "model_type", "activ"))}
    own |= {"rotary_scaling_factor": 2, "max_trained_positions": 120, "auto_map": {"AutoModel": "its.NomicBertModel"}}
    (folder / "config.json").write_text(json.dumps(own))
    assert_close(gg.Encoder(folder).embed(TEXTS), expected("nomic-bert-dynamic"))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("nomic-bert", {"moe_every_n_layers": 2, "activation_function": "gelu"}, "nomic-embed-text-v2-moe"),
        ("nomic-bert", {"prenorm": True}, "prenorm"),
        ("nomic-bert", {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        ("nomic-bert", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_type"),
        ("modernbert", {"hidden_activation": "mish"}, "hidden_activation"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, config, message):
    folder = variant(name, tmp_path)
    edit_json(folder / "config.json", **config)
    with pytest.raises(gg.ModelError, match=message):
        gg.Encoder(folder)


def test_ollamas_embeddinggemma_is_not_taken_for_gemma_3(tmp_path):
    metadata, arrays = parts_of(GEMMA / "model.gguf")
    left_out = ("dense_", "freq_base_swa", "causal")
    kept = {key: value for key, value in metadata.items() if not any(word in key for word in left_out)}
    metadata = {key.replace("gemma-embedding", "gemma3"): value for key, value in kept.items()}
    names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
    arrays = {names.get(name, name): array for name, array in arrays.items()}
    path = write_gguf(tmp_path / "m.gguf", metadata | {"general.architecture": "gemma3"}, arrays)
    assert_close(gg.Encoder(path).embed(TEXTS), expected("embeddinggemma"))


def test_only_a_file_that_cannot_store_prompts_gets_the_published_ones(tmp_path):
    encoder = gg.Encoder(GEMMA / "model.gguf")
    assert encoder.tokenize(["a"], prompt_name="query") == encoder.tokenize(["task: search result | query: a"])
    assert encoder.tokenize(["a"], prompt_name="document") == encoder.tokenize(["title: none | text: a"])
    assert gg.Encoder(converted(variant("embeddinggemma", tmp_path))).prompts == {}
    with pytest.raises(ValueError, match="none, so put the prefix"):
        gg.Encoder(THIRD / "nomic-bert" / "model.gguf").embed(["a"], prompt_name="query")


def test_a_token_beyond_the_embeddings_is_named(tmp_path):
    folder = variant("embeddinggemma", tmp_path)
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[*added, added[0] | {"id": 512, "content": "<extra>"}])
    with pytest.raises(ValueError, match="text 1 has '<extra>'"):
        gg.Encoder(folder).embed(["a", "a <extra>"])


def test_a_long_text_needs_no_mask_of_all_pairs():
    encoder = gg.Encoder(THIRD / "modernbert" / "model.gguf")
    encoder.embed([[5] * 4000])  # compiles
    tracemalloc.start()
    encoder.embed([[5] * 4096])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096


def test_modernberts_tokenizer_from_llama_cpp_joins_accents_and_lets_its_mask_take_spaces(tmp_path):
    metadata, arrays = parts_of(THIRD / "modernbert" / "model.gguf")
    metadata["tokenizer.ggml.pre"] = "modern-bert"
    metadata["tokenizer.ggml.tokens"][4:6] = ["[MASK]", "  "]
    metadata["tokenizer.ggml.token_type"][5] = 4  # user-defined
    encoder = gg.Encoder(write_gguf(tmp_path / "m.gguf", metadata, arrays))
    assert [list(text.ids) for text in encoder.tokenize(["    [MASK]", "  "])] == [[1, 4, 2], [1, 5, 2]]
    assert encoder.tokenize(["e\u0301"]) == encoder.tokenize(["\u00e9"])


@pytest.mark.slow
def test_a_published_modernbert_matches():
    assert_close(gg.Encoder(downloaded(PUBLISHED)).embed(TEXTS), expected("published"), 1e-8)

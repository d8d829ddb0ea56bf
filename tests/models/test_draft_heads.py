"""Draft heads against transformers' logits, and Gemma 4's assistant beside the models that it fits and does not."""

import json
import shutil

import numpy as np
import pytest
from pyggml_models.gemma4_assistant import Assistant

import pyggml as gg
from pyggml.cli.convert import convert
from pyggml.formats import StoredTensor, open_model
from pyggml.nn import Weights
from tests.formats.files import GEMMA_MTP, REFERENCE, WITH_OWN_HEAD, read_weights, write_weights
from tests.runtime.reference import assert_close, changed, expected, model

ASSISTANT = REFERENCE / GEMMA_MTP / "assistant"


def assert_drafts_match(context, name, sizes=(80,)):
    """The reference's row i is from the state at i and token i + 1, which is a trace's row i + 1."""
    with np.load(REFERENCE / name / "expected.npz") as file:
        want = file["draft_logits"].reshape(-1, 384)
    context.cache.clear()
    chunks = np.split(np.array(expected(name)[0]), np.cumsum(sizes)[:-1])
    rows = [context.trace(chunk, "draft_output")["draft_output"].reshape(-1, 384) for chunk in chunks]
    assert len(want) >= 78
    assert_close(np.concatenate(rows)[1 : len(want) + 1], want)


@pytest.mark.parametrize("file", ["model.gguf", ""], ids=["gguf", "checkpoint"])
@pytest.mark.parametrize("name", WITH_OWN_HEAD)
def test_a_file_s_own_head_matches_transformers(name, file):
    context = model(name, file).context(n_ctx=96)
    for sizes in ([80], [1, 17, 62], [1] * 80):
        assert_drafts_match(context, name, sizes)


@pytest.mark.parametrize(("file", "assistant"), [("model.gguf", "assistant.gguf"), ("", "assistant")])
def test_gemma_s_assistant_matches_transformers(file, assistant):
    llm = gg.LLM(model(GEMMA_MTP, file), draft=REFERENCE / GEMMA_MTP / assistant, n_ctx=96)
    for sizes in ([80], [1, 17, 62], [1] * 80):
        assert_drafts_match(llm.context, GEMMA_MTP, sizes)


def test_the_assistant_s_translation_equals_llama_cpps_conversion():
    ours = open_model(ASSISTANT)
    theirs = open_model(ASSISTANT.with_suffix(".gguf"))
    assert ours.settings.values == theirs.settings.values
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, want in theirs.tensors.items():
        np.testing.assert_allclose(ours.tensors[name].floats(), want.floats(), rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("model_type", ["gemma4_assistant", "gemma4_unified_assistant"])
def test_an_assistant_as_published_has_centroids_and_older_settings(tmp_path, model_type):
    folder = shutil.copytree(ASSISTANT, tmp_path / "assistant")
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"] |= {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config |= {"model_type": model_type, "use_ordered_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    shortlisting = {
        "masked_embedding.centroids.weight": np.ones((8, 32), np.float32),
        "masked_embedding.token_ordering": np.arange(384),
    }
    write_weights(folder, read_weights(folder) | shortlisting)
    llm = gg.LLM(model(GEMMA_MTP), draft=folder, n_ctx=96)
    assert_drafts_match(llm.context, GEMMA_MTP)


def test_a_converted_assistant_drafts_alike(tmp_path):
    convert(str(ASSISTANT), tmp_path / "a.gguf")
    llm = gg.LLM(model(GEMMA_MTP), draft=tmp_path / "a.gguf", n_ctx=96)
    assert_drafts_match(llm.context, GEMMA_MTP)


@pytest.mark.parametrize(("n_shared", "sources"), [(0, [2, 2, 3]), (1, [2, 2, 1]), (2, [0, 0, 1])])
def test_the_assistant_reads_the_last_blocks_that_have_keys(n_shared, sources):
    target = changed(GEMMA_MTP, {"gemma4.attention.shared_kv_layers": n_shared})
    assistant = Assistant(Weights(open_model(ASSISTANT)), target.network)
    assert [block.layout.source for block in assistant.blocks] == sources


def zeros(*shape):
    return StoredTensor.of(np.zeros(shape))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"embedding_length_out": 96}, {}, "states of 96 values, and the model's have 64"),
        ({}, {"token_embd.weight": zeros(400, 32)}, "it has 400 tokens, and the model has 384"),
        (
            {"attention.key_length_swa": 64, "attention.head_count": [2, 2, 4]},
            {"blk.0.attn_q_norm.weight": zeros(64)},
            "its window blocks have heads of 64 values, and the model's have 32",
        ),
        (
            {"attention.head_count": 3, "attention.head_count_kv": 1},
            {"blk.0.attn_q.weight": zeros(96, 32), "blk.0.attn_output.weight": zeros(32, 96)},
            "its 3 heads cannot share the model's 2 key heads",
        ),
    ],
)
def test_another_size_s_assistant_is_refused(settings, tensors, message):
    files = open_model(ASSISTANT)
    with pytest.raises(gg.ModelError, match=f"does not belong to the model: .*{message}"):
        Assistant(Weights(files.changed(settings, files.tensors | tensors)), model(GEMMA_MTP).network)


def test_the_assistant_is_refused_by_another_family():
    with pytest.raises(gg.ModelError, match="drafts only for Gemma 4"):
        gg.LLM(model("gemma3"), draft=ASSISTANT)

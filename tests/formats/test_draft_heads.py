"""Draft heads in files: kept by translation and `convert`, needed by nothing, and no part of a model's identity."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import pyggml as gg
from pyggml.cli import app
from pyggml.cli.convert import convert
from pyggml.formats import open_model
from pyggml.formats.gguf.writer import write_gguf
from pyggml.formats.mixes import MIXES
from tests.formats.files import (
    GEMMA_MTP,
    GLM_MTP,
    QWEN3_NEXT,
    QWEN_MTP,
    REFERENCE,
    WITH_OWN_HEAD,
    edit_json,
    read_weights,
    write_weights,
)
from tests.models import variants
from tests.models.test_draft_heads import assert_drafts_match
from tests.peer.test_quantize import quantized_by_llama_cpp
from tests.runtime.reference import assert_close, expected, model, nmse


def copy_of(name, parent):
    return shutil.copytree(REFERENCE / name, parent / "m", ignore=shutil.ignore_patterns("*.gguf"))


def assert_runs(source, name):
    tokens, logits = expected(name)
    assert_close(gg.load(source).context(n_ctx=96).decode(tokens, n_logits=None), logits)


def by_llama_cpp(path, tokens):
    llama_cpp = pytest.importorskip("llama_cpp")
    llama = llama_cpp.Llama(str(path), n_ctx=128, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    llama.eval(tokens)
    return llama.scores[: len(tokens)].copy()


def assert_converts_without_a_head(source, name, tmp_path):
    convert(str(source), tmp_path / "out.gguf")
    assert "nextn_predict_layers" not in open_model(tmp_path / "out.gguf").settings
    tokens, logits = expected(name)
    assert np.median(nmse(by_llama_cpp(tmp_path / "out.gguf", tokens), logits)) < 1e-4


@pytest.mark.parametrize("name", WITH_OWN_HEAD)
def test_the_settings_that_count_the_head_equal_llama_cpps(name):
    ours = open_model(REFERENCE / name).settings.values
    theirs = open_model(REFERENCE / name / "model.gguf").settings.values
    for key in ("block_count", "nextn_predict_layers", "attention.recurrent_layers", "rope.dimension_sections"):
        assert ours.get(key) == theirs.get(key)


def test_the_head_may_be_in_other_shards_and_inside_a_multimodal_model(tmp_path):
    folder = copy_of(QWEN_MTP, tmp_path)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    weights = {name.replace("model.", "model.language_model."): w for name, w in read_weights(folder).items()}
    write_weights(folder, weights, shards=3)
    assert_drafts_match(gg.load(folder).context(n_ctx=96), QWEN_MTP)


def test_a_head_s_own_embeddings_and_output_layer_are_kept(tmp_path):
    folder = copy_of(GLM_MTP, tmp_path)
    weights = read_weights(folder)
    weights["model.layers.2.embed_tokens.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.layers.2.shared_head.head.weight"] = weights["lm_head.weight"].copy()
    weights["lm_head.weight"] = -weights["lm_head.weight"]
    write_weights(folder, weights)
    convert(str(folder), tmp_path / "m.gguf")
    assert "blk.2.nextn.embed_tokens.weight" in open_model(tmp_path / "m.gguf").tensors
    assert_drafts_match(gg.load(tmp_path / "m.gguf").context(n_ctx=96), GLM_MTP)
    tokens, logits = expected(GLM_MTP)
    assert np.median(nmse(by_llama_cpp(tmp_path / "m.gguf", tokens), -logits)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
def test_a_head_with_experts_is_translated_as_the_model_s_own_blocks_are(tmp_path, family):
    folder = copy_of(QWEN3_NEXT, tmp_path) if family == "qwen3-next" else variants.checkpoint(tmp_path, family)[0]
    before = open_model(folder)
    n_layer = before.settings.size("block_count")
    width = before.settings.size("embedding_length")
    weights = read_weights(folder)
    full = next(name.split(".")[2] for name in weights if "self_attn" in name)
    own = f"model.layers.{full}."
    head = {name.replace(own, "mtp.layers.0."): w.copy() for name, w in weights.items() if name.startswith(own)}
    head["mtp.fc.weight"] = np.ones((width, 2 * width), np.float32)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = np.zeros(width, np.float32)
    write_weights(folder, weights | head)

    tensors = open_model(folder).tensors
    for name in (name for name in tensors if name.startswith(f"blk.{full}.")):
        in_head = name.replace(f"blk.{full}.", f"blk.{n_layer}.")
        np.testing.assert_array_equal(tensors[in_head].floats(), tensors[name].floats())
    convert(str(folder), tmp_path / "m.gguf")
    assert gg.load(tmp_path / "m.gguf").draft_head
    if family == "qwen3-next":  # the other's key and value heads differ in size, which llama.cpp cannot run
        tokens, logits = expected(QWEN3_NEXT)
        assert np.median(nmse(by_llama_cpp(tmp_path / "m.gguf", tokens), logits)) < 1e-4


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        (QWEN_MTP, "mtp."),
        (QWEN_MTP, "mtp.layers."),
        (QWEN_MTP, "mtp.fc."),
        (GLM_MTP, "layers.2."),
        (GLM_MTP, "layers.2.mlp.experts.3."),
        (GLM_MTP, "layers.2.self_attn.kv_b_proj."),
        (WITH_OWN_HEAD[2], "layers.3.hnorm."),
    ],
)
def test_a_checkpoint_that_lacks_its_head_runs_and_converts(tmp_path, name, dropped):
    folder = copy_of(name, tmp_path)
    write_weights(folder, {key: array for key, array in read_weights(folder).items() if dropped not in key})
    assert gg.load(folder).draft_head is None
    assert gg.load(folder).fingerprint == model(name, "").fingerprint
    assert_runs(folder, name)
    assert_converts_without_a_head(folder, name, tmp_path)


@pytest.mark.parametrize("dropped", ["", "nextn.eh_proj", "attn_output"])
@pytest.mark.parametrize("name", WITH_OWN_HEAD)
def test_a_gguf_file_that_lacks_its_head_runs_and_converts(tmp_path, name, dropped):
    files = open_model(REFERENCE / name / "model.gguf")
    start = f"blk.{model(name).n_layer}.{dropped}"
    kept = {key: stored for key, stored in files.tensors.items() if not key.startswith(start)}
    write_gguf(files.changed({}, kept), tmp_path / "in.gguf")
    assert_runs(tmp_path / "in.gguf", name)
    assert_converts_without_a_head(tmp_path / "in.gguf", name, tmp_path)


def test_a_head_in_a_type_that_cannot_be_read_is_left_out(tmp_path):
    folder = copy_of(QWEN_MTP, tmp_path)
    write_weights(folder, read_weights(folder) | {"mtp.fc.weight": np.ones((64, 128), np.int8)})
    assert_runs(folder, QWEN_MTP)


def test_only_the_first_of_several_head_layers_is_kept(tmp_path):
    folder = copy_of(GLM_MTP, tmp_path)
    weights = read_weights(folder)
    second = {name.replace("layers.2.", "layers.3."): -w for name, w in weights.items() if "layers.2." in name}
    write_weights(folder, weights | second)
    edit_json(folder / "config.json", num_nextn_predict_layers=2)
    assert_drafts_match(gg.load(folder).context(n_ctx=96), GLM_MTP)


@pytest.mark.parametrize("file", ["model.gguf", ""], ids=["gguf", "checkpoint"])
def test_an_adapter_changes_a_model_with_a_head_as_its_product_does(tmp_path, file):
    rng = np.random.default_rng(0)
    a = 0.1 * rng.standard_normal((2, 96), np.float32)
    b = 0.1 * rng.standard_normal((64, 2), np.float32)
    module = "model.layers.3.mlp.down_proj"
    factors = {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    folder = copy_of(QWEN_MTP, tmp_path)
    weights = read_weights(folder)
    write_weights(folder, weights | {f"{module}.weight": weights[f"{module}.weight"].astype(np.float32) + b @ a})

    tokens = expected(QWEN_MTP)[0]
    adapted = gg.load(REFERENCE / QWEN_MTP / file, lora=tmp_path)
    assert adapted.draft_head
    want = gg.load(folder).context(n_ctx=96).decode(tokens, n_logits=None)
    assert_close(adapted.context(n_ctx=96).decode(tokens, n_logits=None), want)


@pytest.mark.parametrize("name", WITH_OWN_HEAD)
def test_a_conversion_keeps_the_head_and_is_the_same_model(tmp_path, name):
    convert(str(REFERENCE / name), tmp_path / "m.gguf", outtype="bf16")
    converted = gg.load(tmp_path / "m.gguf")
    assert converted.fingerprint == model(name, "").fingerprint
    assert_drafts_match(converted.context(n_ctx=96), name)


@pytest.mark.parametrize("name", WITH_OWN_HEAD)
def test_a_mix_counts_the_head_among_the_blocks_as_llama_cpp_does(tmp_path, name):
    tokens, logits = expected(name)
    convert(str(REFERENCE / name), tmp_path / "ours.gguf", outtype="q4_k_m")
    assert np.median(nmse(by_llama_cpp(tmp_path / "ours.gguf", tokens), logits)) < 0.2

    convert(str(REFERENCE / name), tmp_path / "f16.gguf")
    theirs = quantized_by_llama_cpp(tmp_path / "f16.gguf", MIXES["Q4_K_M"])
    ours = gg.read_gguf(tmp_path / "ours.gguf").tensors
    assert {key: t.type for key, t in ours.items()} == {key: t.type for key, t in theirs.items()}


@pytest.mark.parametrize(("state", "file", "quantize"), [("head", "model.gguf", None), ("head-mix", "", "q4_k_m")])
def test_a_state_of_version_2_opens_in_a_model_with_a_head(state, file, quantize):
    path = REFERENCE.parent / f"state-v2-{state}.safetensors"
    tokens = expected(GLM_MTP)[0]
    loaded = gg.load(REFERENCE / GLM_MTP / file, quantize=quantize)
    context = loaded.context(n_ctx=32)
    assert context.restore(path) == "the first six tokens"
    fresh = loaded.context(n_ctx=32).decode(tokens[:8], n_logits=2)
    assert nmse(context.decode(tokens[6:8], n_logits=2), fresh).max() < (1e-2 if quantize else 1e-4)
    with pytest.raises(gg.ModelError, match="another model"):
        gg.load(REFERENCE / GLM_MTP, quantize="q8_0").context(n_ctx=32).restore(path)


@pytest.mark.parametrize(
    ("source", "line"),
    [(QWEN_MTP, "draft head  yes"), (f"{GEMMA_MTP}/assistant.gguf", "as -md"), (f"{GEMMA_MTP}/assistant", "as -md")],
)
def test_inspect_tells_of_a_head(source, line):
    shown = CliRunner().invoke(app, ["inspect", str(REFERENCE / source)]).stdout
    assert line in shown
    assert "cannot run" not in shown

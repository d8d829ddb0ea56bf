"""LoRA adapters, against PEFT's logits."""

import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy

import pyggml as gg
from pyggml.formats import open_model
from pyggml.formats.gguf.writer import write_gguf as write_model
from tests.formats.files import REFERENCE, edit_json, write_gguf
from tests.models import variants
from tests.runtime.reference import EXACT, assert_close, changed, expected, nmse

BASE, PEFT = REFERENCE / "llama", REFERENCE / "lora-llama"


def logits_of(model, tokens):
    return model.context(n_ctx=96).decode(tokens, n_logits=None)


def peft_copy(parent, weights=None, **changes):
    folder = shutil.copytree(PEFT, parent / "adapter", ignore=shutil.ignore_patterns("*.gguf"))
    edit_json(folder / "adapter_config.json", **changes)
    if weights is not None:
        safetensors.numpy.save_file(weights, folder / "adapter_model.safetensors")
    return folder


def peft_weights():
    return safetensors.numpy.load_file(PEFT / "adapter_model.safetensors")


@pytest.mark.parametrize("adapter", ["", "adapter.gguf"], ids=["peft", "gguf adapter"])
@pytest.mark.parametrize("base", ["", "model.gguf"], ids=["checkpoint", "gguf"])
@pytest.mark.parametrize("repack", [True, False], ids=["merged", "apart"])
def test_any_adapter_goes_on_any_base(base, adapter, repack):
    tokens, logits = expected("lora-llama")
    assert_close(logits_of(gg.load(BASE / base, lora=PEFT / adapter, repack=repack), tokens), logits)


@pytest.mark.parametrize("on_load", [True, False])
def test_a_quantized_base_stays_quantized_and_a_pickle_keeps_the_adapter(tmp_path, on_load):
    write_model(open_model(BASE, quantize="q8_0"), tmp_path / "q8.gguf")
    model = gg.load(BASE, quantize="q8_0", lora=PEFT) if on_load else gg.load(tmp_path / "q8.gguf", lora=PEFT)
    model = pickle.loads(pickle.dumps(model))
    tokens, logits = expected("lora-llama")
    assert model.network.blocks[0].attention.attn_q.weight.type is gg.Q8_0
    assert np.median(nmse(logits_of(model, tokens), logits)) < 5e-3


@pytest.mark.parametrize("quantize", ["q4_0", "q4_k_m"])
def test_below_eight_bits_an_adapter_meets_the_weights_that_it_would_be_trained_beside(tmp_path, quantize):
    write_model(open_model(BASE, quantize=quantize), tmp_path / "rounded.gguf")
    tokens, _ = expected("lora-llama")
    got = logits_of(gg.load(BASE, quantize=quantize, lora=PEFT), tokens)
    np.testing.assert_array_equal(got, logits_of(gg.load(tmp_path / "rounded.gguf", lora=PEFT), tokens))


def test_a_state_that_was_saved_with_the_adapter_merged_into_four_bits_is_still_the_models():
    saved = "0e99b91146e7664d8077e1a88782d5564123a53fb9310c5f6572debf27a55f48"  # by the release that wrote version 2
    assert gg.load(BASE, quantize="q4_0", lora=PEFT).has_fingerprint(saved)
    assert not gg.load(BASE, quantize="q4_0").has_fingerprint(saved)


@pytest.mark.parametrize("name", variants.ADAPTERS)
def test_options_and_families_match_peft_on_a_gguf_base(tmp_path, name):
    files = open_model(variants.checkpoint(tmp_path, variants.ADAPTERS[name][0])[0])
    base = write_gguf(tmp_path / "base.gguf", files.metadata, {k: t.floats() for k, t in files.tensors.items()})
    adapter, logits = variants.adapter(tmp_path, name)
    context = gg.load(base, lora=adapter, repack=False).context(n_ctx=64, **EXACT)  # which keeps the factors apart
    assert nmse(context.decode(variants.TOKENS, n_logits=5), logits[-5:]).max() < 1e-7


@pytest.mark.parametrize("repack", [True, False], ids=["merged", "apart"])
def test_each_expert_has_its_own_factors(tmp_path, repack):
    base = open_model(REFERENCE / "mixtral" / "model.gguf").tensors
    weights, merged = {}, {}
    for module, name in (("w1", "gate"), ("w2", "down")):
        matrices = base[name := f"blk.1.ffn_{name}_exps.weight"].floats()
        for i, matrix in enumerate(matrices):
            key = f"base_model.model.model.layers.1.block_sparse_moe.experts.{i}.{module}.lora_%s.weight"
            a = weights[key % "A"] = variants.values(key % "A", (4, matrix.shape[1]))
            b = weights[key % "B"] = variants.values(key % "B", (matrix.shape[0], 4))
            matrix += 10 / 4 * b @ a
        merged[name] = gg.nn.StoredTensor.of(matrices)
    adapted = gg.load(
        REFERENCE / "mixtral", lora=peft_copy(tmp_path, weights, target_modules=["w1", "w2"]), repack=repack
    )
    tokens, _ = expected("mixtral")
    assert_close(logits_of(adapted, tokens), logits_of(changed("mixtral", tensors=merged), tokens))


def test_a_gguf_adapter_holds_the_embeddings_factors_transposed(tmp_path):
    base, _ = variants.checkpoint(tmp_path, "gemma3")
    folder, logits = variants.adapter(tmp_path, "tied-embeddings")
    arrays = {}
    for key, array in safetensors.numpy.load_file(folder / "adapter_model.safetensors").items():
        name = "token_embd" if "embed" in key else f"blk.{key.split('.')[4]}.attn_v"
        is_a = key.removesuffix(".weight").endswith("A")
        arrays[f"{name}.weight.lora_{'ba'[is_a]}"] = array.T.copy() if is_a and "embed" in key else array
    metadata = {"general.architecture": "gemma3", "general.type": "adapter", "adapter.lora.alpha": 6.0}
    model = gg.load(base, lora=write_gguf(tmp_path / "adapter.gguf", metadata, arrays))
    assert_close(logits_of(model, variants.TOKENS), logits)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"target_modules": ["self_attn.q_proj", "proj"]}, {"blk.0.attn_q", "blk.1.attn_q"}),
        ({"target_modules": r".*\.0\..*[kv]_proj", "exclude_modules": ["v_proj"]}, {"blk.0.attn_k"}),
        ({"target_modules": ["up_proj"], "layers_to_transform": 0}, {"blk.0.ffn_up"}),
    ],
)
def test_only_the_modules_that_the_config_names_are_adapted(tmp_path, change, kept):
    files = open_model(BASE, lora=peft_copy(tmp_path, **change))
    assert {name.partition(".weight")[0] for name in files.tensors if ".lora_" in name} == kept


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"target_parameters": ["experts.down_proj"]},
        {"trainable_token_indices": [3]},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"rank_pattern": {"q_proj": 8}},
        {"alpha_pattern": {"(": 8}},
    ],
    ids=json.dumps,
)
def test_what_is_not_implemented_or_wrong_is_refused_by_name(tmp_path, change):
    with pytest.raises(gg.ModelError, match=next(iter(change))):
        gg.load(BASE, lora=peft_copy(tmp_path, **change))


@pytest.mark.parametrize(
    ("base", "adapter"),
    [("qwen2", ""), ("qwen2", "adapter.gguf"), ("mixtral", ""), ("mixtral/model.gguf", "adapter.gguf"), ("phi3", "")],
)
def test_an_adapter_for_another_model_does_not_fit(base, adapter):
    with pytest.raises(gg.ModelError, match="does not fit"):
        gg.load(REFERENCE / base, lora=PEFT / adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k.replace("layers.1.", "layers.2."): v for k, v in w.items()}, "blk.2.*which the model lacks"),
        (lambda w: dict(list(w.items())[1:]), "only one of the two factors"),
        (lambda w: {k: v * np.nan for k, v in w.items()}, "not finite"),
        (lambda w: w | {"base_model.model.lm_head.weight": np.ones((390, 64), np.float32)}, "replaces output.weight"),
    ],
)
def test_wrong_weights_are_refused(tmp_path, edit, message):
    with pytest.raises(gg.ModelError, match=message):
        gg.load(BASE, lora=peft_copy(tmp_path, edit(peft_weights())))


def test_a_model_and_an_adapter_are_not_taken_for_each_other():
    with pytest.raises(gg.ModelError, match="not a LoRA adapter"):
        gg.load(BASE, lora=BASE / "model.gguf")
    with pytest.raises(gg.ModelError, match="lora="):
        gg.load(PEFT / "adapter.gguf")


def test_a_state_restores_only_under_its_own_adapter(tmp_path):
    context = gg.load(BASE, lora=PEFT).context(n_ctx=32)
    context.decode([5, 6, 7])
    context.save(tmp_path / "state")
    gg.load(BASE, lora=PEFT).context(n_ctx=32).restore(tmp_path / "state")

    weights = peft_weights()
    weights["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][40, 1] += 0.01
    for other in (None, peft_copy(tmp_path / "a", lora_alpha=11), peft_copy(tmp_path / "b", weights)):
        with pytest.raises(gg.ModelError, match="model"):
            gg.load(BASE, lora=other).context(n_ctx=32).restore(tmp_path / "state")

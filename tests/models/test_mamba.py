"""Granite and Nemotron-H, in what their reference files and variants do not show."""

import json
import shutil

import numpy as np
import pytest

import pyggml as gg
from pyggml.cli.convert import convert
from pyggml.formats import open_model
from tests.formats.files import GRANITE_HYBRID, NEMOTRON_H, REFERENCE, THIRD_SET, edit_json, read_weights, write_weights
from tests.models import variants
from tests.runtime.reference import EXACT, assert_close, assert_greedy, changed, expected, model, nmse, random_tokens

each_family = pytest.mark.parametrize(
    "name", [THIRD_SET + "granite", GRANITE_HYBRID, THIRD_SET + "nemotron-h", NEMOTRON_H]
)

# llama.cpp has no biases on a Mamba layer's projections, nor both kinds of feed-forward layer in one model.
ARCHITECTURES = {
    "granite-biases": "granite",
    "granite-moe": "granitemoe",
    "granite-moe-shared": "granitemoe",
    "granite-4-plain": "granite",
    "granite-hybrid-dense": "granitehybrid",
    "nemotron-h-latent": "nemotron_h_moe",
}


def copy_of(name, parent, **changes):
    folder = shutil.copytree(REFERENCE / name, parent / "model", ignore=shutil.ignore_patterns("*.gguf"))
    edit_json(folder / "config.json", **changes)
    return folder


def assert_matches(loaded, name):
    tokens, logits = expected(name)
    assert_close(loaded.context(n_ctx=96).decode(tokens, n_logits=None), logits)


@each_family
@pytest.mark.parametrize("file", ["model.gguf", ""], ids=["gguf", "checkpoint"])
def test_token_by_token(name, file):
    tokens, logits = expected(name)
    context = model(name, file).context(n_ctx=96)
    assert_close(np.concatenate([context.decode([token]) for token in tokens]), logits)


@each_family
def test_quantizing_stays_near_and_spares_the_small_weights(name):
    tokens, logits = expected(name)
    loaded = gg.load(REFERENCE / name, quantize="q8_0")
    assert 1e-5 < np.median(nmse(loaded.context(n_ctx=96).decode(tokens, n_logits=None), logits)) < 1e-2
    for key, stored in open_model(REFERENCE / name, quantize="q8_0").tensors.items():
        if ".ssm_" in key:
            assert stored.type is (gg.Q8_0 if key.endswith(("in.weight", "out.weight")) else gg.F32)


@each_family
def test_a_second_turn_reuses_the_first(name, passes):
    llm = gg.LLM(model(name), draft=False, **EXACT)
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}
    prompt = random_tokens(50, 0)
    prompt += llm.generate(prompt, **options).token_ids + random_tokens(5, 1)
    passes.clear()
    answer = llm.generate(prompt, **options).token_ids
    assert sum(map(sum, passes)) < 15
    assert_greedy(name, prompt, answer)


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_llama_cpp_runs_a_converted_variant(tmp_path, name):
    llama_cpp = pytest.importorskip("llama_cpp")
    folder, logits = variants.checkpoint(tmp_path, name)
    convert(str(folder), tmp_path / "m.gguf")
    assert open_model(tmp_path / "m.gguf").metadata["general.architecture"] == ARCHITECTURES[name]
    llama = llama_cpp.Llama(str(tmp_path / "m.gguf"), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    llama.eval(variants.TOKENS)
    ours = gg.load(tmp_path / "m.gguf").context(n_ctx=64).decode(variants.TOKENS, n_logits=None)
    assert np.median(nmse(llama.scores[: len(logits)], logits)) < 1e-4
    assert np.median(nmse(ours, logits)) < 1e-4


@pytest.mark.parametrize("name", ["mamba", "gate-and-values"])
def test_a_quantized_gguf_file_takes_an_adapter_for_the_checkpoints_fused_matrix(tmp_path, name):
    base, plain = variants.checkpoint(tmp_path, variants.ADAPTERS[name][0])
    adapter, logits = variants.adapter(tmp_path, name)
    convert(str(base), tmp_path / "m.gguf", outtype="q8_0")
    got = gg.load(tmp_path / "m.gguf", lora=adapter).context(n_ctx=64).decode(variants.TOKENS, n_logits=None)
    assert np.median(nmse(got, logits)) < np.median(nmse(plain, logits)) / 50


def test_nemotrons_first_configs_have_their_own_spellings(tmp_path):
    old = {"head_dim": None, "attention_head_dim": 32, "time_step_limit": [0.0, float("inf")], "rms_norm_eps": 0.5}
    assert_matches(gg.load(copy_of(NEMOTRON_H, tmp_path, **old)), NEMOTRON_H)


def test_a_checkpoint_may_be_as_transformers_holds_it_and_have_a_draft_head(tmp_path):
    kinds = ["linear_attention", "moe", "linear_attention", "full_attention", "moe"]
    folder = copy_of(NEMOTRON_H, tmp_path, time_step_limit=[0.0, {"__float__": "Infinity"}], num_nextn_predict_layers=1)
    config = json.loads((folder / "config.json").read_text()) | {"layers_block_type": kinds}
    del config["hybrid_override_pattern"], config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    weights = {key.replace("backbone.", "model."): value for key, value in read_weights(folder).items()}
    for experts in ("model.layers.1.mixer.experts", "model.layers.4.mixer.experts"):
        for part in ("up_proj", "down_proj"):
            weights[f"{experts}.{part}"] = np.stack([weights.pop(f"{experts}.{i}.{part}.weight") for i in range(8)])
    write_weights(folder, weights | {"mtp.layers.0.eh_proj.weight": np.ones((64, 128), np.float32)})
    assert_matches(gg.load(folder), NEMOTRON_H)


def test_a_files_draft_block_is_passed_over():
    keys = {
        "block_count": 6,
        "nextn_predict_layers": 1,
        "feed_forward_length": [0, 32, 0, 0, 32, 32],
        "attention.head_count_kv": [0, 0, 0, 2, 0, 2],
    }
    tensors = open_model(REFERENCE / NEMOTRON_H / "model.gguf").tensors
    head = {"blk.5.nextn.enorm.weight": tensors["output_norm.weight"]}
    assert_matches(changed(NEMOTRON_H, {f"nemotron_h_moe.{key}": keys[key] for key in keys}, head), NEMOTRON_H)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (GRANITE_HYBRID, {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        (GRANITE_HYBRID, {"position_embedding_type": "alibi"}, "position_embedding_type"),
        (GRANITE_HYBRID, {"layer_types": ["mamba"]}, "layer_types should hold attention or mamba"),
        (GRANITE_HYBRID, {"mamba_n_groups": 3}, "cannot form 3 groups"),
        (NEMOTRON_H, {"hybrid_override_pattern": "MEX*E"}, "hybrid_override_pattern should hold M or"),
        (NEMOTRON_H, {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(tmp_path, name, changes, message):
    with pytest.raises(gg.ModelError, match=message):
        gg.load(copy_of(name, tmp_path, **changes))


def test_the_traced_state_decays_and_gains_one_outer_product_a_token():
    traced = model(NEMOTRON_H).context().trace(expected(NEMOTRON_H)[0][:4], "ssm_state-0", "ssm_dt-0")
    states = traced["ssm_state-0"]
    assert states.shape == (4, 6, 32, 32)
    rates = open_model(REFERENCE / NEMOTRON_H / "model.gguf").tensors["blk.0.ssm_a"].floats().ravel()
    decays = np.exp(traced["ssm_dt-0"][1:] * rates)
    sizes = np.linalg.svd(states[1:] - states[:-1] * decays[..., None, None], compute_uv=False)
    assert (sizes[..., 1] < 1e-3 * sizes[..., 0]).all()

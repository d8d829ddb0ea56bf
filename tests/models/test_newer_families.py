"""GLM-4.5, Qwen3-Next, LFM2-MoE, LFM3 and Olmo 3, in the layouts that their reference files do not have."""

import re
import shutil

import numpy as np
import pytest

import pyggml as gg
from pyggml.formats import open_model
from pyggml.formats.families import ignored_by_llama_cpp
from tests.formats.files import NEWER_MODELS, QWEN3_NEXT, REFERENCE, THIRD_SET, read_weights, write_gguf, write_weights
from tests.models import variants
from tests.runtime.reference import EXACT, assert_close, assert_greedy, changed, expected, model, nmse, random_tokens


def assert_matches(loaded, name):
    tokens, logits = expected(name)
    assert_close(loaded.context(n_ctx=96).decode(tokens, n_logits=None), logits)


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_token_by_token(name):
    tokens, logits = expected(name)
    context = model(name).context(n_ctx=96)
    assert_close(np.concatenate([context.decode([token]) for token in tokens]), logits)


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_quantizing_at_load_stays_near(name):
    tokens, logits = expected(name)
    context = gg.load(REFERENCE / name, quantize="q8_0").context(n_ctx=96)
    limit = 5e-2 if name == QWEN3_NEXT else 1e-2  # these weights are as sensitive in llama.cpp, which gets 5.1e-2
    assert 1e-5 < np.median(nmse(context.decode(tokens, n_logits=None), logits)) < limit


@pytest.mark.parametrize("name", NEWER_MODELS)
def test_a_second_turn_reuses_the_first(name, passes):
    llm = gg.LLM(model(name), draft=False, **EXACT)
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}
    prompt = random_tokens(50, 0)
    prompt += llm.generate(prompt, **options).token_ids + random_tokens(5, 1)
    passes.clear()
    answer = llm.generate(prompt, **options).token_ids
    assert sum(map(sum, passes)) < 15
    assert_greedy(name, prompt, answer)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("glm4-moe", ("gate_proj", "up_proj", "down_proj")),
        ("qwen3-next", ("gate_proj", "up_proj", "down_proj")),
        ("lfm2-moe", ("w1", "w3", "w2")),
    ],
)
def test_a_checkpoint_may_stack_its_experts(tmp_path, name, parts):
    folder = shutil.copytree(REFERENCE / THIRD_SET / name, tmp_path / name, ignore=shutil.ignore_patterns("*.gguf"))
    weights = read_weights(folder)
    layers = {match[0] for key in weights if (match := re.match(r".*\.experts\.", key))}
    assert layers
    for layer in layers:
        gate, up, down = (np.stack([weights.pop(f"{layer}{i}.{part}.weight") for i in range(6)]) for part in parts)
        weights[f"{layer}gate_up_proj"] = np.concatenate([gate, up], axis=1)
        weights[f"{layer}down_proj"] = down
    write_weights(folder, weights)
    assert_matches(gg.load(folder), THIRD_SET + name)


def test_the_first_qwen3_next_files_hold_the_checkpoints_fused_matrix(tmp_path):
    files = open_model(REFERENCE / QWEN3_NEXT / "model.gguf")
    weights = read_weights(REFERENCE / QWEN3_NEXT)
    arrays = {name: stored.floats() for name, stored in files.tensors.items()}
    for i in range(3):
        del arrays[f"blk.{i}.attn_qkv.weight"], arrays[f"blk.{i}.attn_gate.weight"]
        fused = weights[f"model.layers.{i}.linear_attn.in_proj_qkvz.weight"]
        arrays[f"blk.{i}.ssm_in.weight"] = fused.astype(np.float32)
    later = ("tokenizer", "recurrent_layers", "full_attention_interval")
    metadata = {key: value for key, value in files.metadata.items() if not any(word in key for word in later)}
    assert_matches(gg.load(write_gguf(tmp_path / "old.gguf", metadata, arrays)), QWEN3_NEXT)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("glm4-moe", ["glm4moe.expert_gating_func", "glm4moe.expert_group_count", "glm4moe.expert_group_used_count"]),
        ("olmo3", ["olmo2.rope.freq_base_swa", "olmo2.attention.sliding_window_pattern"]),
    ],
)
def test_older_files_lack_some_keys(name, keys):
    assert_matches(changed(THIRD_SET + name, dict.fromkeys(keys)), THIRD_SET + name)


def test_a_tied_olmo_gets_the_output_layer_that_llama_cpp_needs(tmp_path):
    tensors = open_model(variants.checkpoint(tmp_path, "olmo2")[0]).tensors
    np.testing.assert_array_equal(tensors["output.weight"].floats(), tensors["token_embd.weight"].floats())


def test_llama_cpp_is_known_to_have_one_base_for_all_of_olmos_layers(tmp_path):
    two_bases = open_model(variants.checkpoint(tmp_path, "olmo3-two-ropes")[0])
    assert ignored_by_llama_cpp(two_bases.metadata) == ["rope.freq_base_swa"]
    assert not ignored_by_llama_cpp(open_model(REFERENCE / THIRD_SET / "olmo3").metadata)

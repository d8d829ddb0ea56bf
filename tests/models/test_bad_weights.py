"""Weights and settings that do not fit together are refused when the model loads."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyggml as gg
from pyggml.formats import StoredTensor, open_model
from tests.formats.files import REFERENCE
from tests.models.changes import assert_changed_only_as_the_keys_allow
from tests.runtime.reference import assert_close, changed, expected, model, weight


def unread(type, *ne):
    return StoredTensor(type, ne, lambda: pytest.fail("a weight was read"))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.1.attn_k.weight": None}, "blk.1.attn_k.weight is missing"),
        ({"token_embd.weight": None}, "token_embd.weight is missing"),
        ({"blk.0.ffn_up.weight": unread(gg.F16, 64, 95)}, r"ffn_up.weight has sizes \[64, 95\].* \[64, 96\]"),
        ({"output.weight": unread(gg.F16, 64, 383)}, "output.weight has sizes"),
        ({"blk.0.attn_q.bias": unread(gg.F32, 64)}, "attn_q.bias has sizes"),
        ({"blk.0.attn_q.weight": unread(gg.I32, 64, 128)}, "of type I32"),
        ({"blk.0.attn_sinks.weight": unread(gg.F32, 4)}, "no use for 1 of the weights.*attn_sinks"),
    ],
)
def test_wrong_weights_are_named(tensors, message):
    with pytest.raises(gg.ModelError, match=message):
        changed("llama", tensors=tensors)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("llama", "general.architecture", "mamba", "the architecture 'mamba', which is not supported; docs/adding"),
        ("llama", "llama.block_count", 1, "no use for 9 of the weights"),
        ("llama", "llama.block_count", 2**31 - 1, "blk.2.attn_q.weight is missing"),
        ("llama", "llama.attention.head_count_kv", 3, "4 heads cannot share 3"),
        ("llama", "llama.attention.head_count", [4, 4, 4], "3 entries for 2 blocks"),
        ("llama", "llama.embedding_length", None, "embedding_length is missing"),
        ("llama", "llama.vocab_size", 385, "token_embd.weight has sizes"),
        ("llama", "llama.rope.dimension_count", 34, "fit in a head of 32"),
        ("llama", "llama.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("llama", "llama.attention.causal", False, "causal = False is not supported"),
        ("llama", "llama.final_logit_softcapping", 30.0, "final_logit_softcapping = 30.0 is not supported"),
        ("llama", "llama.expert_count", 8, "expert_used_count is missing"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 7, "block 1 no earlier block"),
        ("qwen3.5", "qwen35.ssm.group_count", 3, "cannot share 3 key heads"),
        ("phi3", "phi3.attention.head_count_kv", 1, r"attn_qkv.weight is F16 \[64, 192\].* 128 rows"),
        ("gemma3", "gemma3.attention.sliding_window_pattern", [True], "1 entries for 7 blocks"),
        ("deepseek-v3", "deepseek2.expert_used_count", 5, "cannot pick 5 of 8"),
        ("deepseek-v3", "deepseek2.expert_gating_func", 4, "expert_gating_func = 4"),
        ("deepseek-v3", "deepseek2.attention.temperature_scale", 0.1, "temperature_scale"),
    ],
)
def test_wrong_settings_are_named(name, key, value, message):
    with pytest.raises(gg.ModelError, match=message):
        changed(name, {key: value})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3", "deepseek-v3", "qwen3.5", "gemma4"])
@given(data=st.data())
def test_any_changed_setting_is_refused_or_changes_only_what_it_governs(name, data):
    keys = [key for key in model(name).metadata if not key.startswith(("general", "tokenizer"))]
    odd = st.sampled_from([None, -1, 2**31 - 1, 2**40, 0.5, 1e-40, 1e37, float("nan"), True, "x", [1]])
    key = data.draw(st.sampled_from(keys))
    value = data.draw(odd | st.integers(0, 70))
    try:
        loaded = changed(name, {key: value})
    except gg.ModelError:
        return
    assert_changed_only_as_the_keys_allow(loaded, name, [key])


@pytest.mark.parametrize(
    ("key", "value"), [("logit_scale", 1.0), ("final_logit_softcapping", 0.0), ("attention.causal", True), ("new", 7)]
)
def test_a_neutral_or_unknown_setting_changes_nothing(key, value):
    tokens, logits = expected("llama")
    assert_close(changed("llama", {f"llama.{key}": value}).context().decode(tokens, n_logits=None), logits)


@pytest.mark.parametrize("epsilon", [0.0, 0.5, 70.0])
def test_another_epsilon_normalizes_as_numpy_does(epsilon):
    loaded = changed("llama", {"llama.attention.layer_norm_rms_epsilon": epsilon})
    x = weight("llama", "token_embd.weight")[[5, 6]]
    want = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + epsilon) * weight("llama", "blk.0.attn_norm.weight")
    np.testing.assert_allclose(loaded.context().trace([5, 6], "attn_norm-0")["attn_norm-0"], want, rtol=1e-4)


@pytest.mark.parametrize("cap", [0.5, 3.0])
def test_another_softcap_caps_the_logits_of_transformers(cap):
    tokens, logits = expected("gemma3")  # which has none
    got = changed("gemma3", {"gemma3.final_logit_softcapping": cap}).context().decode(tokens, n_logits=None)
    assert_close(got, cap * np.tanh(logits / cap))


@pytest.mark.parametrize(("n_used", "scale"), [(1, 0.5), (3, 7.0)])
def test_other_routing_picks_and_weighs_the_experts_as_numpy_does(n_used, scale):
    settings = {"expert_used_count": n_used, "expert_weights_scale": scale, "expert_group_count": 1}
    loaded = changed("deepseek-v3", {f"deepseek2.{key}": value for key, value in settings.items()})
    names = ("ffn_moe_logits-1", "ffn_moe_topk-1", "ffn_moe_weights-1")
    traced = loaded.context().trace([5, 6, 7], *names)
    logits, chosen, shares = (traced[name].reshape(3, -1) for name in names)

    scores = 1 / (1 + np.exp(-logits))
    best = np.argsort(-(scores + weight("deepseek-v3", "blk.1.exp_probs_b.bias")))[:, :n_used]
    np.testing.assert_array_equal(np.sort(chosen), np.sort(best))
    picked = np.take_along_axis(scores, chosen, axis=1)
    np.testing.assert_allclose(shares, scale * picked / picked.sum(axis=1, keepdims=True), rtol=1e-4)


def test_loading_reads_no_weight():
    files = open_model(REFERENCE / "deepseek-v3" / "model.gguf")
    tensors = {name: unread(stored.type, *stored.ne) for name, stored in files.tensors.items()}
    assert gg.Model(dataclasses.replace(files, tensors=tensors)).context(n_ctx=4096).cache.k_bytes == 3 * 4096 * 96 * 2

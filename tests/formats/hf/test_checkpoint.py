import json

import gguf
import numpy as np
import pytest

from pyggml import Encoder, ModelError, load
from pyggml.formats import open_model
from tests.formats.files import MODELS, MORE_MODELS, REFERENCE, checkpoint_copy, read_weights, write_gguf, write_weights


def assert_same_model(got, want):
    assert got.metadata | {"general.name": ""} == want.metadata | {"general.name": ""}
    assert got.tensors.keys() == want.tensors.keys()
    for name, tensor in want.tensors.items():
        np.testing.assert_array_equal(got.tensors[name].floats(), tensor.floats(), name)


@pytest.mark.parametrize("model", MODELS)
def test_translation_equals_llama_cpps_conversion(model):
    files, converted = open_model(REFERENCE / model), gguf.GGUFReader(REFERENCE / model / "model.gguf")
    assert files.tensors.keys() == {tensor.name for tensor in converted.tensors}
    for want in converted.tensors:
        got = files.tensors[want.name]
        assert got.ne == tuple(want.shape)
        assert (got.type.name == "F32") == (want.tensor_type.name == "F32")
        np.testing.assert_allclose(got.floats(), want.data, rtol=1e-6, atol=1e-7, err_msg=want.name)
    architecture = files.metadata["general.architecture"]
    wanted = {key: field.contents() for key, field in converted.fields.items() if key.startswith(architecture)}
    assert len(wanted) >= 8
    assert {key: files.metadata.get(key) for key in wanted} == wanted


@pytest.mark.parametrize("model", MORE_MODELS)
def test_weights_equal_llama_cpps_conversion_but_for_stacking(model):
    ours = {name: tensor.floats() for name, tensor in open_model(REFERENCE / model).tensors.items()}
    stacks = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    converted = gguf.GGUFReader(REFERENCE / model / "model.gguf")
    for want in converted.tensors:
        module = want.name.split(".")[-2]
        got = np.concatenate([ours.pop(want.name.replace(module, part)) for part in stacks.get(module, [module])])
        values = gguf.dequantize(want.data, want.tensor_type)
        np.testing.assert_allclose(got, values, rtol=1e-6, atol=1e-7, err_msg=want.name)
    assert not ours


@pytest.mark.parametrize("type", [np.float32, "bfloat16"])
@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_output_layer_is_dropped_only_if_it_equals_the_embeddings(tmp_path, type, change):
    folder = checkpoint_copy(tmp_path, "qwen2")
    weights = read_weights(folder)
    head = weights["model.embed_tokens.weight"].astype(type)
    head[-1, -1] += change
    write_weights(folder, weights | {"lm_head.weight": head})
    assert ("output.weight" in open_model(folder).tensors) == change


def test_tied_embeddings_may_be_saved_as_the_output_layer(tmp_path):
    folder = checkpoint_copy(tmp_path, "qwen2")
    write_weights(folder, {k.replace("model.embed_tokens", "lm_head"): v for k, v in read_weights(folder).items()})
    assert_same_model(open_model(folder), open_model(REFERENCE / "qwen2"))


def test_gemma_states_its_attention_scale():
    assert open_model(REFERENCE / "gemma2-27b-rule").metadata["gemma2.attention.scale"] == 0.25


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("model", ["llama", "deepseek-v3"])
def test_older_spelling_of_rope_settings(tmp_path, model, key):
    rope = json.loads((REFERENCE / model / "config.json").read_text())["rope_parameters"]
    rope[key] = rope.pop("rope_type")
    old = checkpoint_copy(tmp_path, model, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert_same_model(open_model(old), open_model(REFERENCE / model))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3_with_a_vision_tower_and_defaults_left_out(tmp_path, prefix):
    folder = checkpoint_copy(tmp_path, "gemma3")
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "rms_norm_eps", "tie_word_embeddings", "hidden_activation"):
        del config[key]
    config["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    weights = {name.replace("model.", prefix): array for name, array in read_weights(folder).items()}
    weights["vision_tower.vision_model.embeddings.patch_embedding.weight"] = np.ones((2, 3, 4, 4), np.float32)
    weights["multi_modal_projector.mm_input_projection_weight"] = np.ones((2, 2), np.float32)
    write_weights(folder, weights)
    assert_same_model(open_model(folder), open_model(REFERENCE / "gemma3"))


def test_sharded_weights(tmp_path):
    folder = checkpoint_copy(tmp_path, "deepseek-v3")
    write_weights(folder, read_weights(folder), shards=3)
    assert_same_model(open_model(folder), open_model(REFERENCE / "deepseek-v3"))
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ModelError, match=r"00002-of-00003\.safetensors is missing"):
        open_model(folder)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder = checkpoint_copy(tmp_path, "llama")
    (folder / "model.safetensors").rename(tmp_path / "elsewhere")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere"}}')
    with pytest.raises(ModelError, match="same folder"):
        open_model(folder)


def test_old_deepseek_gguf_is_given_the_v_less_layout(tmp_path):
    new = open_model(REFERENCE / "deepseek-v3/model.gguf")
    arrays = {name: tensor.floats() for name, tensor in new.tensors.items() if "_b.w" not in name or "q_b" in name}
    for name, array in read_weights(REFERENCE / "deepseek-v3").items():
        if "kv_b_proj" in name:
            arrays[f"blk.{name.split('.')[2]}.attn_kv_b.weight"] = array.astype(np.float16)
    metadata = {key: value for key, value in new.metadata.items() if not key.endswith("_mla")}
    metadata |= {f"deepseek2.attention.{k}": v for k, v in (("head_count_kv", 4), ("key_length", 64))}
    metadata["deepseek2.attention.value_length"] = 32
    assert_same_model(open_model(write_gguf(tmp_path / "old.gguf", metadata, arrays)), new)


def test_sampling_defaults_become_metadata(tmp_path):
    folder = checkpoint_copy(tmp_path, "qwen2")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}')
    sampling = {k.split(".")[-1]: v for k, v in open_model(folder).metadata.items() if ".sampling." in k}
    assert sampling == {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25}


def test_suppressed_tokens_are_kept_for_gguf(tmp_path):
    folder = checkpoint_copy(tmp_path, "llama")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7, 9]}')
    assert open_model(folder).metadata["tokenizer.ggml.suppress_tokens"] == [7, 9]
    (folder / "generation_config.json").write_text('{"suppress_tokens": ["<image|>"]}')
    with pytest.raises(ModelError, match="suppress_tokens should hold token ids"):
        open_model(folder)


def test_mistral_keeps_its_window(tmp_path):
    files = open_model(checkpoint_copy(tmp_path, "llama", model_type="mistral", sliding_window=16))
    assert files.metadata["llama.attention.sliding_window"] == 16


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("llama", {"model_type": "mamba"}, "a checkpoint of the type 'mamba', which is not supported; docs/"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"num_hidden_layers": 1}, "num_hidden_layers is 1"),
        ("llama", {"num_key_value_heads": 4}, "not 4 heads"),
        ("llama", {"vocab_size": 500}, "384 rows"),
        ("llama", {"hidden_size": "64"}, "hidden_size should be of type int"),
        ("llama", {"num_attention_heads": 0}, "above zero"),
        ("llama", {"rms_norm_eps": float("nan")}, "out of range"),
        ("llama", {"model_type": "mistral", "sliding_window": 4, "layer_types": ["full_attention"]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen2", {"tie_word_embeddings": False}, "lack lm_head"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4, "extrapolation_factor": 2}}, "extrapolation_factor"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("deepseek-v2-lite", {"rope_interleave": False}, "rope_interleave"),
        ("glm4-moe-lite", {"scoring_func": "softmax"}, "scoring_func"),
        ("lfm2", {"layer_types": ["conv"] * 4 + ["mamba"]}, "layer_types should hold full_attention or conv"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "long_factor": [0]}}, "long_factor"),
        ("gpt-oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("deepseek-v3", {"v_head_dim": 16}, "attn_kv_b.weight has sizes"),
    ],
)
def test_unsupported_or_wrong_settings_are_refused_by_name(tmp_path, model, change, message):
    with pytest.raises(ModelError, match=message):
        open_model(checkpoint_copy(tmp_path, model, **change))


def test_an_unknown_weight_is_refused(tmp_path):
    folder = checkpoint_copy(tmp_path, "llama")
    write_weights(folder, read_weights(folder) | {"model.layers.0.self_attn.sinks": np.ones(4, np.float32)})
    with pytest.raises(ModelError, match="sinks"):
        open_model(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 5, 100, -3])
def test_a_cut_off_file_is_called_cut_off(tmp_path, name, kept):
    path = checkpoint_copy(tmp_path, "llama") / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{name}.*cut off"):
        open_model(path.parent)


def test_a_bare_model_without_an_output_layer_embeds_but_does_not_generate(tmp_path):
    folder = checkpoint_copy(tmp_path, "qwen2", tie_word_embeddings=False, architectures=["Qwen2Model"])
    with pytest.raises(ModelError, match="lack lm_head, so it cannot generate"):
        load(folder)
    assert Encoder(folder).embed(["Hello"]).shape == (1, 64)

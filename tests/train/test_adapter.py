"""Trainable factors, and the folder that they are written to."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import pyggml as gg
from pyggml.formats import open_model
from pyggml.formats.gguf.writer import write_gguf
from pyggml.runtime.forward.uncached import uncached_pass
from pyggml.train.adapter import Adapter
from tests.formats.files import REFERENCE, THIRD_SET
from tests.models import variants
from tests.runtime.reference import EXACT, changed, model, nmse
from tests.train import peft_cases as cases
from tests.train.adapters import base, random_adapter

TOKENS = cases.row(0)[0][:24]


def logits_of(network):
    return uncached_pass(network, gg.tensor(TOKENS), {}, ())[0].numpy()


def decoded(loaded):
    return loaded.context(n_ctx=32, **EXACT).decode(TOKENS, n_logits=None)


def written_config(adapter, folder):
    adapter.write(folder)
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["checkpoint", "gguf"])
@pytest.mark.parametrize("name", cases.FAMILIES)
def test_the_written_folder_loads_as_what_was_trained(name, format, tmp_path):
    source = base(name, format, tmp_path)
    adapter = random_adapter(gg.load(source))
    adapter.write(tmp_path)
    trained = logits_of(adapter.network)
    errors = nmse(decoded(gg.load(source, lora=tmp_path)), trained)
    effects = nmse(decoded(adapter.model), trained)
    # Loading rounds to F16. Where that tips a router's choice, the later tokens differ too.
    assert np.percentile(errors, 25) < 1e-4 * np.percentile(effects, 25)


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3.5", "qwen3-next", "granite-hybrid"])
def test_an_adapter_of_a_quantized_file_keeps_its_effect(name, tmp_path):
    source = tmp_path / "q8_0.gguf"
    write_gguf(open_model(base(name, "gguf", tmp_path), quantize="q8_0"), source)
    adapter = random_adapter(gg.load(source))
    adapter.write(tmp_path)
    trained = logits_of(adapter.network)
    error = np.median(nmse(decoded(gg.load(source, lora=tmp_path)), trained))
    effect = np.median(nmse(decoded(adapter.model), trained))
    assert error < 0.1 * effect  # any two ways of rounding activations differ by nearly this


@pytest.mark.parametrize("name", ["qwen3-next", "granite-hybrid"])
def test_matrices_that_are_cut_up_take_an_adapter_after_rounding_to_four_bits(name, tmp_path):
    source = base(name, "checkpoint", tmp_path)
    random_adapter(gg.load(source, quantize="q4_0")).write(tmp_path)
    write_gguf(open_model(source, quantize="q4_0"), tmp_path / "q4_0.gguf")
    got = decoded(gg.load(source, quantize="q4_0", lora=tmp_path))
    assert nmse(got, decoded(gg.load(tmp_path / "q4_0.gguf", lora=tmp_path))).max() < 1e-6


def test_a_converted_file_remembers_the_order_of_its_checkpoints_rotated_rows(tmp_path):
    folder, _ = variants.checkpoint(tmp_path, "glm-halved-rope")
    write_gguf(open_model(folder), tmp_path / "model.gguf")
    of_checkpoint = random_adapter(gg.load(folder))
    of_file = random_adapter(gg.load(tmp_path / "model.gguf"))
    assert nmse(logits_of(of_file.network), logits_of(of_checkpoint.network)).max() < 1e-6
    of_checkpoint.write(tmp_path)
    loaded = [decoded(gg.load(source, lora=tmp_path)) for source in (folder, tmp_path / "model.gguf")]
    assert nmse(*loaded).max() < 1e-6


def test_it_starts_as_pefts_and_changes_nothing():
    llama = model("llama")
    adapter = Adapter(llama, rank=32)
    for name, leaf in adapter.parameters.items():
        values = leaf.numpy()
        if "lora_B" in name:
            assert values.shape[1] == 32
            assert not values.any()
        else:
            bound = values.shape[1] ** -0.5
            assert np.abs(values).max() <= bound
            assert values.std() == pytest.approx(bound / np.sqrt(3), rel=0.05)
    np.testing.assert_allclose(logits_of(adapter.network), logits_of(llama.network), atol=1e-4)


def test_the_seed_decides_the_start():
    first, again, other = (Adapter(model("llama"), seed=seed).values for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3.5"])  # whole, fused and gated matrices
def test_the_models_weights_are_shared_and_stay_as_they_are(name):
    loaded = gg.load(REFERENCE / name, quantize="q8_0")
    before = decoded(loaded)
    adapter = random_adapter(loaded)

    def constants(network):
        nodes = gg.Graph(uncached_pass(network, gg.tensor(TOKENS), {}, ())[0]).nodes
        return {id(node.src[0]) for node in nodes if node.op == "mul_mat" and node.src[0].name.endswith(".weight")}

    factors = set(map(id, adapter.parameters.values()))
    assert constants(adapter.network) - factors == constants(loaded.network) != set()
    assert not np.allclose(logits_of(adapter.network), before, atol=0.1)
    assert np.array_equal(decoded(loaded), before)


@pytest.mark.parametrize(
    ("targets", "n_modules"),
    [("all-linear", 14), ("q_proj", 2), (["v_proj", "mlp.up_proj"], 4), (["layers.1.self_attn.o_proj"], 1)],
)
def test_targets_choose_modules_by_the_ends_of_their_names(targets, n_modules, tmp_path):
    adapter = random_adapter(model("llama"), targets=targets)
    assert len(written_config(adapter, tmp_path)["target_modules"]) == n_modules
    assert len(safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")) == 2 * n_modules
    loaded = gg.load(REFERENCE / "llama" / "model.gguf", lora=tmp_path)
    assert nmse(decoded(loaded), logits_of(adapter.network)).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "target"),
    [("llama", "lm_head"), ("llama", "proj"), ("phi3", "q_proj"), ("deepseek-v3", "kv_b_proj"), ("mixtral", "gate")],
)
def test_a_target_that_cannot_be_trained_is_refused_with_those_that_can(name, target):
    with pytest.raises(ValueError, match=f"has no '{target}' that can be trained; choose targets from .*o_proj"):
        Adapter(model(name), targets=["o_proj", target])


@pytest.mark.parametrize("options", [{"rank": 0}, {"alpha": 0}, {"alpha": np.nan}, {"seed": -1}, {"targets": []}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Adapter(model("llama"), **options)


@pytest.mark.parametrize("quantize", [None, "q8_0"])  # the second merges the adapter
def test_a_model_with_an_adapter_is_refused(quantize):
    loaded = gg.load(REFERENCE / "llama", lora=REFERENCE / "lora-llama", quantize=quantize)
    with pytest.raises(gg.ModelError, match="already has an adapter"):
        Adapter(loaded)


@pytest.mark.parametrize("name", ["llama", THIRD_SET + "qwen3.5-mtp"])
def test_a_file_that_fuses_what_the_checkpoint_has_apart_gets_the_checkpoints_modules(name):
    tensors = open_model(REFERENCE / name / "model.gguf").tensors
    fused = {}
    for block in [key.removesuffix("attn_q.weight") for key in tensors if key.endswith("attn_q.weight")]:
        parts = [f"{block}attn_{part}.weight" for part in "qkv"]
        whole = np.concatenate([tensors[part].floats() for part in parts])
        fused |= dict.fromkeys(parts) | {f"{block}attn_qkv.weight": gg.nn.StoredTensor.of(whole)}
    adapter = random_adapter(changed(name, tensors=fused))
    usual = random_adapter(model(name))
    assert list(adapter.parameters) == list(usual.parameters)
    assert nmse(logits_of(adapter.network), logits_of(usual.network)).max() < 1e-6


def test_the_base_is_named_by_its_hub_id_or_its_name(tmp_path):
    snapshot = shutil.copytree(REFERENCE / "llama", tmp_path / "models--owner--tiny" / "snapshots" / "main")
    assert written_config(Adapter(gg.load(snapshot)), tmp_path)["base_model_name_or_path"] == "owner/tiny"
    assert written_config(Adapter(model("llama", "")), tmp_path)["base_model_name_or_path"] == "llama"


@pytest.mark.parametrize("format", ["checkpoint", "gguf"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_only_gpt2s_matrices_are_declared_transposed(name, format, tmp_path):
    adapter = Adapter(gg.load(base(name, format, tmp_path)))
    assert written_config(adapter, tmp_path)["fan_in_fan_out"] is (name == "gpt2")

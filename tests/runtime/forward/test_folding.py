"""A pass that is planned from one block of each kind gives the very bits of one that is planned in full."""

import dataclasses
import functools
import re

import numpy as np
import pytest
from pyggml_models.llama import Llama

import pyggml as gg
from pyggml.formats import StoredTensor, open_model
from pyggml.runtime.forward import decoder
from tests.formats.files import NEWER_MODELS, REFERENCE
from tests.models import variants

FAMILIES = sorted(file.parent.name for file in REFERENCE.glob("*/model.gguf") if "lora" not in file.parent.name)
FAMILIES.remove("gemma4")  # whose blocks share keys and values
FAMILIES += NEWER_MODELS
TOKENS = variants.TOKENS
TIMES = 3


@functools.cache
def deep_files(name):
    return deepened(open_model(REFERENCE / name / "model.gguf"))


def deepened(files):
    """A model with its blocks several times over, each time with other weights."""
    metadata = dict(files.metadata)
    prefix = metadata["general.architecture"]
    n_stored = metadata[f"{prefix}.block_count"]
    n_layer = n_stored - metadata.pop(f"{prefix}.nextn_predict_layers", 0)
    for key, value in metadata.items():
        if key.startswith(prefix) and np.ndim(value) == 1 and len(value) == n_stored and "sections" not in key:
            metadata[key] = list(value[:n_layer]) * TIMES
    metadata[f"{prefix}.block_count"] = n_layer * TIMES

    tensors = {name: stored for name, stored in files.tensors.items() if not name.startswith("blk.")}
    for tensor_name, stored in files.tensors.items():
        if (match := re.fullmatch(r"blk\.(\d+)\.(.*)", tensor_name)) and int(match[1]) < n_layer:
            for time in range(TIMES):
                values = stored.floats() * np.float32(1 + time / 8)
                tensors[f"blk.{int(match[1]) + time * n_layer}.{match[2]}"] = StoredTensor.of(values)
    return dataclasses.replace(files, metadata=metadata, tensors=tensors)


def steps_of_all_shapes(context):
    """Prompts in micro-batches, single tokens, drafts, batches, and embeddings."""
    yield context.decode(TOKENS[:40])
    yield context.decode(TOKENS[:1])
    for n in (1, 2, 3, 7, 16):
        yield context.decode(TOKENS[n : 2 * n], n_logits=None)
    yield from context.decode_batch({0: TOKENS[:2], 1: TOKENS[:9], 2: TOKENS[:1]}).values()
    yield context.decode(TOKENS[:5], n_logits=2)


@pytest.fixture
def folded(monkeypatch):
    """The sizes of the graphs that are planned with a chain from now on."""
    sizes = []
    plan_with = gg.Graph._plan_with

    def noting(graph, *arguments):
        plan_with(graph, *arguments)
        sizes.append(len(graph.nodes))

    monkeypatch.setattr(gg.Graph, "_plan_with", noting)
    return sizes


def in_full(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "survey", lambda *arguments: [])
        return list(steps_of_all_shapes(model.context(**options)))


def assert_same(model, **options):
    options |= {"n_ctx": 128, "n_ubatch": 32}
    wanted = in_full(model, **options)
    for got, want in zip(steps_of_all_shapes(model.context(**options)), wanted, strict=True):
        assert np.isfinite(want).all()
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gives_the_same_bits(name, folded):
    assert_same(gg.Model(deep_files(name)))
    assert len(folded) >= 9


@pytest.mark.parametrize("name", ["gemma4-moe", "qwen3.5-moe", "qwen3-moe-mixed"])
def test_so_do_mixed_blocks(tmp_path, name, folded):
    folder, _ = variants.checkpoint(tmp_path, name)
    assert_same(gg.Model(deepened(open_model(folder))))
    assert len(folded) >= 9


def test_blocks_with_arguments_or_shared_keys_are_planned_in_full(folded):
    assert_same(gg.load(REFERENCE / "gemma4" / "model.gguf"))
    assert not folded


@pytest.mark.parametrize("options", [{"flash_attn": False}, {"type_k": "q8_0"}, {"n_threads": 1}], ids=str)
def test_so_does_every_way_to_attend(options, folded):
    assert_same(gg.Model(deep_files("llama")), **options)
    assert len(folded) >= 9


def test_the_graph_of_a_step_does_not_grow_with_the_blocks(folded):
    for files in (open_model(REFERENCE / "llama" / "model.gguf"), deep_files("llama")):
        context = gg.Model(files).context()
        context.decode([5, 6])  # in full, since that packs the weights
        context.decode([7])
    shallow, deep = folded
    assert shallow == deep


def test_a_block_that_differs_is_built(folded):
    model = gg.Model(deep_files("llama"))
    model.network.blocks[3].attention.scale *= 2
    assert_same(model)
    assert folded


def test_a_users_network_is_planned_in_full(folded):
    class Own(Llama):
        pass

    model = gg.Model(deep_files("llama"))
    model.network.__class__ = Own
    assert_same(model)
    assert not folded


def test_so_is_one_with_a_users_layer_that_differs_at_one_size(folded):
    model = gg.Model(deep_files("llama"))
    model.network.blocks[3].ffn.activation = lambda x: gg.relu(x) if x.ne[1] == 7 else gg.silu(x)
    assert_same(model)
    assert not folded


def test_blocks_keep_their_own_adapters_and_unpacked_weights(folded):
    adapted = gg.load(REFERENCE / "llama" / "model.gguf", lora=REFERENCE / "lora-llama", quantize="q8_0", repack=False)
    assert_same(adapted)
    assert folded


def test_a_hook_meets_its_own_block_alone():
    model = gg.Model(deep_files("llama"))
    assert_same(model, hooks={"ffn_out-0": lambda x: x * 2})


def test_a_profile_has_every_block():
    model = gg.Model(deep_files("llama"))
    model.context().decode(TOKENS[:3])
    assert len(model.context().profile(TOKENS[:3]).by_layer) >= len(model.network.blocks)

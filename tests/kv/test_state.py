"""Saving and restoring a context."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import pyggml as gg
from pyggml.formats import StoredTensor
from pyggml.kv import state
from tests.formats.files import LFM3, NEMOTRON_H, REFERENCE
from tests.runtime.reference import ONE_OF_EACH_CACHE, assert_close, changed, expected, model, random_tokens, weight


@pytest.fixture
def saved(tmp_path):
    context = model("llama").context()
    context.decode(expected("llama")[0][:20])
    context.save(tmp_path / "état 1")
    return tmp_path / "état 1"


@pytest.mark.parametrize("name", ONE_OF_EACH_CACHE)
@pytest.mark.parametrize("type", ["f16", "bf16", "q4_0"])
def test_sequences_their_sharing_and_the_note_come_back(name, type, tmp_path):
    first, second = (model(name).context(n_ctx=n, n_ubatch=8, type_k=type, type_v=type) for n in (4096, 100))
    first.decode(random_tokens(70, 0))
    first.cache.seq_cp(0, 3, 0, 66)
    first.save(tmp_path / "state", note="Grüße\n\ud800")
    second.decode([5], seq=9)

    assert second.restore(str(tmp_path / "state")) == "Grüße\n\ud800"
    assert (second.cache.sequences(), second.cache.n_used) == ([0, 3], 70)
    assert_close(second.decode([7], seq=3), first.decode([7], seq=3))


def test_a_file_of_version_1_still_restores():
    tokens, logits = expected("gemma3")
    context = model("gemma3").context()
    assert context.restore(REFERENCE.parent / "state-v1.safetensors") == "the first six tokens"
    assert_close(context.decode(tokens[6:], n_logits=None), logits[6:])


def test_a_file_of_version_3_still_restores():
    tokens, logits = expected("gemma3")
    context = model("gemma3").context()
    assert context.restore(REFERENCE.parent / "state-v3.safetensors") == "the first six tokens"
    assert_close(context.decode(tokens[6:], n_logits=None), logits[6:])


def test_the_file_has_the_size_of_the_used_cells(tmp_path):
    context = model("llama").context(n_ctx=32768)
    context.decode([5] * 300)
    context.save(tmp_path / "state")
    cells = 300 * (context.cache.k_bytes + context.cache.v_bytes) // 32768
    assert cells < (tmp_path / "state").stat().st_size < 1.04 * cells


@pytest.mark.parametrize("name", [*ONE_OF_EACH_CACHE, LFM3, NEMOTRON_H, "qwen3.5"])
@pytest.mark.parametrize("flash_attn", [True, False])
def test_what_was_removed_leaves_no_trace_in_the_file(name, flash_attn, tmp_path):
    def saved_after(removed):
        context = model(name).context(n_ctx=256, flash_attn=flash_attn)
        context.decode(random_tokens(10, 0))
        context.decode(removed, seq=1)
        context.decode(random_tokens(5, 1), seq=2)
        context.cache.seq_rm(1)
        context.save(tmp_path / "state")
        return {key: array.tobytes() for key, array in load_file(tmp_path / "state").items()}

    assert saved_after(random_tokens(30, 2)) == saved_after(random_tokens(30, 3))


def test_a_file_is_kept_unless_it_may_be_replaced(saved):
    before = saved.read_bytes()
    with pytest.raises(FileExistsError):
        model("llama").context().save(saved, replace=False)
    assert saved.read_bytes() == before


def test_an_empty_cache_is_a_state_too(tmp_path):
    context = model("gemma3").context()
    context.save(tmp_path / "state")
    context.decode([5])
    context.restore(tmp_path / "state")
    assert context.cache.n_used == 0


def test_a_full_window_cache_fits_into_a_small_one(tmp_path):
    tokens, logits = expected("gemma3")
    large, small = model("gemma3").context(swa_full=True), model("gemma3").context(n_ubatch=2, n_seq_max=1)
    large.decode(tokens[:70])
    large.save(tmp_path / "state")
    small.restore(tmp_path / "state")
    assert_close(small.decode(tokens[70:], n_logits=None), logits[70:])


def test_any_damage_is_refused_and_changes_nothing(saved):
    good, context = saved.read_bytes(), model("llama").context()
    context.decode([5, 6, 7])
    places = [*range(0, 900, 7), *range(900, len(good), 499), len(good) - 1]
    for damaged in (*(good[:n] for n in places), *(good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in places)):
        saved.write_bytes(damaged)
        with pytest.raises(gg.ModelError):
            context.restore(saved)
    assert context.cache.positions(0) == [0, 1, 2]


def test_what_does_not_fit_is_refused_with_the_reason(saved, monkeypatch):
    tuned = (weight("llama", "blk.1.attn_v.weight") * 1.01).astype(np.float16).reshape(-1).view(np.uint8)
    fine_tune = changed("llama", tensors={"blk.1.attn_v.weight": StoredTensor(gg.F16, (64, 64), lambda: tuned)})
    for other in (model("qwen3"), fine_tune, changed("llama", {"llama.rope.freq_base": 1e4})):
        with pytest.raises(gg.ModelError, match="another model"):
            other.context().restore(saved)
    with pytest.raises(gg.ModelError, match="needs a context with type_k=F16"):
        model("llama").context(type_k="bf16").restore(saved)
    with pytest.raises(gg.ContextFullError, match="20 cells, but this context has 19"):
        model("llama").context(n_ctx=19).restore(saved)
    with pytest.raises(gg.ModelError, match="not a state"):
        model("llama").context().restore(REFERENCE / "llama" / "model.safetensors")
    with pytest.raises(gg.ModelError, match="no saved state"):
        model("llama").context().restore(saved.parent)
    monkeypatch.setattr(state, "VERSIONS", ("1",))
    with pytest.raises(gg.ModelError, match="version '3'"):
        model("llama").context().restore(saved)


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space left")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        model("llama").context().save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_the_models_own_file_is_never_overwritten(tmp_path):
    path = shutil.copy(REFERENCE / "llama" / "model.gguf", tmp_path)
    with pytest.raises(FileExistsError, match="weights"):
        gg.load(path).context().save(path)
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        gg.load(path).context().save(tmp_path / "missing" / "state")


def test_a_larger_window_cache_knows_what_a_restored_state_lacks(tmp_path):
    small, large = model("gemma3").context(n_ctx=512, n_ubatch=8, n_seq_max=1), model("gemma3").context(swa_full=True)
    small.decode(random_tokens(200, 0))
    small.save(tmp_path / "state")
    large.restore(tmp_path / "state")
    with pytest.raises(gg.ContextFullError, match="dropped"):
        large.cache.seq_rm(0, 50)


@pytest.mark.parametrize(("saver_is_hooked", "loader_is_hooked"), [(True, False), (False, True), (False, False)])
def test_restored_prefixes_are_reused_only_without_hooks(tmp_path, saver_is_hooked, loader_is_hooked):
    hooks, prompt = {"l_out-0": lambda t: t * 2}, random_tokens(20, 0)
    saver, loader = (gg.LLM(model("llama"), hooks=hooks if h else None) for h in (saver_is_hooked, loader_is_hooked))
    saver.generate(prompt, max_tokens=1)
    saver.context.save(tmp_path / "state")
    loader.context.restore(tmp_path / "state")
    assert loader.generate(prompt, max_tokens=1).cached_tokens == (0 if saver_is_hooked or loader_is_hooked else 19)

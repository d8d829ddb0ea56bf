"""One sequence's trouble stays its own, and many sequences cost no more than their tokens."""

import tracemalloc
import warnings

import numpy as np
import pytest

import pyggml as gg
from pyggml.formats import StoredTensor
from pyggml.kv.cells import CellTable
from tests.formats.files import GRANITE_HYBRID
from tests.runtime.reference import assert_close, assert_greedy, changed, expected, model, weight

POISON, GREEDY = 3, {"temperature": 0, "ignore_eos": True}


def poisoned(name):
    """The model with NaN in one token's embedding, and in no other weight."""
    table = weight(name, "token_embd.weight")
    bad = np.where(np.arange(len(table))[:, None] == POISON, np.float32("nan"), table)
    output = weight(name, "output.weight") if name in ("llama", "deepseek-v3") else table
    stored = {"token_embd.weight": bad, "output.weight": output}
    return changed(
        name,
        tensors={k: StoredTensor(gg.F32, v.shape[::-1], v.reshape(-1).view(np.uint8).copy) for k, v in stored.items()},
    )


@pytest.mark.parametrize("name", ["llama", "gemma3", "deepseek-v3", "qwen3.5", GRANITE_HYBRID])
@pytest.mark.parametrize("flash_attn", [True, False])
def test_a_nan_reaches_neither_other_sequences_nor_earlier_tokens(name, flash_attn):
    tokens, logits = expected(name)
    assert POISON not in tokens[:20]
    context = poisoned(name).context(flash_attn=flash_attn)
    got = context.decode_batch({0: [*tokens[:18], POISON, 5], 1: tokens[:19]}, n_logits=None)
    assert np.isnan(got[0][18:]).all()
    assert_close(got[0][:18], logits[:18])
    assert_close(got[1], logits[:19])
    assert_close(context.decode(tokens[19:20], seq=1), logits[19:20])


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_failed_request_stores_nothing_and_fails_no_other(name):
    llm = gg.LLM(poisoned(name), n_ubatch=8)
    bad, good = llm.stream([5, POISON, *[6] * 20]), llm.stream([7, 8], max_tokens=9, **GREEDY)
    list(good)
    with pytest.raises(ValueError, match="NaN"):
        list(bad)
    with pytest.raises(ValueError, match="NaN"):
        llm.beam_search([5, POISON])
    assert_greedy(name, [7, 8], good.completion.token_ids)
    assert llm.context.cache.n_used == 2 + 8


def test_growing_past_the_trained_context_warns_once():
    context = changed("llama", {"llama.context_length": 16}).context()
    with warnings.catch_warnings(action="error"):
        context.decode_batch({0: [5] * 16, 1: [6] * 16})
    with pytest.warns(UserWarning, match="past the 16 tokens that this model was trained on") as caught:
        assert [len(context.decode([5])) for _ in range(3)] == [1, 1, 1]
    assert len(caught) == 1


@pytest.mark.slow
def test_many_short_sequences_take_memory_for_their_tokens_alone():
    context = model("llama").context(n_ctx=3000)
    tracemalloc.start()
    context.decode_batch({seq: [5] for seq in range(3000)}, n_logits=0)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 8e6  # a row of the mask for each would be 18 MB


def test_removing_sequences_and_taking_back_drafts_never_scan_the_table(monkeypatch):
    llm = gg.LLM(model("llama"))
    llm.context.decode_batch({seq: [5] for seq in range(50)}, n_logits=0)
    monkeypatch.delattr(CellTable, "_count")
    llm.context.cache.seq_keep(7)
    done = llm.generate([5, 6] * 8, max_tokens=30, logit_bias={5: 6, 6: 6}, seed=0)
    assert done.drafted_tokens > done.accepted_tokens
    assert llm.context.cache.n_used == 1 + 16 + done.completion_tokens - (done.finish_reason == "length")

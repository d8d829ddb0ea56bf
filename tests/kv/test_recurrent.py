"""Recurrent and convolution states follow their sequences. Expected logits are transformers'."""

import numpy as np
import pytest

import pyggml as gg
from tests.formats.files import GRANITE_HYBRID, NEMOTRON_H, QWEN3_NEXT, REFERENCE
from tests.runtime.reference import EXACT, assert_close, assert_greedy, expected, model, random_tokens, weight

GREEDY = {"temperature": 0, "ignore_eos": True}
each_state = pytest.mark.parametrize("name", [QWEN3_NEXT, GRANITE_HYBRID, NEMOTRON_H, "qwen3.5", "lfm2"])


def slot_bytes(name):
    context = model(name).context()
    context.decode([5])
    return context.cache.state_bytes


@each_state
def test_sequences_in_one_batch_keep_their_own_states(name):
    tokens, logits = expected(name)
    context = model(name).context(n_ubatch=8, n_seq_max=1, snapshot_bytes=0)
    context.decode_batch({seq: tokens[: seq + 1] for seq in range(40)})  # more than the buffers held at first
    got = context.decode_batch({seq: tokens[seq + 1 : seq + 3] for seq in reversed(range(40))}, n_logits=None)
    assert_close(np.array([got[seq][1] for seq in range(40)]), logits[2:42])


@each_state
def test_a_copy_goes_its_own_way_and_the_latest_call_can_be_taken_back(name):
    tokens, logits = expected(name)
    context = model(name).context(n_ubatch=8)
    context.decode(tokens[:24])
    context.cache.seq_cp(0, 1)
    for _ in range(30):
        context.decode([7])
    context.decode([9] * 32, seq=1)
    context.cache.seq_rm(1, 24)
    assert_close(context.decode(tokens[24:], seq=1, n_logits=None), logits[24:])


@pytest.mark.parametrize(
    ("call", "arguments", "error", "message"),
    [
        ("seq_rm", (0, 3, 6), gg.ModelError, "only the end of a sequence can be removed"),
        ("seq_rm", (0, 0, 6), gg.ModelError, "only the end of a sequence can be removed"),
        ("seq_cp", (0, 1, 3), gg.ModelError, "only its start can be copied"),
        ("seq_add", (0, 0, None, 2), gg.ModelError, "no positions to move"),
        ("seq_rm", (0, 6), gg.ContextFullError, "state after 6 tokens, which was not kept"),
        ("seq_cp", (0, 1, 0, 6), gg.ContextFullError, "state after 6 tokens, which was not kept"),
        ("read", (0, 0), ValueError, "layer 0 has no keys and values"),
    ],
)
def test_what_a_state_cannot_do_is_refused_and_changes_nothing(call, arguments, error, message):
    tokens, logits = expected("qwen3.5")
    context = model("qwen3.5").context()
    context.decode(tokens[:24])
    with pytest.raises(error, match=message):
        getattr(context.cache, call)(*arguments)
    assert context.cache.sequences() == [0]
    assert_close(context.decode(tokens[24:], n_logits=None), logits[24:])


@each_state
@pytest.mark.parametrize("n_passes", [1, 4])
def test_ctrl_c_leaves_the_state_as_it_was(name, n_passes, interrupt):
    tokens, logits = expected(name)
    context = model(name).context(n_ubatch=8, snapshot_bytes=0)
    context.decode(tokens[:24])
    interrupt(n_passes)
    with pytest.raises(KeyboardInterrupt):
        context.decode([7] * 40)
    assert_close(context.decode(tokens[24:], n_logits=None), logits[24:])


@each_state
def test_the_same_prompt_and_a_chats_next_turn_recompute_few_tokens(name):
    llm, prompt = gg.LLM(model(name), n_ubatch=16, **EXACT), random_tokens(96, 0)
    answer = llm.generate(prompt, max_tokens=30, **GREEDY).token_ids
    for again, reused in [(prompt, 95), (prompt + answer + [5], 125), ([*prompt[:-3], 5, 6, 7, 8], 88)]:
        done = llm.generate(again, max_tokens=4, **GREEDY)
        assert done.cached_tokens == reused
        assert_greedy(name, again, done.token_ids)


def test_prompts_of_a_batch_share_a_snapshot_where_they_part(passes):
    llm, prompts = gg.LLM(model("qwen3.5"), **EXACT), [random_tokens(100, 0) + [10 + i] * 50 for i in range(4)]
    answers = llm.generate_batch(prompts, max_tokens=1, **GREEDY)
    assert sum(map(sum, passes)) == 100 + 4 * 50
    assert_greedy("qwen3.5", prompts[3], answers[3].token_ids)


def test_the_point_where_a_prompt_left_a_stored_one_serves_the_next():
    llm, shared = gg.LLM(model("lfm2")), random_tokens(100, 0)
    assert [llm.generate(shared + [i] * 50, max_tokens=1).cached_tokens for i in (5, 6, 7)] == [0, 0, 100]


@pytest.mark.parametrize("n_snapshots", [0, 5])
def test_snapshots_stay_within_their_budget(n_snapshots):
    size = slot_bytes("qwen3.5")
    llm = gg.LLM(model("qwen3.5"), snapshot_bytes=n_snapshots * size, draft=False)
    for seed in range(12):
        llm.generate(random_tokens(40, seed), max_tokens=3, **GREEDY)
    assert llm.context.cache.state_bytes <= (n_snapshots + 5) * size  # and those that one step works with
    latest, oldest = (llm.generate(random_tokens(40, seed), max_tokens=1).cached_tokens for seed in (11, 0))
    assert (latest, oldest) == (39 if n_snapshots else 0, 0)


@each_state
def test_states_and_the_latest_snapshots_are_saved(name, tmp_path):
    tokens, logits = expected(name)
    first, second = gg.LLM(model(name)), gg.LLM(model(name), n_ctx=200, flash_attn=False)
    first.context.decode(tokens[:24], seq=3)
    first.generate(tokens[:40], max_tokens=5, **GREEDY)
    first.context.save(tmp_path / "state")
    second.context.restore(tmp_path / "state")
    assert_close(second.context.decode(tokens[24:], seq=3, n_logits=None), logits[24:])
    done = second.generate(tokens[:40], max_tokens=1, **GREEDY)
    assert (done.cached_tokens, done.token_ids) == (39, [logits[39].argmax()])


def test_a_file_of_version_2_still_restores():
    tokens, logits = expected("lfm2")
    context = model("lfm2").context()
    assert context.restore(REFERENCE.parent / "state-v2.safetensors") == "the first six tokens"
    assert_close(context.decode(tokens[6:], n_logits=None), logits[6:])


def test_a_traced_state_is_the_one_after_each_token():
    tokens = expected("lfm2")[0][:6]
    traced = model("lfm2").context().trace(tokens, "conv_state-0", "attn_norm-0")
    b, _, x = np.split(traced["attn_norm-0"] @ weight("lfm2", "blk.0.shortconv.in_proj.weight").T, 3, axis=1)
    assert_close(traced["conv_state-0"][:, -1], b * x)
    np.testing.assert_array_equal(traced["conv_state-0"][1:, -2], traced["conv_state-0"][:-1, -1])


def test_a_replaced_state_is_what_the_next_token_starts_from():
    tokens, context = expected("qwen3.5")[0], model("qwen3.5").context()
    with context.intervene({"*_state-0": lambda values, rows: values * (rows.positions[0] != 3)}):
        wiped = context.trace(tokens[:8], "l_out-0")["l_out-0"]
    assert_close(wiped[4:], context.trace(tokens[4:8], "l_out-0", seq=1)["l_out-0"])

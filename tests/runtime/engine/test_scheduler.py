"""Many requests at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyggml as gg
from pyggml.kv.cells import CellTable
from tests.formats.files import NEMOTRON_H
from tests.runtime.reference import EXACT, ONE_OF_EACH_CACHE, assert_greedy, changed, model, random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}
each_cache = pytest.mark.parametrize("name", [*ONE_OF_EACH_CACHE, NEMOTRON_H, "lfm2"])


def assert_idle_without_leaks(llm):
    store = llm.context._store
    assert llm.n_requests == 0
    assert llm.context.cache.sequences() == sorted(store.prefixes.stored)
    llm.forget()
    assert [table.n_used for table in store.tables.values()] == [0] * len(store.tables)


@each_cache
def test_sixteen_prompts_evaluate_and_store_their_shared_tokens_once(name, passes):
    llm, prompts = gg.LLM(model(name), draft=False), [random_tokens(1000, 0) + [10 + i] * 5 for i in range(16)]
    answers = llm.generate_batch(prompts, max_tokens=4, **GREEDY)
    assert sum(map(sum, passes)) == llm.context.cache.n_used == 1000 + 16 * (5 + 3)
    assert [done.cached_tokens for done in answers] == [0] + [1000] * 15
    for i in (0, 7, 15):
        assert_greedy(name, prompts[i], answers[i].token_ids)


def test_a_running_request_is_built_on_even_after_an_eviction():
    llm, shared = gg.LLM(model("llama"), n_ctx=200), random_tokens(60, 0)
    running = llm.stream(shared, max_tokens=50, temperature=0, logit_bias={300: 100})
    next(running)
    for token in (5, 6):  # the second evicts all that is stored
        llm.generate([token] * 90, max_tokens=1)
    assert llm.generate([*shared, 300, 300, 7], max_tokens=1).cached_tokens == 62


def test_requests_join_and_leave_a_running_batch_and_long_prompts_go_in_chunks(passes):
    llm = gg.LLM(model("llama"), draft=False)
    first = llm.stream([5, 6], max_tokens=7, temperature=0, logit_bias={300: 100})
    next(first)
    llm.generate([7] * 300, max_tokens=2, **GREEDY)
    list(first)
    assert passes == [[2], [1, 127], [1, 127], [1, 46], [1, 1], [1], [1]]


def test_a_large_model_and_a_scored_prompt_go_in_smaller_chunks(passes, monkeypatch):
    monkeypatch.setattr(model("llama"), "bytes_per_token", (600_000_000, 0))
    llm = gg.LLM(model("llama"), draft=False, n_threads=2)
    first = llm.stream([5, 6], temperature=0, logit_bias={300: 100})
    next(first)
    llm.generate([7] * 40, max_tokens=1)
    llm.generate_batch([[8] * 10, [9] * 10], max_tokens=0, prompt_logprobs=0)
    assert passes == [[2], [1, 31], [1, 9], [1, 7, 1], [1, 3, 5], [1, 4]]


def test_sampling_state_belongs_to_the_request():
    llm, prompts = gg.LLM(model("llama"), **EXACT), [random_tokens(5 + i, i) for i in range(6)]
    options = [{"seed": i, "top_k": [0, 5, 40][i % 3], "presence_penalty": i % 2, "max_tokens": 10} for i in range(6)]
    streams = [llm.stream(prompt, **own) for prompt, own in zip(prompts, options, strict=True)]
    together = ["".join(stream) for stream in streams]
    assert together == [llm.generate(prompt, **own).text for prompt, own in zip(prompts, options, strict=True)]


@pytest.mark.slow
@each_cache
def test_requests_that_outgrow_the_cache_are_suspended_and_resumed(name, passes):
    llm, prompts = gg.LLM(model(name), n_ctx=120, n_ubatch=16, **EXACT), [random_tokens(10, seed) for seed in range(4)]
    answers = llm.generate_batch(prompts, max_tokens=70, **GREEDY)
    assert max(map(len, passes)) == 4
    for prompt, done in zip(prompts, answers, strict=True):
        assert (done.completion_tokens, done.cached_tokens) == (70, 0)
        assert_greedy(name, prompt, done.token_ids)
    assert_idle_without_leaks(llm)


@pytest.mark.slow
@each_cache
def test_many_threads_on_a_small_cache_get_their_own_answers(name):
    llm = gg.LLM(model(name), n_ctx=200, n_ubatch=32, **EXACT)

    def client(i):
        prompt = random_tokens(30, i % 3) + random_tokens(1 + i % 40, i)
        if i % 11 == 0:
            return prompt, llm.beam_search(prompt, n_beams=1, max_tokens=3)[0]
        with llm.stream(prompt, max_tokens=5 + i % 30, **GREEDY) as stream:
            for _ in stream:
                if i % 5 == 0:
                    break
        return prompt, stream.completion

    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(client, range(48)))
    for i, (prompt, done) in enumerate(results):
        assert i % 5 == 0 or i % 11 == 0 or done.completion_tokens == 5 + i % 30
        assert_greedy(name, prompt, done.token_ids + [2] * (done.finish_reason == "stop"))
    assert_idle_without_leaks(llm)


@pytest.mark.parametrize(
    ("processor", "error"),
    [
        (lambda llm, logits: 1 / 0, ZeroDivisionError),
        (lambda llm, logits: logits[:5], ValueError),
        (lambda llm, logits: logits * np.nan, ValueError),
        (lambda llm, logits: llm.generate([5]), gg.Error),
    ],
)
def test_a_failing_request_disturbs_no_other(processor, error):
    llm = gg.LLM(model("llama"))
    bad = llm.stream([5, 6], logits_processors=[lambda ids, logits: processor(llm, logits)])
    assert_greedy("llama", [7, 8], llm.generate([7, 8], max_tokens=6, **GREEDY).token_ids)
    with pytest.raises(error):
        next(bad)
    assert_idle_without_leaks(llm)


def test_closing_from_another_thread_ends_a_waiting_reader():
    llm, started = gg.LLM(model("llama"), n_ctx=100_000), threading.Event()
    silent = {"logit_bias": {1: 100}, "logits_processors": [lambda ids, logits: started.set()]}  # BOS has no text
    stream = llm.stream([5], **silent, **GREEDY)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(list, stream)
        started.wait()
        stream.close()
        assert reader.result() == []
    assert stream.completion.finish_reason == "cancelled"
    assert_idle_without_leaks(llm)


def test_a_dropped_stream_stops_running(passes):
    llm = gg.LLM(model("llama"))
    next(llm.stream([5, 6], **GREEDY))
    passes.clear()
    llm.generate([7], max_tokens=2, **GREEDY)
    assert passes == [[1], [1]]
    assert_idle_without_leaks(llm)


@each_cache
def test_ctrl_c_ends_only_the_interrupted_request_and_keeps_its_work(name, interrupt):
    llm, prompt = gg.LLM(model(name), n_ubatch=16, draft=False), random_tokens(40, 0)
    other, stream = llm.stream([5, 6], max_tokens=20, **GREEDY), llm.stream(prompt, **GREEDY)
    interrupt(8)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert (stream.completion.finish_reason, stream.completion.completion_tokens) == ("cancelled", 5)
    list(other)
    assert_greedy(name, [5, 6], other.completion.token_ids)
    assert llm.generate(prompt + stream.completion.token_ids, max_tokens=1).cached_tokens == 44
    assert_idle_without_leaks(llm)


def test_clearing_the_cache_under_a_running_request_only_costs_time():
    llm = gg.LLM(model("gemma3"))
    stream = llm.stream([5, 6, 7], max_tokens=20, **GREEDY)
    next(stream)
    llm.context.cache.clear()
    list(stream)
    assert_greedy("gemma3", [5, 6, 7], stream.completion.token_ids)


def test_a_window_model_resumes_each_turn_although_the_template_drops_the_end_of_the_last_prompt():
    llm, prompt = gg.LLM(model("gemma3"), n_ubatch=8), random_tokens(40, 0)
    for turn in range(1, 5):
        done = llm.generate(prompt, max_tokens=40, temperature=0, ignore_eos=True)
        assert turn == 1 or done.prompt_tokens - done.cached_tokens == 20
        assert_greedy("gemma3", prompt, done.token_ids)
        prompt = prompt[:-4] + random_tokens(20, turn)


@pytest.mark.slow
@pytest.mark.parametrize("n_shared", [20, 200])
def test_steps_seldom_look_at_the_stored_prefixes_of_a_window_model(monkeypatch, n_shared):
    llm = gg.LLM(changed("gemma3", {"gemma3.attention.sliding_window": 128}), n_ctx=8192, draft=False)
    for i in range(300):
        llm.generate(random_tokens(n_shared, 0) + random_tokens(3, i), max_tokens=2, **GREEDY)
    n_looked_at, ages = [], CellTable.ages
    monkeypatch.setattr(CellTable, "ages", lambda table, ends: n_looked_at.append(len(ends)) or ages(table, ends))
    assert len(llm.context.cache.sequences()) > 100
    assert llm.generate(random_tokens(n_shared, 0), max_tokens=600, **GREEDY).cached_tokens == n_shared - 1
    assert 0 < sum(n_looked_at) < 10 * 600

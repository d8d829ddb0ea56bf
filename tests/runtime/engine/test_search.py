"""Both searches against plain versions that evaluate every candidate from its first token."""

import numpy as np
import pytest

import pyggml as gg
from tests.formats.files import GRANITE_HYBRID, MODELS
from tests.runtime.reference import EXACT, assert_greedy, changed, expected, log_softmax, model, uncached


def plain_beams(name, prompt, n_beams, max_tokens, stop_ids):
    beams = [(0.0, [])]
    for _ in range(max_tokens):
        candidates = []
        for score, tokens in beams:
            if tokens and tokens[-1] in stop_ids:
                candidates.append((score, tokens))
            else:
                logprobs = log_softmax(uncached(name, prompt + tokens)[0])
                candidates += [(score + logprob, [*tokens, token]) for token, logprob in enumerate(logprobs)]
        beams = sorted(candidates, reverse=True)[:n_beams]
    return [
        (pytest.approx(score, abs=1e-2), [token for token in tokens if token not in stop_ids])
        for score, tokens in beams
    ]


def plain_contrastive(name, prompt, top_k, alpha, max_tokens):
    context, tokens = model(name).context(**EXACT), list(prompt)

    def score(token, probability):
        context.cache.clear()
        states = context.trace([*tokens, token], "result_norm")["result_norm"]
        states /= np.linalg.norm(states, axis=1, keepdims=True)
        return (1 - alpha) * probability - alpha * np.max(states[:-1] @ states[-1])

    for _ in range(max_tokens):
        p = np.exp(log_softmax(uncached(name, tokens)[0]))
        tokens.append(max(np.argsort(-p)[:top_k].tolist(), key=lambda token: score(token, p[token])))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("name", [*MODELS, GRANITE_HYBRID, "qwen3.5", "gemma4"])
def test_beam_search_equals_the_plain_version(name):
    llm, prompt = gg.LLM(model(name), n_ubatch=8, n_seq_max=1, **EXACT), expected(name)[0][:30]
    beams = llm.beam_search(prompt, n_beams=3, max_tokens=3)
    assert [(done.score, done.token_ids) for done in beams] == plain_beams(name, prompt, 3, 3, {2})
    llm.forget()
    assert llm.context.cache.n_used == 0


def test_long_beams_keep_their_windows():
    llm, prompt = gg.LLM(model("gemma3"), n_ubatch=8, **EXACT), expected("gemma3")[0][:60]
    beams = llm.beam_search(prompt, max_tokens=24)
    assert [(done.score, done.token_ids) for done in beams] == plain_beams("gemma3", prompt, 4, 24, {2})


def test_a_beam_that_has_ended_keeps_competing():
    prompt = expected("llama")[0][:30]
    eos = plain_beams("llama", prompt, 4, 2, set())[0][1][1]
    llm = gg.LLM(changed("llama", {"tokenizer.ggml.eos_token_id": eos}), **EXACT)
    beams = llm.beam_search(prompt, max_tokens=5)
    assert [(done.score, done.token_ids) for done in beams] == plain_beams(
        "llama", prompt, 4, 5, llm.tokenizer.stop_ids
    )
    assert beams[0].finish_reason == "stop"


def test_beams_share_the_prompts_cells_and_free_their_own_when_room_runs_out():
    llm, prompt = gg.LLM(model("llama"), n_ctx=72), expected("llama")[0][:60]
    assert len(llm.beam_search(prompt, max_tokens=4)) == 4
    with pytest.raises(gg.ContextFullError):
        llm.beam_search(prompt, n_beams=20, max_tokens=4)
    llm.forget()
    assert llm.context.cache.n_used == 0


@pytest.mark.parametrize("name", [*MODELS, GRANITE_HYBRID, "qwen3.5", "gemma4"])
def test_contrastive_search_equals_the_plain_version(name):
    llm, prompt = gg.LLM(model(name), n_ubatch=8, n_seq_max=1, **EXACT), expected(name)[0][:30]
    done = llm.contrastive_search(prompt, top_k=3, max_tokens=4)
    assert done.token_ids == plain_contrastive(name, prompt, 3, 0.6, 4)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize("n_ctx", [4096, 64])  # in the smaller one, the searches are suspended
def test_other_requests_go_on_during_a_search(name, n_ctx):
    prompt, greedy = expected(name)[0][:20], {"temperature": 0, "ignore_eos": True}
    for search in (gg.LLM.beam_search, gg.LLM.contrastive_search):
        llm, alone, steps = *(gg.LLM(model(name), n_ctx=n_ctx, draft=False, **EXACT) for _ in range(2)), []
        other = llm.stream([5], max_tokens=50, logits_processors=[lambda *_, s=steps: s.append(1)], **greedy)
        found, want = (np.ravel(search(each, prompt, max_tokens=10)) for each in (llm, alone))
        assert len(steps) >= max(done.completion_tokens for done in found) > 3
        assert [done.token_ids for done in found] == [done.token_ids for done in want]
        list(other)
        assert_greedy(name, [5], other.completion.token_ids)


def test_more_branches_than_a_micro_batch_holds_take_several_steps():
    llm, prompt = gg.LLM(model("llama"), n_ubatch=2, **EXACT), expected("llama")[0][:6]
    beams = llm.beam_search(prompt, n_beams=5, max_tokens=3)
    assert [(done.score, done.token_ids) for done in beams] == plain_beams("llama", prompt, 5, 3, {2})
    done = llm.contrastive_search(prompt, top_k=5, max_tokens=3)
    assert done.token_ids == plain_contrastive("llama", prompt, 5, 0.6, 3)

"""Both searches against plain versions that evaluate every candidate from its first token."""

import numpy as np
import pytest

import pyggml as gg
from tests.formats.files import MODELS
from tests.runtime.reference import EXACT, changed, expected, log_softmax, model, uncached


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


@pytest.mark.parametrize("name", MODELS)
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


@pytest.mark.parametrize("name", MODELS)
def test_contrastive_search_equals_the_plain_version(name):
    llm, prompt = gg.LLM(model(name), n_ubatch=8, n_seq_max=1, **EXACT), expected(name)[0][:30]
    done = llm.contrastive_search(prompt, top_k=3, max_tokens=4)
    assert done.token_ids == plain_contrastive(name, prompt, 3, 0.6, 4)

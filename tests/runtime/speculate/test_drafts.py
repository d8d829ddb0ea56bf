"""Drafts change the number of passes, and nothing else."""

import itertools
import json

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.graph import product_times
from pyggml.runtime.speculate.drafts import Drafter
from tests.formats.files import GRANITE_HYBRID, NEMOTRON_H, NEWER_MODELS, REFERENCE
from tests.runtime.reference import EXACT, changed, model, random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = random_tokens(20, 0)
FEW_TOKENS = dict.fromkeys((300, 301), 6.0)  # a bias under which random weights repeat themselves, but not always
CACHES = [GRANITE_HYBRID, NEMOTRON_H, *NEWER_MODELS, "llama", "gemma3", "deepseek-v3", "qwen3.5"]


def pair(name, draft=True, **options):
    return (gg.LLM(model(name), draft=own, **EXACT, **options) for own in (draft, False))


def saying(ids):
    return [lambda tokens, logits: np.where(np.arange(len(logits)) == ids[len(tokens) - len(PROMPT)], 0, -np.inf)]


@pytest.fixture
def eager(monkeypatch):
    """Drafts three tokens at every step: those of `eager.answer`, with a wrong one at every fifth position."""

    def guess(self, tokens, limit, load):
        ahead = range(len(tokens), len(tokens) + min(3, limit))
        return [(guess.answer + [5] * 3)[i - len(PROMPT)] if i % 5 else 7 for i in ahead]

    monkeypatch.setattr(Drafter, "guess", guess)
    return guess


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"seed": 1, "top_k": 0, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logprobs": 2}],
    ids=["greedy", "seeded"],
)
def test_right_and_wrong_guesses_leave_the_answer_alone(name, options, eager):
    drafting, plain = pair(name, n_ubatch=4, n_seq_max=1)
    want = plain.generate(PROMPT, max_tokens=50, ignore_eos=True, **options)
    eager.answer = want.token_ids
    got = drafting.generate(PROMPT, max_tokens=50, ignore_eos=True, **options)
    assert (got.token_ids, got.text) == (want.token_ids, want.text)
    assert 20 < got.accepted_tokens < got.drafted_tokens
    assert [entry.logprob for entry in got.logprobs or ()] == pytest.approx(
        [entry.logprob for entry in want.logprobs or ()], abs=1e-3
    )
    assert drafting.generate(PROMPT + got.token_ids, max_tokens=1).cached_tokens == 69


def test_a_repeated_stretch_is_looked_up_and_takes_few_passes(passes):
    answer = PROMPT[5:] * 4
    done = gg.LLM(model("llama")).generate(PROMPT, max_tokens=60, logits_processors=saying(answer))
    assert (done.token_ids, done.accepted_tokens) == (answer, done.drafted_tokens)
    assert len(passes) == 60 - done.accepted_tokens < 15


def test_guesses_that_keep_failing_stop():
    answer = list(itertools.chain(*((*PROMPT[:2], new) for new in range(3, 384) if new not in PROMPT)))
    done = gg.LLM(model("llama")).generate(PROMPT, max_tokens=300, logits_processors=saying(answer))
    assert done.accepted_tokens > 90  # the second token of each three, while the third is not tried a hundred times
    assert done.drafted_tokens - done.accepted_tokens < 10


@pytest.mark.parametrize(("n_prompts", "drafts"), [(2, True), (8, False)])
def test_a_batch_drafts_until_it_is_busy(n_prompts, drafts):
    drafting, plain = pair("gemma3", n_seq_max=8)
    prompts, options = [[10 + i] * 6 for i in range(n_prompts)], {"logit_bias": FEW_TOKENS, "max_tokens": 40, **GREEDY}
    got = drafting.generate_batch(prompts, **options)
    assert got == plain.generate_batch(prompts, **options)
    assert any(done.drafted_tokens for done in got) == drafts


def test_a_processor_is_called_once_for_each_token_that_is_kept(eager):
    eager.answer, seen = [300] * 30, []
    done = gg.LLM(model("llama")).generate(
        PROMPT, max_tokens=30, logit_bias={300: 100}, logits_processors=[lambda ids, _: seen.append(ids.tolist())]
    )
    assert done.accepted_tokens
    assert seen == [PROMPT + [300] * n for n in range(30)]


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize("n", [2, 3, 4])
def test_a_stop_string_may_end_inside_a_draft(name, n, eager):
    drafting, plain = pair(name)
    byte_ids = {plain.tokenizer.piece(id): id for id in range(384)}
    eager.answer = [byte_ids[bytes([byte])] for byte in b"abcdefgh"]
    options = {"stop": "abcdefgh"[n - 1], "logits_processors": saying(eager.answer)}
    got = drafting.generate(PROMPT, **options)
    assert got == plain.generate(PROMPT, **options)
    assert (got.text, drafting.context.cache.n_used) == ("abcdefgh"[: n - 1], len(PROMPT) + n - 1)


def test_a_schema_holds_under_drafts():
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"const": "again"}, "minItems": 8, "maxItems": 8}
    got, want = (llm.generate(PROMPT, json_schema=schema, seed=0, temperature=0) for llm in pair("llama"))
    assert (json.loads(got.text), got.token_ids) == (["again"] * 8, want.token_ids)
    assert got.accepted_tokens


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_draft_that_does_not_fit_gives_way(name):
    drafting, plain = pair(name, draft=name == "llama" or model(name), n_ctx=64)
    for llm in (drafting, plain):
        llm.context.decode([5] * 15)
    assert drafting.generate(PROMPT, logit_bias={300: 100}) == plain.generate(PROMPT, logit_bias={300: 100})


def test_steps_of_varying_size_reuse_their_plans(monkeypatch):
    llm, built = gg.LLM(model("llama")), []
    monkeypatch.setattr(gg.Graph, "expand", lambda *a, expand=gg.Graph.expand: built.append(a[0]) or expand(*a))
    assert llm.generate(PROMPT, max_tokens=230, logit_bias=FEW_TOKENS, **GREEDY).drafted_tokens > 50
    assert len(set(built)) <= 9


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_a_draft_model_that_agrees_is_believed(name):
    drafting, plain = pair(name, draft=model(name), n_ubatch=16)
    for prompts in ([PROMPT], [[*PROMPT, 5], [6]]):
        got = drafting.generate_batch(prompts, max_tokens=60, **GREEDY)
        assert got == plain.generate_batch(prompts, max_tokens=60, **GREEDY)
    assert drafting.generate([7, 8], max_tokens=60, **GREEDY).accepted_tokens > 30


def test_a_draft_model_that_disagrees_is_soon_ignored():
    drafting, plain = pair("llama", draft=changed("llama", {"llama.rope.freq_base": 2.0, "llama.attention.scale": 9.0}))
    options = {"max_tokens": 150, "seed": 3, "temperature": 3, "top_k": 0, "min_p": 0, "ignore_eos": True}
    got = drafting.generate(PROMPT, **options)
    assert got == plain.generate(PROMPT, **options)
    assert got.drafted_tokens < 30


def test_a_draft_model_with_another_vocabulary_is_refused_at_once():
    tokens = list(model("llama").metadata["tokenizer.ggml.tokens"])
    tokens[300], tokens[301] = tokens[301], tokens[300]
    with pytest.raises(gg.ModelError, match="vocabulary differs: its token 300"):
        gg.LLM(model("llama"), draft=changed("llama", {"tokenizer.ggml.tokens": tokens}))
    with pytest.raises(TypeError, match="draft must be"):
        gg.LLM(model("llama"), draft=4)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_a_seed_repeats_every_bit_when_its_prompt_comes_from_the_cache(name, passes):
    llm, options = gg.LLM(model(name)), {"seed": 1, "max_tokens": 20, "logprobs": 1, "logit_bias": FEW_TOKENS}
    first, steps = llm.generate(PROMPT, **options), passes[1:]
    passes.clear()
    second = llm.generate(PROMPT, **options)
    assert (second.cached_tokens, second.logprobs, passes) == (len(PROMPT) - 1, first.logprobs, steps)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_what_a_schema_dictates_is_drafted(name, passes):
    pytest.importorskip("llguidance")
    keys = ["customer_number", "delivery_postal_zone", "is_gift_wrapped"]
    schema = {"type": "object", "properties": {key: {"type": "boolean"} for key in keys}, "required": keys}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    drafting, plain = pair(name)
    got = drafting.generate(PROMPT, json_schema=schema, temperature=0)
    assert len(passes) < got.completion_tokens / 3
    assert got.token_ids == plain.generate(PROMPT, json_schema=schema, temperature=0).token_ids
    assert list(json.loads(got.text)) == keys


def test_a_draft_model_guesses_from_a_shortlist_until_the_text_leaves_it(monkeypatch):
    monkeypatch.setattr("pyggml.runtime.speculate.shortlist.N_FIRST", 200)
    monkeypatch.setattr("pyggml.runtime.speculate.shortlist.CHARACTERS", "")
    guessed, guess = [], Drafter.guess
    monkeypatch.setattr(Drafter, "guess", lambda *arguments: guessed.append(guess(*arguments)) or guessed[-1])
    drafting, plain = pair("llama", draft=changed("llama"))
    common = [token % 200 for token in PROMPT]

    drafting.generate(common, max_tokens=20, logit_bias=dict.fromkeys(range(200, 384), -np.inf), **GREEDY)
    assert 0 < max(itertools.chain(*guessed)) < 200
    assert drafting.generate(common, max_tokens=80, **GREEDY).token_ids == (
        plain.generate(common, max_tokens=80, **GREEDY).token_ids
    )
    assert max(itertools.chain(*guessed)) >= 200


def test_the_shortlists_logits_are_those_of_the_whole():
    output = gg.load(REFERENCE / "llama", lora=REFERENCE / "lora-llama", repack=False).network.output
    states = gg.tensor(np.random.default_rng(0).standard_normal((3, output.weight.ne[0]), np.float32))
    ids = [*range(200), 207, 383]
    np.testing.assert_array_equal(output.rows(ids)(states).numpy(), output(states).numpy()[:, ids])


def test_a_step_is_priced_by_the_weights_type():
    def knee(type):
        reading, multiplying = product_times({type: 1 << 30}, n_threads=2)
        return reading / multiplying

    assert knee(gg.Q8_0) / knee(gg.Q4_0) == pytest.approx(34 / 18)  # more to read for the same arithmetic
    assert knee(gg.F32) == pytest.approx(2 * knee(gg.F16))

"""A head guesses what its traced logits say, wherever the tokens before came from, and never changes an answer."""

import dataclasses
import itertools

import numpy as np
import pytest
import safetensors.numpy

import pyggml as gg
from pyggml.formats import open_model
from pyggml.runtime.context import decoder_of
from pyggml.runtime.forward.graphs import Outputs
from pyggml.runtime.speculate.draft_head import HeadDrafter
from pyggml.runtime.speculate.guessing import Guess
from tests.formats.files import REFERENCE, THIRD_SET
from tests.runtime.reference import EXACT, assert_close, changed, expected, model, random_tokens, weight

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = random_tokens(20, 0)
QWEN, GLM, GLM_LITE, GEMMA = (
    THIRD_SET + name for name in ("qwen3.5-mtp", "glm4-moe", "glm4-moe-lite-mtp", "gemma4-mtp")
)
OWN_HEADS = [QWEN, GLM, GLM_LITE]  # beside recurrent layers, plain attention and MLA
HEADS = [*OWN_HEADS, GEMMA]
ASSISTANT = REFERENCE / GEMMA / "assistant.gguf"


def drafting(name, source=None, **options):
    return gg.LLM(source or model(name), draft=ASSISTANT if name == GEMMA else True, **EXACT | options)


def traced(name, prompt):
    return drafting(name).context.trace(prompt, "draft_output")["draft_output"]


@pytest.fixture
def asked(monkeypatch):
    """Has the head draft three tokens at every step. Lists the tokens so far and the first guess, for each time."""
    seen = []

    def better_guess(self, tokens, limit, load, gain):
        guesses = [guess.token for guess in self._ask(tokens, min(limit, 3))]
        seen.append((tokens.tolist(), guesses[0]))
        return guesses

    monkeypatch.setattr(HeadDrafter, "_better_guess", better_guess)
    return seen


def assert_guessed_as_traced(name, asked):
    assert len(asked) > 5
    context = drafting(name).context
    for tokens, guess in asked:
        context.cache.clear()
        logits = context.trace(tokens, "draft_output")["draft_output"][-1]
        assert logits.max() - logits[guess] < 1e-3


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("flash_attn", [True, False])
def test_requests_in_a_batch_and_on_a_reused_prefix_each_get_their_own_guesses(name, flash_attn, asked):
    llm = drafting(name, n_ubatch=16, flash_attn=flash_attn)
    plain = gg.LLM(model(name), draft=False, **EXACT)
    prompts = [PROMPT, random_tokens(9, 1), random_tokens(1, 2)]
    first = llm.generate_batch(prompts, max_tokens=8, **GREEDY)
    assert [done.token_ids for done in first] == [
        done.token_ids for done in plain.generate_batch(prompts, max_tokens=8, **GREEDY)
    ]
    longer = PROMPT + first[0].token_ids + random_tokens(5, 3)
    done = llm.generate(longer, max_tokens=8, **GREEDY)
    assert done.cached_tokens >= len(PROMPT)
    assert done.token_ids == plain.generate(longer, max_tokens=8, **GREEDY).token_ids
    assert_guessed_as_traced(name, asked)


@pytest.mark.parametrize("name", HEADS)
def test_accepted_guesses_are_followed_with_the_models_true_state(name, asked):
    answer = []
    for _ in range(12):
        answer.append(int(traced(name, PROMPT + answer)[-1].argmax()))

    def saying(tokens, logits):
        return np.where(np.arange(len(logits)) == answer[len(tokens) - len(PROMPT)], 0, -np.inf)

    done = drafting(name).generate(PROMPT, max_tokens=12, logits_processors=[saying], **GREEDY)
    assert done.token_ids == answer
    assert done.accepted_tokens >= 4
    assert all(guess == answer[len(tokens) - len(PROMPT)] for tokens, guess in asked)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("saved_with_head", [True, False])
def test_a_state_saved_with_or_without_the_head_opens_either_way(name, saved_with_head, asked, tmp_path):
    with_head, without = drafting(name), gg.LLM(model(name), draft=False, **EXACT)
    saving = with_head if saved_with_head else without
    want = saving.generate(PROMPT, max_tokens=10, **GREEDY).token_ids
    saving.context.save(tmp_path / "state")
    for llm in (drafting(name), gg.LLM(model(name), draft=False, **EXACT)):
        llm.context.restore(tmp_path / "state")
        done = llm.generate(PROMPT, max_tokens=10, **GREEDY)
        assert (done.token_ids, done.cached_tokens) == (want, len(PROMPT) - 1)
    if saved_with_head:
        assert_guessed_as_traced(name, asked)


def two_guesses(context, tokens, forced):
    """The logits of a head's first and second step after `tokens`, where the first step's token is `forced`."""
    context.cache.clear()
    context.decode(tokens[:-1])
    runner = decoder_of(context).head
    graphs = runner.guesses(0, tokens[-1], 2, runner.head.output, [forced] * 384, Outputs(n_best=1))
    return np.concatenate([graph.logits().copy() for graph in graphs])


@pytest.mark.parametrize("name", HEADS)
def test_a_saved_state_holds_nothing_of_a_text_that_had_its_cells_before(name, asked, tmp_path):
    def saved_after(earlier):
        llm = drafting(name)
        llm.generate([earlier], max_tokens=20, **GREEDY)
        llm.forget()
        llm.generate(PROMPT, max_tokens=1)
        llm.context.save(tmp_path / "state")
        return safetensors.numpy.load((tmp_path / "state").read_bytes())

    one = saved_after(5)
    other = saved_after(6)
    for key in one:
        np.testing.assert_array_equal(one[key], other[key], key)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_works_with_prompts_on_disk_beams_and_a_full_cache(name, asked, tmp_path):
    prompt = random_tokens(300, 1)
    plain = gg.LLM(model(name), draft=False, **EXACT | {"n_ctx": 320})
    want = plain.generate(prompt, max_tokens=10, **GREEDY)
    with drafting(name, prompt_cache=tmp_path, n_ctx=320) as llm:
        beams = [each.beam_search(prompt, n_beams=3, max_tokens=4) for each in (plain, llm)]
    assert [beam.token_ids for beam in beams[0]] == [beam.token_ids for beam in beams[1]]
    with drafting(name, prompt_cache=tmp_path, n_ctx=320) as llm:
        done, _ = llm.generate_batch([prompt, prompt[:280] + [7] * 15], max_tokens=10, **GREEDY)
    assert (done.cached_tokens, done.token_ids) == (299, want.token_ids)
    assert asked


def test_an_assistants_second_guess_is_that_of_transformers():
    tokens, _ = expected(GEMMA)
    context = drafting(GEMMA).context
    with np.load(REFERENCE / GEMMA / "expected.npz") as file:
        for i in (0, 7, 60):
            want = np.stack([file["draft_logits"][i], file["draft_logits_2"][i]])
            assert_close(two_guesses(context, tokens[: i + 2], tokens[i + 2]), want)


@pytest.mark.parametrize("name", OWN_HEADS)
def test_a_second_guess_takes_the_heads_state_for_the_models(name):
    context = drafting(name).context
    got = two_guesses(context, PROMPT, 77)
    output = weight(name, "output.weight" if "output.weight" in model(name).weights else "token_embd.weight")
    state = np.linalg.lstsq(output.reshape(384, -1), got[0])[0]

    def put_in(values, rows):
        values[len(PROMPT) - 1] = state
        return values

    context.cache.clear()
    with context.intervene({"result_norm": put_in}):
        assert_close(got, context.trace([*PROMPT, 77], "draft_output")["draft_output"][-2:])


def test_guesses_after_a_picture_use_its_rows_and_its_positions(asked):
    seeing = open_model(REFERENCE / f"{THIRD_SET}qwen3.5-vision" / "model.gguf")
    n_layer = seeing.metadata["qwen35.block_count"]
    last = f"blk.{n_layer - 1}."  # a block with attention, which serves as the head's too
    head = {
        name.replace(last, f"blk.{n_layer}."): stored
        for name, stored in seeing.tensors.items()
        if name.startswith(last)
    }
    for name, stored in open_model(REFERENCE / QWEN / "model.gguf").tensors.items():
        if ".nextn." in name:
            head[f"blk.{n_layer}.nextn.{name.partition('.nextn.')[2]}"] = stored
    metadata = seeing.metadata | {"qwen35.block_count": n_layer + 1, "qwen35.nextn_predict_layers": 1}
    metadata.pop("qwen35.attention.recurrent_layers", None)
    both = gg.Model(dataclasses.replace(seeing, metadata=metadata, tensors=seeing.tensors | head))

    picture = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    messages = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}]
    llm = gg.LLM(both, **EXACT)
    prompt = llm.encode(messages)
    done = llm.generate(prompt, max_tokens=10, **GREEDY)
    assert done.token_ids == gg.LLM(both, draft=False, **EXACT).generate(prompt, max_tokens=10, **GREEDY).token_ids
    context = both.context(**EXACT)
    context.decode(prompt)
    logits = context.trace(done.token_ids, "draft_output")["draft_output"]
    assert len(asked) > 5
    assert all(guess == logits[len(tokens) - len(prompt.ids) - 1].argmax() for tokens, guess in asked)


@pytest.mark.parametrize("name", HEADS)
def test_an_answer_may_fill_a_quantized_cache(name, asked):
    options = {"n_ctx": 40, "type_k": "q8_0" if name != GLM_LITE else "f16"}
    llm = drafting(name, **options)
    llm.generate(random_tokens(30, 5), max_tokens=2, **GREEDY)  # a stored prefix that must give way
    done = llm.generate(PROMPT, **GREEDY)
    assert done.token_ids == gg.LLM(model(name), draft=False, **EXACT | options).generate(PROMPT, **GREEDY).token_ids
    assert done.completion_tokens == 20


def scripted(monkeypatch, is_right):
    """An answer that never repeats, from a head that is sure of itself. Gives it, and how many guesses were made."""
    script = [*PROMPT, *(token for token in range(3, 384) if token not in PROMPT)]
    counter = itertools.count()

    def ask(self, tokens, limit):
        for position in range(len(tokens), len(tokens) + limit):
            next(counter)
            yield Guess(script[position] if is_right(position) else 0, 0.95)

    def saying(tokens, logits):
        return np.where(np.arange(len(logits)) == script[len(tokens)], 0, -np.inf)

    monkeypatch.setattr(HeadDrafter, "_ask", ask)
    monkeypatch.setattr(HeadDrafter, "_cost", lambda self, tokens: 0.08)
    llm = drafting(GLM)
    monkeypatch.setattr(llm._drafting, "_prices", llm._drafting._prices._replace(knee=6, per_token=0))
    return llm.generate(PROMPT, max_tokens=300, logits_processors=[saying], **GREEDY), next(counter)


def test_a_head_that_is_never_right_is_seldom_asked(monkeypatch):
    done, n_guesses = scripted(monkeypatch, lambda position: False)
    assert n_guesses < 45
    assert done.drafted_tokens < 10


def test_a_head_that_starts_badly_gets_another_chance(monkeypatch):
    done, _ = scripted(monkeypatch, lambda position: position > 60)
    assert done.accepted_tokens > 100


def test_a_shortlist_has_the_first_tokens_and_the_characters(monkeypatch, asked):
    monkeypatch.setattr("pyggml.runtime.speculate.shortlist.N_FIRST", 30)
    monkeypatch.setattr("pyggml.runtime.speculate.shortlist.CHARACTERS", "xyz")
    llm = drafting(GLM)
    ids = [*range(30), *(llm.tokenizer.encode(character, add_special=False)[0] for character in "xyz")]
    bias = dict.fromkeys(set(range(384)).difference(ids), -np.inf)
    llm.generate(ids, max_tokens=10, logit_bias=bias, **GREEDY)
    assert max(ids) > 30
    assert len(asked) > 2
    assert all(guess == ids[traced(GLM, tokens)[-1, ids].argmax()] for tokens, guess in asked)


@pytest.mark.parametrize("lost", ["blk.4.", "blk.4.nextn.hnorm", "blk.4.ffn_up"])
def test_a_file_that_declares_a_head_and_lacks_it_runs(lost):
    names = [name for name in model(QWEN).weights if name.startswith(lost)]
    llm = gg.LLM(changed(QWEN, tensors=dict.fromkeys(names)))
    tokens, logits = expected(QWEN)
    assert_close(llm.context.decode(tokens, n_logits=None), logits)
    with pytest.raises(ValueError, match="no tensor is named 'draft_output'"):
        llm.context.trace(tokens, "draft_output")


def test_a_head_is_no_model():
    with pytest.raises(gg.ModelError, match="give it as draft= or -md"):
        gg.load(ASSISTANT)

"""Filling in the middle through /infill, /v1/completions and /api/generate, and llama-server's /props."""

import json
import re

import numpy as np
import openai
import pytest

import pyggml as gg
from pyggml.api.llama_server.caution import Caution
from pyggml.formats import open_model
from pyggml.text.gaps import Gap, gap_prompt, has_gap_tokens
from tests.formats.files import REFERENCE, checkpoint_copy, write_gguf
from tests.server.test_keep_alives import posted
from tests.server.test_ollama import ollama_of, post
from tests.text.chats import ASKED

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"]

# As llama.vim sends it.
VIM = {
    "id_slot": 0,
    "input_prefix": "a\n",
    "input_suffix": "\nc\n",
    "input_extra": [{"text": "x\n", "time": [1, 2], "filename": "f.py"}],
    "prompt": "b",
    "n_predict": 128,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 0,
    "response_fields": ["content", "timings/predicted_n", "truncated"],
}
CHAT_ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]
BARE = {"input_prefix": "a", "input_suffix": "b"}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """The small Qwen 2, with its last tokens given over to StarCoder's markers, which are not marked as special."""
    folder = checkpoint_copy(tmp_path_factory.mktemp("coder"), "qwen2")
    file = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    for marker in MARKERS:
        id = file["model"]["vocab"].pop("".join(file["model"]["merges"].pop()))
        file["model"]["vocab"][marker] = id
        file["added_tokens"].append(file["added_tokens"][0] | {"id": id, "content": marker, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(file), "utf-8")
    with gg.LLM(folder, n_threads=1, n_ctx=256) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with ollama_of(llm) as client:
        yield client


def through_each_route(client, prefix, suffix):
    yield lambda: client.other.completions.create(model="m", prompt=prefix, suffix=suffix).choices[0].text
    yield lambda: client.generate("m", prefix, suffix=suffix).response
    yield lambda: post(client, "/infill", input_prefix=prefix, input_suffix=suffix)[1]["content"]


@pytest.mark.parametrize("end", ["</s>", "<file_sep>", "<fim_prefix>"])
def test_every_route_writes_one_prompt_and_stops_at_the_gaps_end(client, prompts, say, end):
    for ask in through_each_route(client, "a", "b"):
        say(f" X\n{end}Y")
        assert ask() == " X\n"
    assert prompts == ["<fim_prefix>a<fim_suffix>b<fim_middle>"] * 3


def test_markers_in_a_file_stay_text(llm):
    text = "".join([*MARKERS, "</s>"])
    prompt, _ = gap_prompt(llm.tokenizer, Gap(text, text))
    assert llm.tokenizer.decode(prompt.ids) == text * 2


def test_llama_vim_gets_the_fields_that_it_names_in_the_form_that_it_searches(client, prompts, say, caplog):
    say("XY")
    with posted(client.other, "/infill", **VIM) as response:
        raw = response.read().decode()
    assert re.search(r'"content"\s*:"', raw)
    assert json.loads(raw) == {"content": "XY", "timings/predicted_n": 2, "truncated": False}
    project = "<repo_name>project\n<file_sep>f.py\nx\n<file_sep>current\n"
    assert prompts == [f"{project}<fim_prefix>a\nb<fim_suffix>\nc\n<fim_middle>"]
    assert not caplog.messages


def test_files_that_are_sent_ahead_are_not_computed_again(llm, client):
    extra = {"input_extra": [{"text": "zq " * 20}], "samplers": []}
    assert post(client, "/infill", input_prefix="", input_suffix="", n_predict=0, **extra)[1]["content"] == ""
    timings = post(client, "/infill", **BARE, n_predict=1, **extra)[1]["timings"]
    assert timings["prompt_n"] <= 5 < 20 < timings["cache_n"]


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ({"n_indent": 2}, "X\n  Y\n "),
        ({"n_indent": 3}, "X\n  "),
        ({"t_max_predict_ms": 1e-9}, "X\n"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_line_that_is_indented_too_little_or_comes_too_late_ends_it(client, say, limit, text, stream):
    say("X\n  Y\n Z\nW")
    with posted(client.other, "/infill", **BARE, **limit, stream=stream) as response:
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]
    assert "".join(chunk["content"] for chunk in chunks) == text
    assert (chunks[-1]["stop"], chunks[-1]["stop_type"]) == (True, "limit")


def test_what_is_farthest_from_the_gap_is_cut(llm, client, prompts):
    files = [{"text": "old" * 999}, {"text": "new"}]
    assert post(client, "/infill", **BARE, input_extra=files, n_predict=1)[1]["truncated"]
    assert ("old" in prompts[0], "new" in prompts[0]) == (False, True)

    long = {"input_prefix": "0" * 999 + "a", "input_suffix": "b" + "1" * 999}
    body = post(client, "/infill", **long, input_extra=files, n_predict=8)[1]
    assert re.fullmatch("<fim_prefix>0+a<fim_suffix>b1+<fim_middle>", prompts[1])
    assert body["tokens_evaluated"] == llm.max_length - 8
    with pytest.raises(openai.BadRequestError, match="context holds"):  # OpenAI's route never cuts
        client.other.completions.create(model="m", prompt="0" * 999, suffix="b")


@pytest.mark.parametrize(
    ("chances", "chosen"),
    [
        ({"a": 0.6, "b": 0.4}, "a"),
        ({"a": 0.8, "</s>": 0.2}, "</s>"),
        (dict.fromkeys("abcdefgh", 0.125), "</s>"),
        ({"x": 0.4, " t": 0.35, " ": 0.25}, " t"),
    ],
)
def test_the_infill_sampler_ends_where_the_model_is_unsure(llm, chances, chosen):
    def id_of(text):
        (id,) = llm.tokenizer.encode(text, add_special=False, parse_special=True)
        return id

    logits = np.full(llm.model.n_vocab, -50, np.float32)
    for text, chance in chances.items():
        logits[id_of(text)] = np.log(chance)
    Caution(llm.tokenizer, {id_of("</s>")}, 40, 0.99)((), logits)
    assert logits.argmax() == id_of(chosen)


@pytest.mark.parametrize(
    ("names", "keys", "pieces"),
    [
        ("P S M", ("fim_pre", "fim_suf", "fim_mid"), "<s> P ▁ a S b M"),
        ("P S M", ("prefix", "suffix", "middle"), "<s> P ▁ a S b M"),
        ("▁<PRE> ▁<SUF> ▁<MID>", (), "<s> ▁<PRE> ▁ a ▁<SUF> b ▁<MID>"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", ("prefix", "suffix", "middle"), "<s> [SUFFIX] b [PREFIX] ▁ a"),
    ],
)
def test_a_gguf_file_gives_the_markers_by_key_or_by_text(tmp_path, names, keys, pieces):
    tokens = ["<unk>", "<s>", "</s>", *names.split(), "▁", "a", "b", "☺"]
    values = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 4, 4, 4, 1, 1, 1, 1]}
    values |= {f"{key}_token_id": id for id, key in enumerate(keys, 3)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    write_gguf(tmp_path / "m.gguf", {"general.architecture": "llama"} | metadata)
    prompt, _ = gap_prompt(gg.Tokenizer.load(tmp_path / "m.gguf"), Gap("a", "b"))
    assert [tokens[id] for id in prompt.ids] == pieces.split()
    assert has_gap_tokens(open_model(tmp_path / "m.gguf"))


def test_a_model_without_the_markers_is_refused_by_name():
    with gg.LLM(REFERENCE / "qwen2", n_threads=1) as plain, ollama_of(plain) as client:
        for path, body in (("/infill", BARE), ("/v1/completions", {"prompt": "a", "suffix": "b"})):
            status, refusal = post(client, path, **body)
            assert (status, "no fill-in-the-middle tokens" in refusal["error"]["message"]) == (400, True)
        assert "insert" not in client.show("m").capabilities


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "echo": True}),
        ("/v1/completions", {"prompt": [70]}),
        ("/api/generate", {"prompt": "a", "context": [70]}),
        *[(path, {"messages": ASKED, "input": "a", "max_tokens": 1}) for path in CHAT_ROUTES],
    ],
)
def test_a_suffix_is_refused_where_it_has_no_meaning(client, path, body):
    status, refusal = post(client, path, **body, suffix="b")
    assert (status, "suffix" in str(refusal)) == (400, True)


def test_editors_learn_what_the_model_can_do(llm, client):
    shown = client.show("m")
    assert ("insert" in shown.capabilities, ".Suffix" in shown.template) == (True, True)
    props = client._client.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["model_path"]) == (llm.max_length, "m")

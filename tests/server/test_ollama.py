"""Ollama's routes, through its own client and with the bodies that apps send."""

import base64
import contextlib
import json
import threading

import numpy as np
import ollama
import pytest

import pyggml as gg
from pyggml.api import ROUTES, Served, parse
from pyggml.api.pictures import has_pictures
from pyggml.batch.worker import Worker
from pyggml.server import exchange
from pyggml.server.registry import Loader, Registry, Room
from tests.runtime.encoders import FOLDER, TEXTS
from tests.server.test_keep_alives import opening_after, posted
from tests.server.test_stress import client_of
from tests.text.chat.test_pictures import SEEING, WIDE
from tests.text.chats import ASKED, TEMPLATES, TOOLS, saying, tagged_checkpoint

GREEDY = {"temperature": 0, "num_predict": 6}


@contextlib.contextmanager
def ollama_of(models):
    """Ollama's client, with OpenAI's for the same server as its `.other`."""
    with client_of(models) as other:
        client = ollama.Client(host=f"http://127.0.0.1:{other.base_url.port}", trust_env=False, timeout=120)
        client.other = other
        with contextlib.closing(client._client):
            yield client


def post(client, path, **body):
    with posted(client.other, path, **body) as response:
        return response.status, json.loads(response.read())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tagged_checkpoint(tmp_path_factory.mktemp("tagged"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["json in tags"])
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with gg.LLM(folder, n_threads=1, n_ctx=1024) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with ollama_of(llm) as client:
        yield client


def test_a_chat_answers_as_the_library_does_whole_or_streamed(llm, client):
    want = llm.chat(ASKED, temperature=0, max_tokens=6, logprobs=2)
    whole = client.chat("m", ASKED, options=GREEDY, logprobs=True, top_logprobs=2)
    parts = list(client.chat("m", ASKED, options=GREEDY, logprobs=True, stream=True))
    assert whole.message.content == "".join(part.message.content for part in parts) == want.text
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for last in (whole, parts[-1]):
        assert (last.done_reason, last.prompt_eval_count, last.eval_count) == ("length", want.prompt_tokens, 6)
        assert last.total_duration > last.load_duration + last.prompt_eval_duration + last.eval_duration
    for entries in (whole.logprobs, [entry for part in parts for entry in part.logprobs or ()]):
        np.testing.assert_allclose([e.logprob for e in entries], [e.logprob for e in want.logprobs], atol=1e-2)
    assert len(whole.logprobs[0].top_logprobs) == 2


def test_it_streams_lines_unless_told_not_to(client, say):
    say("XY")
    with posted(client.other, "/api/generate", prompt="a") as response:
        assert response.headers["content-type"] == "application/x-ndjson"
        assert [json.loads(line)["response"] for line in response] == ["X", "Y", ""]


def test_a_silent_stream_gets_chunks_that_add_nothing(llm, client, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    gate = threading.Event()
    processors = [lambda tokens, logits: gate.wait(60) and None, saying(llm.tokenizer, "XY")]
    monkeypatch.setitem(llm.defaults, "logits_processors", processors)
    texts = [part.message.content for part in opening_after(3, client.chat("m", ASKED, stream=True), gate)]
    assert (texts[:3], "".join(texts)) == (["", "", ""], "XY")


def test_a_failure_in_a_stream_is_an_error_to_the_client(llm, client, monkeypatch):
    monkeypatch.setitem(llm.defaults, "logits_processors", [lambda tokens, logits: logits[:1]])
    with pytest.raises(ollama.ResponseError, match="logits processor"):
        list(client.chat("m", ASKED, stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_and_calls_have_fields_of_their_own(client, say, stream):
    def weather(city: str, days: int | str | None = None):
        """The forecast."""

    say('<think>Hm</think><use>{"name": "weather", "input": {"city": "Oslo"}}</use>')
    answer = client.chat("m", ASKED, tools=[weather], think=True, stream=stream)
    parts = list(answer) if stream else [answer]
    (call,) = [call.function for part in parts for call in part.message.tool_calls or ()]
    assert (call.name, call.arguments, parts[-1].done_reason) == ("weather", {"city": "Oslo"}, "stop")
    assert "".join(part.message.thinking or "" for part in parts) == "Hm"


def test_results_are_tied_to_their_calls_by_the_tools_name(client, prompts):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "now", "weather")]
    results = [("now", "2nd"), ("weather", "1st"), (None, "3rd")]
    messages = [*ASKED, {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_name": name, "content": text} for name, text in results]
    client.chat("m", messages, tools=TOOLS, options=GREEDY)
    assert "tool:1st</s><|from|>tool:2nd</s><|from|>tool:3rd</s>" in prompts[0]


@pytest.mark.parametrize(
    ("think", "shown"), [(None, "/"), (True, "True/"), (False, "False/none"), ("max", "True/high")]
)
def test_think_reaches_the_template(llm, client, prompts, monkeypatch, think, shown):
    monkeypatch.setattr(llm.tokenizer, "chat_template", "{{ enable_thinking }}/{{ reasoning_effort }}")
    post(client, "/api/chat", messages=ASKED, think=think, options=GREEDY, stream=False)
    assert prompts == [shown]


def test_a_last_message_of_the_assistant_is_continued(client, prompts):
    for start in ("It ", ""):
        client.chat("m", [*ASKED, {"role": "assistant", "content": start}], options=GREEDY)
        assert prompts[-1] == f"<|from|>user:Rain?</s><|from|>assistant:{start}"


def test_format_holds_the_answer_to_json(client):
    assert client.generate("m", "a", format={"const": 7}).response.strip() == "7"
    assert client.chat("m", ASKED, format="json", options=GREEDY).message.content.lstrip().startswith("{")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_predict": -1}, "XYZ"),
        ({"num_predict": -2, "num_ctx": 128_000, "num_gpu": 99, "use_mmap": False, "mirostat": 0}, "XYZ"),
        ({"num_predict": 0}, "XYZ"),
        ({"num_predict": 2}, "XY"),
        ({"stop": ["Y"], "repeat_last_n": 0, "repeat_penalty": 1e9, "top_k": 0, "seed": -1}, "X"),
    ],
)
def test_options_end_an_answer_or_do_no_harm(client, say, caplog, options, text):
    say("XYZ")
    assert client.generate("m", "a", options=options).response == text
    assert "unknown field" not in caplog.text


def test_a_seed_repeats_an_answer(client):
    first, again, other = (client.generate("m", "a", options={"seed": n, "num_predict": 9}) for n in (1, 1, 2))
    assert first.response == again.response != other.response


def test_every_option_of_the_client_is_known(caplog):
    neutral = dict.fromkeys(ollama.Options.model_fields, 1) | {"mirostat": 0, "stop": ["a"]}
    parse(ROUTES["/api/chat"], {"options": neutral})
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"options": {"temperature": -1}}, "temperature"),
        ({"template": "[INST] {{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Be brief."}, "system"),
        ({"suffix": "b"}, "fill-in-the-middle"),
        ({"context": [10**9]}, "token"),
        ({"context": [10**30]}, "token"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, named):
    status, body = post(client, "/api/generate", prompt="a", **fields)
    assert (status, list(body)) == (400, ["error"])
    assert named in body["error"]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"system": "S"}, "<|from|>system:S</s><|from|>user:a</s><|from|>assistant:"),
        ({"raw": True}, "a"),
        ({"template": "{{ .Prompt }}"}, "a"),
    ],
)
def test_generate_asks_a_question_or_continues_a_text(client, prompts, fields, prompt):
    client.generate("m", "a", options=GREEDY, **fields)
    assert prompts == [prompt]


def test_a_base_model_continues_the_prompt(llm, client, prompts, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "chat_template", None)
    client.generate("m", "a", options=GREEDY)
    assert prompts == ["a"]


def test_context_makes_the_prompt_of_the_whole_conversation(client, prompts, say):
    say("XY")
    client.generate("m", "b", context=client.generate("m", "a").context)
    assert prompts[1] == "<|from|>user:a</s><|from|>assistant:XY</s><|from|>user:b</s><|from|>assistant:"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/chat", {"messages": [*ASKED, {"role": "assistant", "content": "Yes, a lot."}] * 150 + ASKED}),
        ("/api/generate", {"prompt": "Rain?", "context": [70] * 2000}),
    ],
)
def test_the_oldest_turns_go_unless_truncate_is_off(client, prompts, path, fields):
    fields = fields | {"stream": False, "options": GREEDY}
    assert post(client, path, **fields)[1]["eval_count"] == 6
    assert prompts[0].endswith("user:Rain?</s><|from|>assistant:")
    status, body = post(client, path, **fields, truncate=False)
    assert (status, "the context holds" in body["error"]) == (400, True)


def test_nothing_is_dropped_for_a_client_that_counts_on_a_longer_context(folder):
    with gg.LLM(folder, n_threads=1, n_ctx=32) as short:
        ask = parse(ROUTES["/api/chat"], {"messages": ASKED * 20, "options": {"num_ctx": 8192}})
        with pytest.raises(gg.ContextFullError, match="larger n_ctx"):
            ask.reply(Served(short, "m"))


def test_pictures_are_bare_base64_and_come_before_the_text():
    padded = WIDE.read_bytes() + bytes(1 << 20)  # over the limit for a body's text
    parts = [{"type": "image", "image": WIDE}, {"type": "text", "text": "What?"}]
    with gg.LLM(SEEING, n_ctx=2048, n_threads=1) as llm, ollama_of(llm) as client:
        want = llm.chat([{"role": "user", "content": parts}], temperature=0, max_tokens=6)
        chat = client.chat("m", [{"role": "user", "content": "What?", "images": [padded]}], options=GREEDY)
        first = client.generate("m", "What?", images=[padded], options=GREEDY)
        assert chat.message.content == first.response == want.text
        assert chat.prompt_eval_count == want.prompt_tokens > len(first.context)
        assert client.generate("m", "And?", images=[padded], context=first.context, options=GREEDY).done
        assert "vision" in client.show("m").capabilities
        assert post(client, "/api/generate", prompt="a", images=[str(WIDE)])[0] == 400  # a path is never opened
    assert has_pictures(json.dumps({"images": [base64.b64encode(padded).decode()]}).encode())


def test_embeddings_are_those_of_sentence_transformers():
    want = np.load(FOLDER / "expected.npz")["bert"]
    with gg.Encoder(FOLDER / "bert", n_threads=1) as encoder, ollama_of(encoder) as client:
        got = client.embed("m", TEXTS, options={"mirostat": 2})
        np.testing.assert_allclose(got.embeddings, want / np.linalg.norm(want, axis=1, keepdims=True), atol=1e-4)
        (short,) = client.embed("m", TEXTS[0], dimensions=8).embeddings
        np.testing.assert_allclose(short, want[0, :8] / np.linalg.norm(want[0, :8]), atol=1e-3)
        np.testing.assert_allclose(client.embeddings("m", TEXTS[0]).embedding, want[0], atol=1e-4)
        assert (client.embed("m", "").embeddings, client.embeddings("m", "").embedding) == ([], [])
        with pytest.raises(ollama.ResponseError, match="tokens"):
            client.embed("m", "a " * 999, truncate=False)


def test_a_model_is_shown_with_its_capabilities_and_the_servers_context(llm, client):
    shown = client.show("any")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == llm.max_length
    assert post(client, "/api/show", name="m")[1]["parameters"] == f"num_ctx {llm.max_length}"
    version = client._client.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # or VS Code's Copilot refuses the server
    assert client._client.head("/").status_code == 200  # the heartbeat of Ollama's own command


def test_models_are_listed_loaded_and_unloaded(folder):
    models = Registry.of_named([str(folder), str(FOLDER / "bert")], ["a", "b"], Loader(llm={"n_threads": 1}), Room())
    with contextlib.closing(models), ollama_of(models) as client:

        def loaded():
            return [model.model for model in client.ps().models]

        assert [(m.model, m.details.family) for m in client.list().models] == [("a", "qwen2"), ("b", "bert")]
        assert (client.show("b:latest").capabilities, loaded()) == (["embedding"], [])
        assert (client.chat("a").done_reason, loaded()) == ("load", ["a"])
        assert (client.generate("a", keep_alive="0s").done_reason, loaded()) == ("unload", [])
        assert (client.generate("a", "a", options=GREEDY, keep_alive="5m").done, loaded()) == (True, ["a"])
        assert (len(client.embed("b", "a", keep_alive=0).embeddings), loaded()) == (1, ["a"])
        with pytest.raises(ollama.ResponseError, match="choose one of a, b") as caught:
            client.show("c")
        assert caught.value.status_code == 404


def test_a_lone_model_stays_loaded(client):
    assert client.chat("m", [{"role": "assistant", "content": ""}]).done_reason == "load"
    assert client.generate("m", keep_alive=0).done_reason == "load"
    assert client.generate("m", "a", options=GREEDY).done


@pytest.mark.parametrize("method", ["pull", "push", "create", "delete", "copy"])
def test_no_request_changes_the_models(client, method):
    arguments = ("m", "n") if method == "copy" else ("m",)
    with pytest.raises(ollama.ResponseError, match=r"^a request cannot make this server"):
        getattr(client, method)(*arguments)


def test_a_batch_row_is_answered_whole(llm, folder):
    row = {"custom_id": "a", "url": "/api/chat", "body": {"messages": ASKED, "options": GREEDY}}
    with contextlib.closing(Worker(folder, n_threads=1)) as worker:
        (line,) = worker.results([json.dumps(row)])
    want = llm.chat(ASKED, temperature=0, max_tokens=6)
    assert json.loads(line)["response"]["body"]["message"]["content"] == want.text

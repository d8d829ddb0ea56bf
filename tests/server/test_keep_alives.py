"""What clients and the log get while the model has nothing to say."""

import http.client
import json
import logging
import threading
import time

import anthropic
import openai
import pydantic
import pytest

import pyggml as gg
from pyggml.server import exchange
from tests.server.test_agents import root
from tests.server.test_stress import client_of
from tests.text.chats import ASKED, TEMPLATES, saying, tagged_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with gg.LLM(tagged_checkpoint(tmp_path_factory.mktemp("tagged")), n_threads=1, n_ubatch=32) as llm:
        llm.tokenizer.chat_template = TEMPLATES["json in tags"]
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with client_of(llm) as client:
        yield client


@pytest.fixture
def gate(llm, monkeypatch):
    """The model stands still in its step until this is set, and then says XY."""
    for name in ("KEEP_ALIVE_SECONDS", "PROGRESS_SECONDS", "PATIENCE_SECONDS"):
        monkeypatch.setattr(exchange, name, 0.01)
    gate = threading.Event()

    def wait(tokens, logits):
        assert gate.wait(60)

    monkeypatch.setitem(llm.defaults, "logits_processors", [wait, saying(llm.tokenizer, "XY")])
    yield gate
    gate.set()


def opening_after(n_events, events, gate):
    """All the events. The model goes on only once so many have come."""
    taken = []
    for event in events:
        taken.append(event)
        if len(taken) == n_events:
            gate.set()
    return taken


def posted(client, path, **body):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", path, json.dumps(body), {"connection": "close"})
    return connection.getresponse()


def test_a_chat_gets_empty_deltas_and_its_role_once(client, gate):
    with client.chat.completions.stream(model="m", messages=ASKED) as stream:
        chunks = opening_after(3, (event.chunk for event in stream if event.type == "chunk"), gate)
        message = stream.get_final_completion().choices[0].message
    assert [chunk.choices[0].delta.to_dict() for chunk in chunks[:3]] == [{"role": "assistant"}, {}, {}]
    assert (message.role, message.content) == ("assistant", "XY")
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_completion_gets_empty_texts(client, gate):
    chunks = opening_after(3, client.completions.create(model="m", prompt="a", stream=True), gate)
    texts = [chunk.choices[0].text for chunk in chunks]
    assert texts[:3] == ["", "", ""]
    assert "".join(texts) == "XY"


def test_a_response_stays_in_progress_with_its_events_numbered(client, gate):
    with client.responses.stream(model="m", input="Rain?") as stream:
        events = opening_after(5, stream, gate)
        assert stream.get_final_response().output_text == "XY"
    assert [event.type for event in events[:5]] == ["response.created"] + 4 * ["response.in_progress"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.completed"
    pydantic.TypeAdapter(openai.types.responses.ResponseInProgressEvent).validate_python(events[4].to_dict())


def test_a_message_gets_pings(client, gate):
    with posted(client, "/v1/messages", messages=ASKED, max_tokens=9, stream=True) as response:
        names = opening_after(3, (line.split()[1] for line in response if line.startswith(b"event:")), gate)
    assert names[:3] == [b"message_start", b"ping", b"ping"]
    assert names[-1] == b"message_stop"


def test_a_whole_response_starts_with_white_space(client, gate):
    with posted(client, "/v1/chat/completions", messages=ASKED) as response:
        start = response.read(2)
        gate.set()
        body = json.loads(start + response.read())
    assert start == b"  "
    assert body["choices"][0]["message"]["content"] == "XY"


def test_a_refusal_keeps_its_status_however_long_it_takes(client, gate, llm, monkeypatch):
    encode = llm.encode
    monkeypatch.setattr(llm, "encode", lambda *given, **options: time.sleep(0.1) or encode(*given, **options))
    with anthropic.Anthropic(base_url=root(client), api_key="none") as claude, pytest.raises(anthropic.BadRequestError):
        claude.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": "X" * 9000}])


def test_a_failure_after_the_status_cannot_pass_for_an_answer(client, gate, llm):
    llm.defaults["logits_processors"].append(lambda tokens, logits: 1 / 0)
    with posted(client, "/v1/chat/completions", messages=ASKED) as response:
        gate.set()
        with pytest.raises(http.client.IncompleteRead) as cut:
            response.read()
    assert json.loads(cut.value.partial)["error"]["type"] == "server_error"


def test_the_log_shows_a_prompt_that_runs_and_one_that_waits(client, gate, llm, caplog, monkeypatch):
    decoder = llm._open().decoder
    decode = decoder.decode

    def stalling(*given):
        decode(*given)
        assert gate.wait(60)

    def await_line(end):
        deadline = time.monotonic() + 60
        while not any(line.endswith(end) for line in caplog.messages):
            assert time.monotonic() < deadline, caplog.messages
            time.sleep(0.01)

    llm.forget()
    monkeypatch.setattr(decoder, "decode", stalling)
    with caplog.at_level(logging.INFO, "pyggml.server"), posted(client, "/v1/completions", prompt=[5] * 128) as first:
        await_line("32 of 128 prompt tokens (25%)")
        with posted(client, "/v1/completions", prompt=[6] * 7) as second:
            await_line("7 prompt tokens are waiting for their turn")
            gate.set()
            assert [json.load(response)["usage"]["prompt_tokens"] for response in (first, second)] == [128, 7]


def test_a_client_that_leaves_a_late_response_frees_its_place(client, gate, llm):
    def n_requests():
        return client.get(root(client) + "/health", cast_to=object)["requests"]

    with posted(client, "/v1/chat/completions", messages=ASKED, ignore_eos=True) as response:
        assert response.read(1) == b" "
        assert n_requests() == 1
    gate.set()
    deadline = time.monotonic() + 60
    while n_requests():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert llm.n_requests == 0

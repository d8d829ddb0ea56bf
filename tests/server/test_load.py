"""Whatever one request costs, the others go on. These count work and memory; `benchmarks/load.py` takes times."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest

import pyggml as gg
from pyggml.api import ROUTES, ApiError, Served, json_text, parse
from pyggml.server import exchange
from pyggml.text.constrain import constraint
from tests.server.test_api import HELLO, MODEL, TEMPLATE, chat, raw, serving
from tests.server.test_stress import client_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def llm():
    with gg.LLM(MODEL, n_ctx=100_000, n_threads=1) as llm:
        llm.tokenizer.chat_template = TEMPLATE
        yield llm


@pytest.mark.slow
def test_a_schema_that_never_compiles_is_refused_and_the_next_one_works(llm, monkeypatch):
    monkeypatch.setattr(constraint, "MAX_COMPILE_SECONDS", 0.3)
    schema = {"type": "object", "patternProperties": {f"^k{i}_[a-z]+$": {"type": "integer"} for i in range(1400)}}
    with client_of(llm) as client:
        with pytest.raises(openai.BadRequestError, match="over the limit"):
            chat(client, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}})
        assert chat(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [0] * 1000}),
        ("/v1/chat/completions", {"messages": HELLO, "stop": [0] * 60}),
        ("/v1/chat/completions", {"messages": HELLO, "logit_bias": dict.fromkeys(map(str, range(1000)), "x")}),
        ("/v1/completions", {"prompt": [[None] * 100] * 100}),
        ("/v1/responses", {"input": [0] * 1000}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "system": [0] * 1000}),
    ],
)
def test_checking_a_body_stops_at_the_first_bad_item(route, body):
    with pytest.raises(pydantic.ValidationError) as invalid:
        ROUTES[route].model_validate(body)
    assert invalid.value.error_count() <= 2
    with pytest.raises(ApiError):
        parse(ROUTES[route], json.dumps(body).encode())


def test_a_long_response_is_written_in_small_parts_between_which_others_run(llm, monkeypatch):
    sizes, dumps = [], json.dumps
    body = {"messages": HELLO, "n": 16, "top_logprobs": 20, "max_tokens": 8, "ignore_eos": True}
    whole = parse(ROUTES["/v1/chat/completions"], body).reply(Served(llm, "m")).whole()
    monkeypatch.setattr(json, "dumps", lambda value, **how: sizes.append(len(text := dumps(value, **how))) or text)
    choices = json.loads(json_text(whole))["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [8] * 16
    assert max(sizes) < 3000


@pytest.mark.slow
def test_eight_huge_prompts_are_refused_in_little_memory():
    text = "a b, " * 200_000
    asks = [
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", {"messages": [HELLO[0] | {"content": text}]}),
    ]
    with serving("-c", "512") as (process, client), ThreadPoolExecutor(8) as pool:
        server, sizes = psutil.Process(process.pid), []
        answers = [pool.submit(raw, client, "POST", path, json.dumps(body)) for path, body in asks * 4]
        while not sizes or not all(answer.done() for answer in answers):
            sizes.append(server.memory_info().rss)
            time.sleep(0.01)
        assert {answer.result()[1]["error"]["code"] for answer in answers} == {"context_length_exceeded"}
        assert max(sizes) - sizes[0] < 150 << 20


@pytest.mark.slow
def test_a_client_that_stops_reading_loses_its_place(llm, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_STALL_SECONDS", 0.2)
    body = json.dumps({"messages": HELLO, "stream": True, "ignore_eos": True, "top_logprobs": 20, "n": 8})
    with client_of(llm) as client, socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idle.connect((client.base_url.host, client.base_url.port))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        idle.sendall(f"{head}\r\n\r\n{body}".encode())
        assert idle.recv(12) == b"HTTP/1.1 200"
        deadline = time.monotonic() + 60
        while raw(client, "GET", "/health")[1]["requests"]:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert llm.n_requests == 0

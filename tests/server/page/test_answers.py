"""The page's routes, without a browser."""

import json
import math
import urllib.error
import urllib.request

import pytest

from pyggml.api import Served, parse
from pyggml.server.page.answers import PageAsk
from tests.server.page.user import serving
from tests.text.chats import ASKED


def reply_of(llm, **fields):
    return parse(PageAsk, {"messages": ASKED} | fields).reply(Served(llm, "m"))


def spans_in(events):
    return [span for event in events for span in event.get("spans", ())]


def fetch(url, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, body and json.dumps(body).encode()) as response:
            return response.status, response.headers
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.headers


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_each_character_has_the_tokens_that_spell_it(llm, script, runs_ahead):
    said = "<think>\nk€\n</think>\n\nk 😀 <b>"
    script.say(said)
    done = llm.generate(ASKED, logprobs=5)
    script.say(said)
    reply = reply_of(llm)
    if runs_ahead:  # as when another request's thread runs the steps
        llm.generate([5], max_tokens=100, ignore_eos=True, logits_processors=[])
        assert reply.answers.streams[0].completion
    spans = spans_in(reply.chunks())

    assert "".join(span["text"] for span in spans if span["is_thought"]) == "k€"
    assert "".join(span["text"] for span in spans if not span["is_thought"]) == "k 😀 <b>"
    # The probabilities of the tokens that hold each byte of what was said.
    entries = [entry for entry in done.logprobs for _ in llm.tokenizer.piece(entry.id)]
    for text, before in [("k", "<think>\n"), ("€", "<think>\nk"), ("😀", said.partition("😀")[0])]:
        start = len(before.encode())
        expected = [math.exp(entry.logprob) for entry in entries[start : start + len(text.encode())]]
        span = next(span for span in spans if span["text"] == text)
        assert [token["probability"] for token in span["tokens"]] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_random_bytes_give_the_librarys_text_and_counts(llm, seed):
    events = list(reply_of(llm, seed=seed, temperature=3).chunks())
    done = llm.generate(ASKED, seed=seed, temperature=3, logprobs=5)
    assert "".join(span["text"] for span in spans_in(events)) == done.text
    assert events[0] == {"type": "start", "n_prompt": done.prompt_tokens, "n_context": llm.max_length}
    assert (events[-1]["n_tokens"], events[-1]["cut_off"]) == (done.completion_tokens, done.cut_off)


def test_only_the_files_need_no_key(llm):
    with serving(llm, api_key="none") as url:
        for path in ("", "page/main.js"):
            status, headers = fetch(url + path)
            assert (status, headers["x-content-type-options"]) == (200, "nosniff")
            policy = headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
        assert fetch(url + "page/routes.py")[0] == 404
        assert fetch(url + "page/models")[0] == 401
        assert fetch(url + "page/markdown", {"text": "a"})[0] == 401
        assert fetch(url + "page/chat", {"messages": ASKED})[0] == 401

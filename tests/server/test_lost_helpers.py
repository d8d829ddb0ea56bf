"""A helper process that dies through no fault of the request."""

import errno
import signal
import sys

import openai
import pytest

import pyggml as gg
from pyggml.text import isolated
from pyggml.text.chat import template
from tests.formats.files import REFERENCE
from tests.server.test_stress import client_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="it sends signals"),
]

HELLO = [{"role": "user", "content": "Hello"}]


def kill_helpers(monkeypatch, name, n_times, naming=b""):
    """Has the next helpers die when they are given a job with the bytes `naming`. The result lists those that did."""
    ask, killed = isolated._Helper.ask, []

    def asked(helper, order):
        if len(killed) < n_times and naming in order:
            killed.append(helper)
            helper.process.send_signal(signal.Signals[name])
            helper.process.wait(60)
        return ask(helper, order)

    monkeypatch.setattr(isolated._Helper, "ask", asked)
    return killed


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGUSR1", "SIGABRT"])  # under nohup, SIGHUP would be ignored
def test_a_job_whose_helper_is_killed_is_tried_again(monkeypatch, name):
    killed = kill_helpers(monkeypatch, name, 2)
    assert template.render("{{ 6 * 7 }}", {}) == "42"
    assert len(killed) == 2


def test_a_job_that_is_out_of_time_is_not_tried_again(monkeypatch):
    killed = kill_helpers(monkeypatch, "SIGPROF", 9)
    with pytest.raises(template.TemplateLimitError):
        template.render("{{ 1 }}", {})
    assert len(killed) == 1


def test_a_helper_that_cannot_start_is_no_fault_of_the_template(monkeypatch):
    def take(pool):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(isolated._Pool, "take", take)
    with pytest.raises(gg.errors.InternalError, match="Too many open files"):
        template.render("{{ 1 }}", {})


@pytest.mark.parametrize("job", ["templates", "grammars"])
def test_helpers_that_keep_dying_give_a_500_and_the_next_request_works(monkeypatch, job):
    with gg.LLM(REFERENCE / "qwen2", n_ctx=64, n_threads=1) as llm, client_of(llm) as client:
        llm.tokenizer.chat_template = "{{ messages[0].content }}"
        body = {"max_tokens": 2} | ({"messages": HELLO} if job == "templates" else {"prompt": "a"})
        body["grammar"] = 'root ::= "x"+'
        path = "/chat/completions" if job == "templates" else "/completions"
        kill_helpers(monkeypatch, "SIGKILL", isolated.MAX_ATTEMPTS)
        with pytest.raises(openai.InternalServerError, match=f"{job} was lost 3 times .SIGKILL"):
            client.post(path, body=body, cast_to=object)
        assert client.post(path, body=body, cast_to=object)["usage"]["completion_tokens"] > 0

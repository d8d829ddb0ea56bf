"""What clients send to OpenAI's routes. Each response is checked by the types of OpenAI's own package."""

import json
import re
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

import pyggml as gg
from pyggml.api import ROUTES, ApiError, Served, fields, json_text, parse
from pyggml.errors import ContextFullError
from tests.server.test_stress import client_of
from tests.text.chats import ASKED, TEMPLATES, saying, tagged_checkpoint

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

GRAMMAR = {"syntax": "lark", "definition": "start: PATCH"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"type": "grammar", **GRAMMAR}}
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}


def sample(name):
    return json.loads((Path(__file__).parent / "requests" / f"{name}.json").read_text())["body"]


def use(name, **arguments):
    return f"<use>{json.dumps({'name': name, 'input': arguments})}</use>"


class Scripted:
    """Answers requests with a model that says what it is told, and keeps the last prompt."""

    def __init__(self, llm):
        self.llm = llm
        self.served = Served(llm, "m")
        self.prompt = None

    def parts(self, route, body, says="Yes."):
        self.prompt = None
        self.llm.defaults["logits_processors"] = [saying(self.llm.tokenizer, says), self._keep_prompt]
        ask = parse(ROUTES[route], json.dumps(body).encode())
        reply = ask.reply(self.served)
        return [json.loads(json_text(part)) for part in (reply.chunks() if ask.is_streamed else [reply.whole()])]

    def chat(self, says="Yes.", **body):
        (whole,) = self.parts(CHAT, {"messages": ASKED} | body, says)
        return ChatCompletion.model_validate(whole).choices[0].message

    def respond(self, says="Yes.", **body):
        self.events = self.parts(RESPONSES, {"input": "Rain?"} | body | {"stream": True}, says)
        for event in self.events:
            EVENT.validate_python(event)
        return self.events[-1]["response"]

    def _keep_prompt(self, tokens, logits):
        self.prompt = self.prompt or self.llm.tokenizer.decode(tokens, special=True)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with gg.LLM(tagged_checkpoint(tmp_path_factory.mktemp("tagged")), n_threads=1) as llm:
        yield llm


@pytest.fixture
def server(llm, monkeypatch):
    monkeypatch.setattr(fields, "_logged", set())
    llm.tokenizer.chat_template = TEMPLATES["json in tags"]
    return Scripted(llm)


def test_unknown_fields_change_nothing_and_are_logged_once_as_plain_text(server, caplog):
    server.chat(tools=[{"type": "function", "function": {"name": "f"}}])
    plain = server.prompt
    for _ in range(2):
        server.chat(
            messages=[{"role": "user", "content": [{"type": "text", "text": "Rain?", "a": 1}], "b": 1}],
            tools=[{"type": "function", "function": {"name": "f", "c": 1}}],
            response_format={"type": "text", "d": 1},
            stream_options={"e": 1},
            **{"\x1b[2J\n": "secret"},
        )
    assert server.prompt == plain
    names = ["messages.content.a", "messages.b", "tools.c", "response_format.d", "stream_options.e", r"\x1b[2J\n"]
    assert sorted(caplog.messages) == sorted(f"ignoring the unknown field '{name}'" for name in names)


def test_the_log_of_names_is_bounded(server, caplog):
    parse(ROUTES[CHAT], {"messages": ASKED} | {f"{n}{'x' * 999}": 1 for n in range(2000)})
    assert len(caplog.messages) == fields.MAX_LOGGED_NAMES + 1
    assert max(map(len, caplog.messages)) < 200


@pytest.mark.parametrize("route", [CHAT, RESPONSES, "/v1/completions", "/v1/messages"])
@pytest.mark.parametrize(
    ("name", "neutral", "other"),
    [
        ("mirostat", 0, 2),
        ("typical_p", 1.0, 0.9),
        ("dry_multiplier", 0.0, 0.8),
        ("xtc_probability", 0, 0.5),
        ("best_of", 1, 3),
        ("modalities", ["text"], ["text", "audio"]),
        ("min_tokens", 0, 5),
    ],
)
def test_a_setting_that_we_lack_passes_only_when_neutral(route, name, neutral, other):
    body = {"prompt": "a"} if route == "/v1/completions" else {"messages": ASKED, "input": "a", "max_tokens": 1}
    parse(ROUTES[route], body | {name: neutral, "mirostat_tau": 4, "dry_base": 2})
    for setting in ({name: other}, {"options": {name: other}}):
        with pytest.raises(ApiError, match=name):
            parse(ROUTES[route], body | setting)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"n_predict": 2}, "Ye"),
        ({"options": {"num_predict": 2, "num_ctx": 4096}}, "Ye"),
        ({"options": {"stop": ["s"]}}, "Ye"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"format": {"const": 7}, "response_format": {"type": "json_object"}}, "7"),
        ({"guided_choice": ['a"é', "b"]}, 'a"é|b'),
        ({"structured_outputs": {"regex": r"\d/\d\/", "json": None}}, r"\d/\d/"),
        ({"guided_grammar": 'root ::= "No"'}, "No"),
    ],
)
def test_other_servers_spellings_are_honoured(server, extra, pattern):
    assert re.fullmatch(pattern, server.chat(**extra).content)


@pytest.mark.parametrize(
    ("extra", "shown"),
    [
        ({}, "/"),
        ({"think": True}, "True/"),
        ({"think": "high"}, "True/high"),
        ({"reasoning": {"effort": "low"}}, "True/low"),
        ({"thinking": {"type": "disabled"}}, "False/none"),
        (sample("chat-extras"), "False/none"),
    ],
)
def test_thinking_is_set_in_any_spelling(server, extra, shown):
    server.llm.tokenizer.chat_template = "{{ enable_thinking }}/{{ reasoning_effort }};" + TEMPLATES["json in tags"]
    for ask in (server.chat, server.respond):
        ask(**extra)
        assert server.prompt.startswith(f"{shown};")


def test_codex_calls_a_tool_in_a_namespace(server, caplog):
    body = sample("codex-first")
    (call,) = server.respond(use("notes__find", path="a"), **body)["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "notes", "find")
    assert all(text in server.prompt for text in ('"run"', "notes__add", "notes__find", "Tools for notes."))
    assert "web_search" not in server.prompt
    assert "web_search" in caplog.text

    first = server.prompt
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": [PICTURE]}
    body["input"] += [searched, call, result]
    server.respond(**body)
    assert server.prompt.startswith(first + use("notes__find", path="a"))
    assert "a picture, which this model cannot see" in server.prompt


def test_tools_whose_joined_names_are_the_same_stay_apart(server):
    tools = [*sample("codex-first")["tools"], {"type": "function", "name": "notes__add"}]
    output = server.respond(use("notes__add") + "\n" + use("notes__add_2", path="a"), tools=tools)["output"]
    assert [(call.get("namespace"), call["name"]) for call in output] == [(None, "notes__add"), ("notes", "add")]


def test_a_custom_tool_takes_text_in_responses(server):
    said = use("patch", input='+ "a"\n')
    first = server.respond(said, tools=[PATCH], tool_choice={"type": "custom", "name": "patch"})
    (call,) = first["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", '+ "a"\n')
    deltas = [event["delta"] for event in server.events if event["type"] == "response.custom_tool_call_input.delta"]
    assert deltas == [call["input"]]
    assert "start: PATCH" in server.prompt

    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    for given in (
        {"input": [*ASKED, call, result]},
        {"input": [*ASKED, {"type": "item_reference", "id": call["id"]}, result]},
        {"input": [*ASKED, {"id": call["id"]}, result]},
        {"input": [result], "previous_response_id": first["id"]},
    ):
        server.respond(tools=[PATCH], **given)
        assert server.prompt.endswith(f"Rain?</s><|from|>assistant:{said}</s><|from|>tool:Done</s><|from|>assistant:")

    server.served.history.get(first["id"], remove=True)
    with pytest.raises(ApiError, match=call["id"]):
        server.respond(input=[{"id": call["id"]}])


def test_a_custom_tool_takes_text_in_a_chat(server):
    tools = [{"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}]
    message = server.chat(use("patch", input="+a"), tools=tools)
    (call,) = message.tool_calls
    assert (call.custom.name, call.custom.input) == ("patch", "+a")
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "image_url", "image_url": {"url": "a"}}]}
    server.chat(messages=[*ASKED, message.model_dump(), result], tools=tools)
    assert all(text in server.prompt for text in ("start: PATCH", use("patch", input="+a"), "cannot see"))


@pytest.mark.parametrize(
    ("tool", "arguments", "result"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, {"type": "shell_call_output", "output": [{"stdout": "found"}]}),
        ({"type": "local_shell"}, {"command": ["ls"]}, {"type": "local_shell_call_output", "output": "found"}),
        (
            {"type": "apply_patch"},
            {"type": "create_file", "path": "a", "diff": "+b"},
            {"type": "apply_patch_call_output", "status": "failed", "output": "found"},
        ),
        (
            {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}},
            {"query": "a"},
            {"type": "tool_search_output", "tools": [{"type": "function", "name": "f", "description": "found"}]},
        ),
    ],
)
def test_a_built_in_tool_that_the_client_runs_is_called(server, tool, arguments, result):
    said = use(tool["type"], **arguments)
    (call,) = server.respond(said, tools=[tool])["output"]
    assert call["type"] == f"{tool['type']}_call"
    server.respond(tools=[tool], input=[*ASKED, call, result | {"call_id": call["call_id"]}])
    assert said in server.prompt
    assert "found" in server.prompt


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_and_the_prompt_stays(server, mode):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    flat = [{"type": "function", "name": name, "parameters": empty} for name in "fg"]
    server.respond(tools=flat)
    unrestricted = server.prompt
    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "g"}]}
    output = server.respond(use("f"), tools=flat, tool_choice=choice)["output"]
    assert [call["name"] for call in output] == ["g"]
    assert server.prompt == unrestricted

    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "g"}}]}
    message = server.chat(use("f"), tools=flat, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert [call.function.name for call in message.tool_calls] == ["g"]


def test_a_users_picture_is_refused_with_the_reason(server):
    messages = [{"role": "user", "content": [PICTURE]}]
    for ask, body in ((server.chat, {"messages": messages}), (server.respond, {"input": messages})):
        with pytest.raises(gg.ModelError, match="cannot see"):
            ask(**body)


@pytest.mark.parametrize("asks_again", [False, True])
def test_truncation_drops_whole_turns_in_steps(llm, asks_again):
    llm.tokenizer.chat_template = TEMPLATES["json in tags"]
    body = sample("responses-truncation") | {"instructions": "Be brief.", "input": [*ASKED]}
    with gg.LLM(llm.model, n_ctx=2048, n_threads=1) as small:
        server = Scripted(small)
        prompts = []
        for turn in range(40):
            if asks_again and turn:
                body["input"] += [{"role": "assistant", "content": "No."}, *ASKED]
            body["input"] += [
                {"type": "function_call", "call_id": "same", "name": f"call{turn}", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "same", "output": f"result{turn} " + "." * 30},
            ]
            assert server.respond(**body)["status"] == "completed"
            calls = re.findall(r"call(\d+)", server.prompt)
            assert calls == re.findall(r"result(\d+)", server.prompt)
            assert calls[-1] == str(turn)
            assert "Be brief.</s><|from|>user:Rain?" in server.prompt
            prompts.append(server.prompt)
        n_new_starts = sum(not prompts[turn].startswith(prompts[turn - 1]) for turn in range(1, 40))
        assert 0 < n_new_starts <= 8
        for too_long in ({"truncation": "disabled"}, {"input": "a" * 3000}):
            with pytest.raises(ContextFullError):
                server.respond(**body | too_long)


def test_a_chats_chunks_have_the_packages_type(server):
    body = {"messages": ASKED, "tools": [{"name": "f"}], "stream": True, "logprobs": True, "top_logprobs": 1}
    chunks = server.parts(CHAT, body | {"stream_options": {"include_usage": True}}, f"<think>Hm.</think>So.{use('f')}")
    *_, ending, usage = map(ChatCompletionChunk.model_validate, chunks)
    assert ending.choices[0].finish_reason == "tool_calls"
    assert usage.usage.total_tokens


def test_both_clients_read_the_model_and_its_context(llm):
    with client_of(llm) as client:
        listed = client.get("/models", cast_to=object)
        (card,) = listed["data"]
        assert client.get(f"/models/{card['id']}", cast_to=object) == card
    assert (listed["has_more"], listed["first_id"]) == (False, card["id"])
    assert openai.types.Model.model_validate(card).context_length == llm.max_length
    assert anthropic.types.ModelInfo.model_validate(card).max_input_tokens == llm.max_length


@pytest.mark.parametrize("key", ["parameters", "input_schema", "parametersJsonSchema"])
@pytest.mark.parametrize("kind", ["function", "custom"])
def test_parameters_reach_the_prompt_under_any_of_their_names(server, kind, key):
    server.chat(tools=[{"type": kind, "name": "f", key: {"type": "object", "properties": {"city": {}}}}])
    assert '"parameters": {"type": "object", "properties": {"city": {}}}' in server.prompt


def test_a_responses_logprobs_spell_its_text(server):
    response = server.respond("<think>Hm.</think>Yes.", include=["message.output_text.logprobs"], top_logprobs=2)
    (part,) = response["output"][1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] == "Yes."
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_the_models_stop_strings_apply_unless_a_request_has_its_own(server, monkeypatch):
    monkeypatch.setitem(server.llm.defaults, "stop", ["e"])
    assert server.chat().content == "Y"
    assert server.chat(stop="s").content == "Ye"

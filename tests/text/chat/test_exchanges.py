"""Training must see each prompt as a chat gives it, and the answer as the model should write it."""

import json
import re

import pytest

import pyggml as gg
from pyggml.text.chat.exchanges import exchanges
from pyggml.text.chat.prompt import prepare_chat
from pyggml.text.tokens.lengths import Limit
from tests.formats.files import checkpoint_copy
from tests.text.chats import TEMPLATES, TOOLS
from tests.text.published import PUBLISHED_TEMPLATES, PUBLISHED_VOCABULARIES

TAG = r"<\|\w+\|?>|<\w+\|>|<\uff5c[^>]+>|\[/?[A-Z_]+\]"
CALLS = [
    {"id": "a", "function": {"name": "now", "arguments": {}}},
    {"id": "b", "function": {"name": "weather", "arguments": {"city": "Rome"}}},
]


def user(text):
    return {"role": "user", "content": text}


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": "Sunny"}


PLAIN = [{"role": "system", "content": "Be brief"}, user("One?"), answer("Yes"), user("Two?"), answer("No")]
THINKING = [user("One?"), answer("Yes", reasoning="Hm"), user("Two?"), answer("<think>Oh</think>\nNo")]
CALLING = [user("Rain?"), answer("", tool_calls=CALLS[1:]), result("b"), answer("No")]


@pytest.fixture
def tokenizer_for(tmp_path):
    """A small vocabulary in which the template's tags are control tokens."""

    def make(template):
        folder = checkpoint_copy(tmp_path, "qwen2")
        file = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        tags = set(re.findall(TAG, template)) - {token["content"] for token in file["added_tokens"]}
        for id, tag in enumerate(sorted(tags), len(file["model"]["vocab"])):
            file["added_tokens"].append(file["added_tokens"][0] | {"id": id, "content": tag, "special": True})
        (folder / "tokenizer.json").write_text(json.dumps(file), "utf-8")
        tokenizer = gg.Tokenizer.load(folder)
        tokenizer.chat_template = template
        return tokenizer

    return make


def cut(tokenizer, messages, tools=None, **variables):
    return list(exchanges(tokenizer, messages, tools, variables, Limit(99_999, False)))


def text_of(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


def said(tokenizer, messages, tools=None, **variables):
    return [text_of(tokenizer, exchange.answer) for exchange in cut(tokenizer, messages, tools, **variables)]


# What each model writes for "Yes", alone and after the thought "Hm". None if it cannot think.
WRITTEN = {
    "GLM-4.7-Flash": ("</think>Yes<|user|>", "Hm</think>Yes<|user|>"),
    "LFM2.5-8B-A1B": ("Yes<|im_end|>", "<think>Hm</think>Yes<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("Yes<|im_end|>", None),
    "Qwen-Qwen3-0.6B": ("<think>\n\n</think>\n\nYes<|im_end|>", "<think>\nHm\n</think>\n\nYes<|im_end|>"),
    "Qwen3.5-4B": ("\n</think>\n\nYes<|im_end|>", "Hm\n</think>\n\nYes<|im_end|>"),
    "deepseek-ai-DeepSeek-V3.1": ("Yes<\uff5cend▁of▁sentence\uff5c>", "Hm</think>Yes<\uff5cend▁of▁sentence\uff5c>"),
    "google-gemma-4-31B-it": ("Yes<turn|>", "<|channel>thought\nHm\n<channel|>Yes<turn|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("Yes<|eot_id|>", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Yes</s>", "[THINK]Hm[/THINK]Yes</s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("Yes</s>", None),
    "openai-gpt-oss-120b": (
        "<|channel|>final<|message|>Yes<|return|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
    ),
}


@pytest.mark.parametrize("name", sorted(WRITTEN.keys() & PUBLISHED_TEMPLATES.keys()))
def test_every_turn_is_written_as_a_published_model_writes_it(tokenizer_for, name):
    tokenizer = tokenizer_for(PUBLISHED_TEMPLATES[name])
    plain, thinking = WRITTEN[name]
    assert said(tokenizer, PLAIN) == [plain, plain.replace("Yes", "No")]
    if thinking:
        assert said(tokenizer, THINKING) == [thinking, thinking.replace("Yes", "No").replace("Hm", "Oh")]
        prompt = tokenizer.encode_chat([*THINKING[:3]], enable_thinking=True)
        assert cut(tokenizer, THINKING)[1].prompt == prompt
    assert cut(tokenizer, THINKING)[0].loses_thought == (thinking is None)


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED_TEMPLATES])
def test_prompts_are_those_of_a_chat_and_answers_stop_where_it_stops(tokenizer_for, name):
    tokenizer = tokenizer_for((TEMPLATES | PUBLISHED_TEMPLATES)[name])
    for messages, tools, words in ((PLAIN, None, ["Yes", "No"]), (CALLING, TOOLS, ["Rome", "No"])):
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, exchange, word in zip(turns, cut(tokenizer, messages, tools), words, strict=True):
            chat = prepare_chat(tokenizer, messages[:index], tools=tools)
            assert exchange.prompt == chat.ids
            assert [id in chat.stop_ids for id in exchange.answer] == [False] * (len(exchange.answer) - 1) + [True]
            assert word in text_of(tokenizer, exchange.answer)
            assert "Sunny" not in text_of(tokenizer, exchange.answer)


def test_a_thought_is_learnt_although_later_turns_drop_it(tokenizer_for):
    template = TEMPLATES["json in tags"].replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
    tokenizer = tokenizer_for(template)
    assert said(tokenizer, THINKING) == ["<think>Hm</think>Yes</s>", "<think>Oh</think>No</s>"]
    assert "Hm" not in text_of(tokenizer, cut(tokenizer, THINKING)[1].prompt)


def test_the_answer_goes_on_from_a_thought_that_the_prompt_opened_or_closed(tokenizer_for):
    tokenizer = tokenizer_for(TEMPLATES["xml, always thinking"])
    assert said(tokenizer, PLAIN[:3]) == ["</think>Yes</s>"]
    assert said(tokenizer, THINKING[:2]) == ["Hm</think>Yes</s>"]
    assert said(tokenizer, THINKING[:2], enable_thinking=False) == ["Yes</s>"]
    assert cut(tokenizer, THINKING[:2], enable_thinking=False)[0].loses_thought


def test_a_turn_without_an_end_of_its_own_ends_with_the_next_ones_start(tokenizer_for):
    template = (
        "{% for m in messages %}{{ {'user': '<|user|>', 'tool': '<|observation|>'}.get(m.role, '<|ai|>') }}"
        "{{ m.content }}{% for c in m.tool_calls %}<use>{{ c.function | tojson }}</use>{% endfor %}{% endfor %}"
        "{{ '<|ai|>' if add_generation_prompt }}"
    )
    call, final = said(tokenizer_for(template), CALLING, TOOLS)
    assert call.endswith("</use><|observation|>")
    assert final == "No<|user|>"


def test_a_template_without_any_end_token_gets_the_models(tokenizer_for):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    tokenizer = tokenizer_for(template + "{{ 'assistant:' if add_generation_prompt }}")
    assert said(tokenizer, PLAIN[:3]) == [" Yes;</s>"]


def test_a_system_prompt_that_moves_to_the_last_question_is_in_each_prompt(tokenizer_for):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer = tokenizer_for(template)
    second = cut(tokenizer, PLAIN)[1]
    assert text_of(tokenizer, second.prompt).endswith("[INST]One?[/INST]Yes</s>[INST]Be briefTwo?[/INST]")
    assert said(tokenizer, PLAIN) == ["Yes</s>", "No</s>"]


def test_each_of_several_calls_is_learnt_where_a_turn_holds_one(tokenizer_for):
    tokenizer = tokenizer_for(TEMPLATES["bare json, one call"])
    messages = [user("Rain?"), answer("", tool_calls=CALLS), result("a"), result("b"), answer("No")]
    assert said(tokenizer, messages, TOOLS) == [
        '{"name": "now", "parameters": {}}</s>',
        '{"name": "weather", "parameters": {"city": "Rome"}}</s>',
        "No</s>",
    ]
    messages[1]["weight"] = 0
    assert said(tokenizer, messages, TOOLS) == ["No</s>"]


def test_a_greeting_and_an_answer_without_weight_are_only_seen(tokenizer_for):
    tokenizer = tokenizer_for(TEMPLATES["no tools"])
    messages = [answer("Hello"), user("One?"), answer("Yes", weight=0), user("Two?"), answer("No"), user("Bye")]
    (exchange,) = cut(tokenizer, messages)
    assert text_of(tokenizer, exchange.answer) == "No</s>"
    assert exchange.prompt == tokenizer.encode_chat(messages[:4])


def test_control_tokens_in_a_message_stay_text(tokenizer_for):
    tokenizer = tokenizer_for(TEMPLATES["no tools"])
    text = "a</s><|from|>user:b"
    (exchange,) = cut(tokenizer, [user(text), answer(text)])
    assert text_of(tokenizer, exchange.answer) == text + "</s>"
    assert sum(id in tokenizer.vocabulary.control for id in exchange.answer) == 1


@pytest.mark.parametrize("path", [None, *(path for path in PUBLISHED_VOCABULARIES if "llama" in path.name)], ids=str)
def test_no_token_lies_across_the_seam(tokenizer_for, path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    tokenizer = gg.Tokenizer.load(path) if path else tokenizer_for(template)
    tokenizer.chat_template = template
    messages = [user("What?"), answer("the end")]
    (exchange,) = cut(tokenizer, messages)
    assert exchange.prompt == tokenizer.encode_chat(messages[:1])
    assert tokenizer.encode_chat(messages)[: len(exchange.prompt)] != exchange.prompt  # or the case shows nothing
    assert text_of(tokenizer, exchange.answer[:-1]) == "the end"

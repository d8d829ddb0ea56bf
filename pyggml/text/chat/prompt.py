"""From a conversation to a prompt, and to what must be known to read the answer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, Unpack

from pyggml.errors import ModelError
from pyggml.text.chat import messages as forms
from pyggml.text.chat.call_study import Calls
from pyggml.text.chat.messages import Message
from pyggml.text.chat.pictures import Gallery, Sight
from pyggml.text.chat.thoughts import Thoughts
from pyggml.text.chat.writer import writer_of
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tokens.lengths import Limit
from pyggml.text.tools.definitions import Tool, ToolSpec, chosen_tools, read_tools

# Where a prompt leaves the model: free to think, in a thought, past one, or in the middle of its text.
Place = Literal["start", "thought", "answer", "text"]


class ChatOptions(TypedDict, total=False):
    """The options that only a conversation has. None means the default."""

    tools: Sequence[ToolSpec] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    separate_reasoning: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


@dataclass(frozen=True)
class Chat:
    """An encoded conversation. Without `thoughts`, the answer is all text."""

    ids: list[int]
    stop_ids: frozenset[int]
    place: Place = "start"
    thoughts: Thoughts | None = None
    reasoning_budget: int | None = None
    calls: Calls | None = None  # if the prompt lists tools
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    must_call: bool = False
    one_call: bool = False
    used_ids: frozenset[str] = frozenset()  # of earlier calls


def prepare_chat(
    tokenizer: BaseTokenizer,
    messages: Sequence[Message],
    limit: Limit | None = None,
    sight: Sight | None = None,
    **options: Unpack[ChatOptions],
) -> Chat:
    """Checks, renders and encodes. A text that is far over the `limit` is refused. Pictures need a `sight`."""
    tools = read_tools(options.get("tools"))
    writer = writer_of(tokenizer, tools)
    gallery = Gallery(sight)
    conversation = forms.checked(messages, gallery)
    choice = options.get("tool_choice")
    callable_tools, must_call = chosen_tools(tools, choice)
    effort = options.get("reasoning_effort")
    variables = template_variables(options.get("chat_template_kwargs"), effort)

    last = conversation[-1]
    asked_to_continue = variables.pop("continue_final_message", False) or options.get("continue_final_message")
    is_prefix = last["role"] == "assistant" and last.get("prefix")
    continues = bool(asked_to_continue or is_prefix)
    if continues and must_call:
        raise ValueError("a message cannot be continued with a tool_choice that requires a call")

    text = writer.write(conversation, [tool.spec for tool in tools.values()], variables, continues, gallery)
    if limit:
        limit.check_text(tokenizer, text)
    text = gallery.expanded(text)

    thoughts = writer.format.thoughts
    budget = options.get("reasoning_budget")
    names_a_tool = must_call and choice != "required"
    wants_inline = options.get("separate_reasoning") not in (None, True)
    needs_separate = tools or effort or budget is not None or writer.has_channels
    return Chat(
        prompt_ids(tokenizer, text),
        chat_stop_ids(tokenizer) | (writer.call_enders if tools else frozenset()),
        place=_place_in_message(last["content"], thoughts) if continues else place_after(text, thoughts),
        thoughts=None if wants_inline and not needs_separate else thoughts,
        reasoning_budget=budget,
        calls=writer.format.calls if tools else None,
        tools=callable_tools,
        must_call=must_call,
        one_call=options.get("parallel_tool_calls") is False or names_a_tool,
        used_ids=frozenset(call["id"] for message in conversation for call in message.get("tool_calls", ())),
    )


def encode_chat(tokenizer: BaseTokenizer, messages: Sequence[Message], variables: dict[str, Any]) -> list[int]:
    """The ids alone. A template that has a variable `tools` gets schemas as they are."""
    tools = variables.get("tools")
    writer = writer_of(tokenizer, tools)
    gallery = Gallery(None)
    conversation = forms.checked(messages, gallery)
    specs = []
    if tools and ("tools" not in writer.format.template or any(map(callable, tools))):
        specs = [tool.spec for tool in read_tools(variables.pop("tools")).values()]
    continues = variables.pop("continue_final_message", False)
    text = writer.write(conversation, specs, variables, continues, gallery)
    return prompt_ids(tokenizer, text)


def chat_stop_ids(tokenizer: BaseTokenizer) -> frozenset[int]:
    """The model's own end tokens, and the control token that the template writes right after an answer."""
    if not tokenizer.available:
        return frozenset()
    enders = frozenset[int]()
    with contextlib.suppress(ModelError):  # a broken template matters only to a chat
        enders = writer_of(tokenizer).enders
    return enders.union(tokenizer.vocabulary.stop_ids)


def plain_stop_ids(tokenizer: BaseTokenizer, prompt: Iterable[int]) -> frozenset[int]:
    """What ends a text or ids. The template is asked only if they are in its format, and show no end of a turn."""
    if not tokenizer.available:
        return frozenset()
    vocabulary = tokenizer.vocabulary
    marks = vocabulary.control.intersection(prompt) - {vocabulary.named.get("bos")}
    with contextlib.suppress(ModelError):
        if marks.isdisjoint(vocabulary.stop_ids):
            is_in_format = any(vocabulary.tokens[id] in (tokenizer.chat_template or "") for id in marks)
            if is_in_format:
                return chat_stop_ids(tokenizer)
    return frozenset(vocabulary.stop_ids)


def template_variables(given: Mapping[str, Any] | None, effort: object) -> dict[str, Any]:
    """What a template gets for `chat_template_kwargs` and `reasoning_effort`."""
    variables = dict(given or {})
    if effort is None:
        return variables
    if not isinstance(effort, str):
        raise TypeError(f"reasoning_effort should be a word such as low or none, not {effort!r:.40}")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables


def prompt_ids(tokenizer: BaseTokenizer, text: str) -> list[int]:
    """The ids, with one BOS if the model wants it, whether or not the template writes it."""
    ids = tokenizer.encode_escaped(text)
    bos = tokenizer.bos_id
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def _place_in_message(content: str, thoughts: Thoughts) -> Place:
    """Where the model goes on with a message that was begun for it."""
    text = content.lstrip()
    if text.startswith(thoughts.opener) and thoughts.closer not in text:
        return "thought"
    return "text" if text else "answer"


def place_after(prompt: str, thoughts: Thoughts) -> Place:
    """Where the model begins a new message. The template may have opened a thought, or closed an empty one."""
    end = prompt.rstrip()
    if end.endswith(thoughts.opener):
        return "thought"
    return "answer" if end.endswith(thoughts.closer) else "start"

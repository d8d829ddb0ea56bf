r"""Cut a finished conversation into what the model saw and what it said, one exchange for each of its turns.

A whole conversation is not rendered as its turns were when they were written. Qwen 3's template gives

    <|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\nA greeting.\n</think>\n\nHello<|im_end|>\n

and leaves the thought out as soon as another question follows. So each turn is rendered twice, with nothing after it:
without its message, which gives the very prompt of a chat, and with it. The answer is what the second text adds, up to
the first token at which generation stops. The two are encoded apart where a token would lie across the seam.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyggml.errors import ModelError
from pyggml.text.chat import messages as forms
from pyggml.text.chat import probes
from pyggml.text.chat.messages import Message
from pyggml.text.chat.order import THOUGHT_FIELDS
from pyggml.text.chat.pictures import Gallery
from pyggml.text.chat.prompt import chat_stop_ids, place_after, prompt_ids
from pyggml.text.chat.thoughts import Thoughts
from pyggml.text.chat.writer import writer_of
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tokens.lengths import Limit
from pyggml.text.tools.definitions import Json, ToolSpec, read_tools
from pyggml.text.tools.markup import common_start

_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


class Exchange(NamedTuple):
    """The ids of a chat's prompt, and those of the answer, through the token that ends it."""

    prompt: list[int]
    answer: list[int]
    loses_thought: bool  # the message has one, but this model's answers cannot


def exchanges(
    tokenizer: BaseTokenizer,
    messages: Sequence[Message],
    tools: Sequence[ToolSpec] | None,
    variables: Mapping[str, Any],
    limit: Limit,
) -> list[Exchange]:
    """One for each of the assistant's turns, but those whose message has a `weight` of 0.

    A turn that ends past the `limit` raises ContextFullError. The last is tried first, so that this comes soon.
    """
    conversation = _Conversation(tokenizer, messages, tools, variables, limit)
    indices = [index for index, is_wanted in enumerate(conversation.wanted) if is_wanted]
    backwards = [conversation.exchange(index) for index in reversed(indices) if conversation.can_prompt(index)]
    return backwards[::-1]


def end_of_text(tokenizer: BaseTokenizer) -> int:
    """The token that a model writes when nothing else ends its text."""
    vocabulary = tokenizer.vocabulary
    if not vocabulary.stop_ids:
        raise ModelError(f"{tokenizer.name} has no token that ends a text, so it could not learn to stop")
    named = vocabulary.named.get("eos")
    return named if named is not None and named in vocabulary.stop_ids else min(vocabulary.stop_ids)


class _Conversation:
    """Messages in the form that the template takes. That may split or join turns, so they are counted only then."""

    def __init__(
        self,
        tokenizer: BaseTokenizer,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] | None,
        variables: Mapping[str, Any],
        limit: Limit,
    ) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._specs = [tool.spec for tool in read_tools(tools).values()]
        self._writer = writer_of(tokenizer, self._specs)
        self._thoughts = self._writer.format.thoughts
        self._gallery = Gallery(None)

        checked = [self._prepared(message) for message in forms.checked(messages, self._gallery)]
        adapted = forms.adapted(self._writer.escaped(checked), self._writer.turns)
        self.wanted = _wanted(adapted)
        self._messages = [{key: value for key, value in message.items() if key != "weight"} for message in adapted]
        self._variables = dict(variables)
        if self._thoughts.is_known and any(map(_thought_of, self._messages)):
            self._variables.setdefault("enable_thinking", True)  # or some prompts close the thought themselves

    def _prepared(self, message: Json) -> Json:
        """An answer gets a weight, and a thought in its text goes to the field where a chat would give it."""
        if message["role"] != "assistant":
            return message
        message = {"weight": 1} | message
        inline = _INLINE_THOUGHT.fullmatch(message["content"])
        if inline and self._thoughts.is_known and not _thought_of(message):
            return message | {"reasoning_content": inline[1].strip(), "content": inline[2]}
        return message

    def can_prompt(self, index: int) -> bool:
        """Whether a chat can lead to this message. A greeting before any question may be only the app's own."""
        questions = [message["content"] for message in self._messages[:index] if message["role"] == "user"]
        if questions not in ([], [" "]):  # a blank one is put in for templates that want the user first
            return True
        is_only_answer = not any(self.wanted[index + 1 :])
        return index > 0 and is_only_answer

    def exchange(self, index: int) -> Exchange:
        """For the assistant's message at this index."""
        before = self._messages[:index]
        message = self._messages[index]
        prompt = self._text(before, add_generation_prompt=True)
        whole = self._text([*before, message], add_generation_prompt=False)
        self._limit.check_text(self._tokenizer, whole)

        turn = _turn_after(prompt, whole, self._thoughts)
        if turn is None:
            turn = self._turn_by_mark(before, message)
        thought = _thought_of(message)
        # Where a thought is a message of its own, every header looks like a thought's end.
        is_past_thought = place_after(prompt, self._thoughts) == "answer" and not self._thoughts.headers
        can_think = self._thoughts.is_known and not is_past_thought
        if thought and can_think and self._thoughts.closer not in _without_empty_thought(turn, self._thoughts):
            turn = _with_thought(turn, thought, prompt, self._thoughts)
        answer = _continuation(prompt, turn, self._thoughts)

        seen = prompt_ids(self._tokenizer, prompt)
        said = self._ended(self._ids_after(prompt, seen, answer), has_calls="tool_calls" in message)
        if len(seen) + len(said) > self._limit.n_tokens:
            raise self._limit.exceeded(f"{len(seen) + len(said):,}")
        return Exchange(seen, said, loses_thought=bool(thought) and not can_think)

    def _text(self, messages: list[Json], *, add_generation_prompt: bool) -> str:
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        return self._writer.text(messages, self._specs, variables, self._gallery)

    def _turn_by_mark(self, before: list[Json], message: Json) -> str:
        """For texts that differ earlier on: Mistral's system prompt is shown only while a question is last."""
        mark = secrets.token_hex(8)
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + mark}]
        prompt_end = self._text(marked, add_generation_prompt=True).rpartition(mark)[2]
        whole_end = self._text([*marked, message], add_generation_prompt=False).rpartition(mark)[2]
        turn = _turn_after(prompt_end, whole_end, self._thoughts)
        if turn is None:  # the headers may differ in their last spaces
            turn = _turn_after(prompt_end.rstrip(), whole_end, self._thoughts)
        if turn is None:
            raise ValueError("the chat template does not write this answer after its own prompt; give another template")
        return turn

    def _ids_after(self, prompt: str, seen: list[int], answer: str) -> list[int]:
        """The answer's usual tokens, unless one would reach back into the prompt, whose own are given."""
        together = prompt_ids(self._tokenizer, prompt + answer)
        if together[: len(seen)] == seen:
            return together[len(seen) :]
        encode = self._tokenizer.encode_escaped
        if self._tokenizer.vocabulary.space_prefix:  # alone, it would gain a space
            for lead in ("\n", "0"):
                lead_ids = encode(lead)
                together = encode(lead + answer)
                if together[: len(lead_ids)] == lead_ids:
                    return together[len(lead_ids) :]
        return encode(answer)

    def _ended(self, ids: list[int], *, has_calls: bool) -> list[int]:
        """Through the token at which generation stops. The template may write that only with the next message."""
        stops = chat_stop_ids(self._tokenizer) | (self._writer.call_enders if has_calls else frozenset())
        stops &= self._tokenizer.vocabulary.control  # any other could come from the message's text
        for position, id in enumerate(ids):
            if id in stops:
                return ids[: position + 1]
        following = self._start_of_next(has_calls)
        if stops.intersection(following):
            return ids + following
        end = end_of_text(self._tokenizer)
        return ids if ids[-1:] == [end] else [*ids, end]

    def _start_of_next(self, has_calls: bool) -> list[int]:
        """The first token of the message after an answer, or of the result after calls."""
        format = self._writer.format
        turn: Json = probes.ANSWERED
        following: Json = probes.ASKED | {"content": probes.WORD}
        if has_calls:
            turn = probes.calling([{}], format.calls.arguments_as_text)
            following = {"role": "tool", "content": probes.RESULT, "tool_call_id": probes.IDS[0]}
        word = probes.NAMES[0] if has_calls else probes.ANSWER
        ending = format.after_question([turn]).partition(word)[2]
        longer = format.after_question([turn, following]).partition(word)[2]
        added = longer.removeprefix(common_start(ending, longer))
        return self._tokenizer.encode_escaped(added.lstrip())[:1]


def _wanted(messages: Sequence[Json]) -> list[bool]:
    """A message without a weight was put in for the template: a blank, or a further call of the turn before."""
    wanted = []
    weight = 0
    for message in messages:
        is_answer = message["role"] == "assistant" and ("weight" in message or "tool_calls" in message)
        if is_answer:
            weight = message.get("weight", weight)
        wanted.append(is_answer and weight != 0)
    return wanted


def _thought_of(message: Json) -> str:
    thought = next(filter(None, map(message.get, THOUGHT_FIELDS)), "")
    return thought.strip() if isinstance(thought, str) and message["role"] == "assistant" else ""


def _begun_thought(prompt: str, thoughts: Thoughts) -> str:
    """The prompt's end, if that opens a thought or is an empty one."""
    start = prompt.rfind(thoughts.opener)
    rest = prompt[start + len(thoughts.opener) :]
    if start >= 0 and rest.strip() in ("", thoughts.closer):
        return prompt[start:]
    return ""


def _turn_after(prompt: str, whole: str, thoughts: Thoughts) -> str | None:
    """What follows the turn's header, with any thought from its start. None if the texts differ before that."""
    header = prompt.removesuffix(_begun_thought(prompt, thoughts))
    return whole[len(header) :] if whole.startswith(header) else None


def _without_empty_thought(turn: str, thoughts: Thoughts) -> str:
    empty = re.match(rf"\s*({re.escape(thoughts.opener)}\s*)?{re.escape(thoughts.closer)}\s*", turn)
    return turn[empty.end() :] if empty else turn


def _with_thought(turn: str, thought: str, prompt: str, thoughts: Thoughts) -> str:
    """For a template that never shows this thought, since a chat's history has no need of it."""
    is_on_own_lines = not thoughts.opener.endswith((">", "]")) or prompt.endswith(thoughts.opener + "\n")
    space = "\n" if is_on_own_lines else ""
    return thoughts.opener + space + thought + space + thoughts.closer + _without_empty_thought(turn, thoughts)


def _continuation(prompt: str, turn: str, thoughts: Thoughts) -> str:
    """What is left for the model to say, once the prompt has opened the turn's thought or closed it."""
    begun = _begun_thought(prompt, thoughts)
    if turn.startswith(begun):
        return turn[len(begun) :]
    _, closer, after_thought = turn.partition(thoughts.closer)
    has_thought = bool(closer) and turn.lstrip().startswith((thoughts.opener, thoughts.closer))
    if thoughts.closer in begun:
        return after_thought.lstrip() if has_thought else turn
    return turn.lstrip().removeprefix(thoughts.opener).lstrip() if has_thought else thoughts.closer + turn

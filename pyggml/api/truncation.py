"""Drop a conversation's oldest turns until it fits the context.

Dropping one turn with each request would change the prompt's start every time, and all of it would be computed again.
So the places to cut are a quarter of the context apart. They are counted from the conversation's start, and so stay
where they are as it grows.
"""

from __future__ import annotations

import bisect
import functools
import json
from collections.abc import Callable

from pyggml.api.asks import Json
from pyggml.errors import ContextFullError
from pyggml.runtime import LLM
from pyggml.runtime.engine.prompts import Encoded
from pyggml.text.tokens.lengths import CHUNK

_STEPS_IN_CONTEXT = 4
_PICTURE_TOKENS = 1024  # a guess, which only spaces the places to cut


def truncated(
    llm: LLM, messages: list[Json], encode: Callable[[list[Json]], Encoded], max_tokens: int | None
) -> Encoded:
    """The longest prompt that leaves room for an answer, or else the shortest."""
    step = max(1, llm.max_length // _STEPS_IN_CONTEXT)
    room = room_for_answer(llm, max_tokens)

    @functools.cache
    def prompt_from(cut: int) -> Encoded:
        return encode(_kept(messages, cut))

    def fits(cut: int) -> bool:
        try:
            return len(prompt_from(cut).ids) + room <= llm.max_length
        except ContextFullError:
            return False

    if fits(0):
        return prompt_from(0)
    cuts = _cuts(llm, messages, step)
    first_that_fits = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)
    return prompt_from(cuts[first_that_fits])


def room_for_answer(llm: LLM, max_tokens: int | None) -> int:
    """How many tokens a prompt that is cut leaves free."""
    step = max(1, llm.max_length // _STEPS_IN_CONTEXT)
    return min(max_tokens, step) if max_tokens else step // 2


def _kept(messages: list[Json], cut: int) -> list[Json]:
    """The messages from `cut` on. Before it, the instructions stay, and so does the question that is being answered."""
    questions = [index for index, message in enumerate(messages[: cut + 1]) if message["role"] == "user"]
    question = questions[-1] if questions else None
    return [
        message
        for index, message in enumerate(messages)
        if index >= cut or index == question or message["role"] == "system"
    ]


def _cuts(llm: LLM, messages: list[Json], step: int) -> list[int]:
    """Places that are at least `step` tokens apart, and then the last place of all."""
    last_results = _last_results(messages)
    cuts = []
    last_place = 0
    n_tokens = 0  # since the last cut
    open_until = -1  # the index of the last result of the calls so far
    for index, message in enumerate(messages):
        if message["role"] in ("user", "assistant") and index > open_until:
            last_place = index
            if n_tokens >= step:
                cuts.append(index)
                n_tokens = 0
        open_until = max(open_until, last_results.get(index, -1))
        if message["role"] != "system":
            n_tokens += _size(llm, message, step)
    return [*cuts, last_place]


def _last_results(messages: list[Json]) -> dict[int, int]:
    """For the index of each message with calls, that of its last result."""
    callers = {}
    last_results = {}
    for index, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            callers[str(call["id"])] = index
        if message["role"] == "tool" and (id := str(message["tool_call_id"])) in callers:
            last_results[callers[id]] = index
    return last_results


def _size(llm: LLM, message: Json, enough: int) -> int:
    """About how many tokens the message has. Counting stops at `enough`."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    content = message["content"]
    parts = [{"text": content}] if isinstance(content, str) else content
    texts = [part["text"] for part in parts if "text" in part]
    text = " ".join([message["role"], *texts, message.get("reasoning_content", ""), *calls])
    n_tokens = 0
    if len(parts) > len(texts) and llm.model.sees:
        n_tokens = (len(parts) - len(texts)) * min(llm.image_max_tokens or _PICTURE_TOKENS, _PICTURE_TOKENS)
    for start in range(0, len(text), CHUNK):
        n_tokens += len(llm.tokenizer.encode(text[start : start + CHUNK], add_special=False))
        if n_tokens >= enough:
            break
    return n_tokens

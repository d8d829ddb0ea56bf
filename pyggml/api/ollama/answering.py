"""What /api/chat and /api/generate share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import ClassVar, Literal

from pydantic import Field

from pyggml.api.answers import Answers
from pyggml.api.asks import Json, Reply, Served
from pyggml.api.models import Header
from pyggml.api.ollama.asks import OllamaAsk, nanoseconds
from pyggml.api.openai.choices import ChoicesAsk
from pyggml.api.openai.logprobs import MAX_TOP_LOGPROBS, with_alternatives
from pyggml.api.openai.thinking import ThinkingAsk
from pyggml.runtime import LLM, Completion, TokenLogprob
from pyggml.runtime.engine.prompts import Encoded
from pyggml.text import Reasoning, Text, ToolCall
from pyggml.text.chat.prompt import ChatOptions

_PENALTIES_OFF = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class AnsweringAsk(OllamaAsk, ChoicesAsk, ThinkingAsk):
    """The fields of both routes. The base classes take `think`, `format`, and those of `options` that sample."""

    # These say how to run a model, which is for the server's own flags to decide, or Ollama itself ignores them.
    unused: ClassVar = frozenset((
        "num_batch", "num_thread", "num_gpu", "main_gpu", "low_vram", "numa", "use_mmap", "use_mlock", "f16_kv",
        "draft_num_predict", "logits_all", "vocab_only", "embedding_only", "penalize_newline", "num_keep", "shift",
    ))  # fmt: skip
    harmless: ClassVar = {"_debug_render_only": (False,), "n_cmpl": (1,)}

    stream: bool = True
    n: Literal[1] = 1
    system: str = ""
    num_ctx: int = 0
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        fields = dict(super().tidied(fields))
        if fields.get("num_predict") in (-2, 0):  # until the context is full, and what typed clients send for none
            fields["num_predict"] = -1
        if fields.get("think") == "max":  # no template knows that level
            fields["think"] = "high"
        if fields.get("repeat_last_n") == 0:  # a window of no tokens
            fields |= _PENALTIES_OFF
        return fields

    @property
    def n_top(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def answer_limit(self) -> int | None:
        """The most tokens in the answer, if there is a limit."""
        limit: int | None = self.options(0)["max_tokens"]
        return limit

    def may_truncate(self, llm: LLM) -> bool:
        """Not if the client counts on a longer context, which the model could have had. Then a refusal says so."""
        metadata = llm.model.metadata
        n_trained: int = metadata.get(f"{metadata['general.architecture']}.context_length", self.num_ctx)
        return self.truncate and min(self.num_ctx, n_trained) <= llm.max_length

    def chat_options(self, served: Served) -> ChatOptions:
        """Keywords for `LLM.encode`. Whoever sets `think` reads the field `thinking`."""
        is_separate = served.separate_reasoning or self.think is not None
        return self.thinking_options() | {"separate_reasoning": is_separate}

    def check_model(self, name: str, header: Header) -> None:
        if not self.is_empty:  # which only loads, and may name any model
            super().check_model(name, header)

    def reply(self, served: Served) -> Reply:
        if self.is_empty:
            return self.notice(served.name, is_loaded=True)
        n_loading = self.elapsed()
        return AnsweringReply(self, served, self.encoded(served), n_loading)

    def notice(self, name: str, *, is_loaded: bool) -> Reply:
        """The reply to a request that only loads or unloads."""
        reason = "load" if is_loaded else "unload"
        return Notice(_head(name) | self.said() | {"done": True, "done_reason": reason})

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to answer."""
        raise NotImplementedError

    def encoded(self, served: Served) -> Encoded:
        """The prompt."""
        raise NotImplementedError

    def said(self, text: str = "", thought: str | None = None, calls: Sequence[Json] = ()) -> Json:
        """The fields that hold an answer, or a piece of one."""
        raise NotImplementedError

    def remembered(self, prompt: Encoded, done: Completion) -> Json:
        """The fields with which a later request can go on."""
        return {}


class Notice(Reply):
    """One object, whether streamed or not."""

    def chunks(self) -> Iterator[Json]:
        yield self.whole()


class AnsweringReply(Reply):
    """A whole response is like a stream's last chunk, with the answer in it."""

    answers: Answers

    def __init__(self, ask: AnsweringAsk, served: Served, prompt: Encoded, load_duration: int) -> None:
        self.answers = Answers(served.llm, [prompt], ask.options)
        self._ask = ask
        self._name = served.name
        self._prompt = prompt
        self._load_duration = load_duration
        self._piece = functools.cache(served.llm.tokenizer.piece)

    def whole(self) -> Json:
        for _ in self.answers:
            pass
        done = self.answers.done[0]
        calls = [_call(index, call) for index, call in enumerate(done.tool_calls)]
        said = self._ask.said(done.text, done.reasoning, calls)
        return self.chunk() | said | self._ending(done) | self._logprobs(done.logprobs or [])

    def chunks(self) -> Iterator[Json]:
        call_indices = itertools.count()
        for update in self.answers:
            match update.event:
                case Text(text):
                    news = self._ask.said(text)
                case Reasoning(text):
                    news = self._ask.said(thought=text)
                case ToolCall() as call:
                    news = self._ask.said(calls=[_call(next(call_indices), call)])
                case done:
                    news = self._ending(done)
            yield self.chunk() | news | self._logprobs(update.logprobs)

    def chunk(self) -> Json:
        """One that adds nothing."""
        return _head(self._name) | self._ask.said() | {"done": False}

    def _ending(self, done: Completion) -> Json:
        return {
            "done": True,
            "done_reason": "length" if done.finish_reason == "length" else "stop",  # also after a call
            "total_duration": self._ask.elapsed(),
            "load_duration": self._load_duration,
            "prompt_eval_count": done.prompt_tokens,
            "prompt_eval_duration": nanoseconds(done.prompt_seconds),
            "eval_count": done.completion_tokens,
            "eval_duration": nanoseconds(done.generation_seconds),
        } | self._ask.remembered(self._prompt, done)

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        if not entries:
            return {}
        return {"logprobs": (with_alternatives(entry, self._piece) for entry in entries)}


def _head(name: str) -> Json:
    return {"model": name, "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}


def _call(index: int, call: ToolCall) -> Json:
    return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}

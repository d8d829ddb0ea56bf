"""llama-server's /infill."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from pyggml.api import settings
from pyggml.api.answers import Answers
from pyggml.api.asks import MAX_PARTS, Items, Json, Reply, Served
from pyggml.api.errors import unsupported
from pyggml.api.fields import Fields
from pyggml.api.gaps import encode_gap
from pyggml.api.llama_server.caution import MAX_CANDIDATES, Caution
from pyggml.api.openai.choices import ChoicesAsk
from pyggml.runtime import LLM, Completion
from pyggml.runtime.engine.prompts import Encoded
from pyggml.text import Text
from pyggml.text.gaps import Gap, OtherFile

_CAUTIOUS_SAMPLERS = ["top_k", "top_p", "infill"]


class ExtraChunk(Fields):
    """An item of `input_extra`."""

    where: ClassVar = "input_extra"
    unused: ClassVar = frozenset(("time",))

    text: str
    filename: str = "tmp"


class InfillAsk(ChoicesAsk):
    """The body. `prompt` is the current line up to the cursor, and so follows `input_prefix`."""

    unused: ClassVar = frozenset(("id_slot", "t_max_prompt_ms", "n_keep", "n_cache_reuse", "timings_per_token"))
    harmless: ClassVar = {"n_cmpl": (1,), "return_tokens": (False,)}

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraChunk] = Field([], max_length=MAX_PARTS)
    prompt: str = ""
    n: Literal[1] = 1
    n_indent: int = Field(0, ge=0, le=1 << 20)
    t_max_predict_ms: float = 0
    samplers: Items[str] | str = Field([])
    response_fields: Items[str] = Field([], max_length=MAX_PARTS)

    @property
    def n_top(self) -> int | None:
        return None

    @property
    def only_prepares(self) -> bool:
        """Editors send their other files ahead with an `n_predict` of 0, so that those are in the cache."""
        return self.max_tokens == 0

    def reply(self, served: Served) -> InfillReply:
        llm = served.llm
        options = self.options(0, may_be_empty=True)
        if self.only_prepares:
            options["max_tokens"] = 1  # a request for no tokens would not be run
        others = [OtherFile(chunk.filename, chunk.text) for chunk in self.input_extra]
        gap = Gap(self.input_prefix + self.prompt, self.input_suffix, others)
        prompt, is_cut = encode_gap(llm, gap, truncate=True, max_tokens=options["max_tokens"])
        options |= self._sampler_options(llm, prompt)
        return InfillReply(self, served.name, Answers(llm, [prompt], lambda choice: options), is_cut)

    def _sampler_options(self, llm: LLM, prompt: Encoded) -> Json:
        if not self.samplers or self.samplers in settings.NEUTRAL_VALUES["samplers"]:
            return {}
        if self.samplers != _CAUTIOUS_SAMPLERS:
            raise unsupported("this order of samplers", "samplers")
        assert prompt.chat
        top_k = self.top_k if self.top_k and self.top_k > 0 else MAX_CANDIDATES
        caution = Caution(llm.tokenizer, prompt.chat.stop_ids, top_k, 1 if self.top_p is None else self.top_p)
        return {"temperature": 0, "logits_processors": [*llm.defaults.get("logits_processors", ()), caution]}


class InfillReply(Reply):
    """Ends the answer itself at a line that is indented too little, or that begins too late."""

    answers: Answers

    def __init__(self, ask: InfillAsk, name: str, answers: Answers, is_cut: bool) -> None:
        self.answers = answers
        self._ask = ask
        self._name = name
        self._is_cut = is_cut
        self._last_line = ""  # from its newline on; the first line has none, and so no limit
        self._is_at_limit = False

    def whole(self) -> Json:
        return self._ending("".join(self._texts()))

    def chunks(self) -> Iterator[Json]:
        for text in self._texts():
            yield self.chunk(text)
        yield self._ending("")

    def chunk(self, text: str = "") -> Json:
        """A part of the stream that is not its last."""
        return {"index": 0, "content": text, "stop": False}

    def _texts(self) -> Iterator[str]:
        for update in self.answers:
            if self._ask.only_prepares or not isinstance(update.event, Text):
                continue
            text = update.event.text
            end = self._limit_in(text)
            if end is not None:
                self._is_at_limit = True
                self.answers.close()
                yield text[:end]
                return
            yield text

    def _limit_in(self, text: str) -> int | None:
        """Where in this next text the answer has to end, if it does."""
        assert self.answers.first_event_at
        milliseconds = 1000 * (time.monotonic() - self.answers.first_event_at)
        if 0 < self._ask.t_max_predict_ms < milliseconds and "\n" in text:
            return text.index("\n") + 1
        n_old = len(self._last_line)
        lines = self._last_line + text
        for indent in re.finditer(r"\n([ \t]*)(?=[^ \t])", lines):
            if len(indent[1]) < self._ask.n_indent:
                return indent.end() - n_old
        _, newline, last = lines.rpartition("\n")
        self._last_line = newline + last if newline else ""
        return None

    def _ending(self, text: str) -> Json:
        done = self.answers.done[0]
        body = self.chunk(text) | {
            "stop": True,
            "model": self._name,
            "tokens_predicted": done.completion_tokens,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": done.prompt_tokens + done.completion_tokens,  # those that the cache holds now
            "truncated": self._is_cut or done.cut_off == "context",
            "stop_type": self._stop_type(done),
            "stopping_word": "" if self._is_at_limit else done.stop_string or "",
            "timings": _timings(done),
        }
        return _selected(body, self._ask.response_fields) if self._ask.response_fields else body

    def _stop_type(self, done: Completion) -> str:
        if self._is_at_limit or done.finish_reason == "length":
            return "limit"
        return "word" if done.stop_string else "eos"


def _timings(done: Completion) -> Json:
    def of_stage(stage: str, n_tokens: int, seconds: float) -> Json:
        return {
            f"{stage}_n": n_tokens,
            f"{stage}_ms": 1000 * seconds,
            f"{stage}_per_token_ms": 1000 * seconds / n_tokens if n_tokens else 0.0,
            f"{stage}_per_second": n_tokens / seconds if seconds else 0.0,
        }

    return (
        {"cache_n": done.cached_tokens}
        | of_stage("prompt", done.prompt_tokens - done.cached_tokens, done.prompt_seconds)
        | of_stage("predicted", done.completion_tokens, done.generation_seconds)
    )


def _selected(body: Json, paths: list[str]) -> Json:
    """The values at paths such as `timings/prompt_n`, each under its whole path."""
    flat: dict[str, Any] = body | {f"timings/{name}": value for name, value in body["timings"].items()}
    return {path: flat[path] for path in paths if path in flat}

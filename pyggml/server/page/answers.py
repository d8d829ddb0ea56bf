"""/page/chat: an answer as the events that the page shows. It is no API for other clients.

start      the model has taken the conversation: n_prompt, n_context
progress   n_done of n_prompt, and is_waiting; sent while there is nothing else to say
spans      more of the thought or the text, with its tokens' probabilities; n_tokens so far, in so many seconds
end        n_tokens and seconds, and whether the answer was cut_off
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from pyggml.api.answers import Answers
from pyggml.api.asks import Items, Json, Reply, SamplingAsk, Served
from pyggml.api.openai.chat import openai_message
from pyggml.runtime import LLM, Completion, TokenLogprob
from pyggml.runtime.engine.prompts import Encoded
from pyggml.server.page.spans import Span, SpanReader
from pyggml.text.chat.answer import Answer

N_LIKELIEST = 5  # tokens that are listed for each place


class PageAsk(SamplingAsk):
    """The body, whose messages are in OpenAI's form."""

    keep_alive_seconds: ClassVar = 0.25  # each moves the progress bar

    messages: Items[Json] = Field(min_length=1)

    @property
    def is_streamed(self) -> bool:
        return True

    def reply(self, served: Served) -> PageReply:
        messages = [openai_message(message) for message in self.messages]
        prompt = served.llm.encode(messages, separate_reasoning=True)
        return PageReply(served.llm, prompt, self.sampling() | {"logprobs": N_LIKELIEST})


class PageReply(Reply):
    """One answer, always streamed."""

    answers: Answers

    def __init__(self, llm: LLM, prompt: Encoded, options: Json) -> None:
        self._tokenizer = llm.tokenizer
        self._start = {"type": "start", "n_prompt": len(prompt.ids), "n_context": llm.max_length}
        self._reader = SpanReader(llm.tokenizer, Answer(llm.tokenizer, llm.defaults.get("stop"), prompt.chat))
        self.answers = Answers(llm, [prompt], lambda choice: options)

    def chunks(self) -> Iterator[Json]:
        yield self._start
        n_tokens = 0
        for update in self.answers:
            n_tokens += len(update.logprobs)
            spans = [span for token in update.logprobs for span in self._reader.push(token)]
            done = update.event if isinstance(update.event, Completion) else None
            if done:
                spans += self._reader.flush()
            if spans:
                yield self._spans_event(spans, n_tokens)
            if done:
                yield _end_event(done)

    def progress(self) -> Json:
        """For any thread. Once the prompt is read, the event has no numbers."""
        streams = self.answers.streams
        progress = streams[0].prompt_progress if streams else None
        return {"type": "progress"} | (progress._asdict() if progress else {})

    def _spans_event(self, spans: list[Span], n_tokens: int) -> Json:
        assert self.answers.first_event_at is not None
        return {
            "type": "spans",
            "spans": [span._asdict() | {"tokens": [self._choice(token) for token in span.tokens]} for span in spans],
            "n_tokens": n_tokens,
            "seconds": time.monotonic() - self.answers.first_event_at,
        }

    def _choice(self, token: TokenLogprob) -> Json:
        """The token that was chosen, and the likeliest of the others."""
        others = [self._candidate(id, logprob) for id, logprob in token.top.items() if id != token.id]
        return self._candidate(token.id, token.logprob) | {"others": others}

    def _candidate(self, id: int, logprob: float) -> Json:
        text = self._tokenizer.piece(id).decode(errors="backslashreplace")
        return {"text": text, "probability": float(f"{math.exp(logprob):.4g}")}


def _end_event(done: Completion) -> Json:
    return {
        "type": "end",
        "n_tokens": done.completion_tokens,
        "seconds": done.generation_seconds,
        "cut_off": done.cut_off,
    }

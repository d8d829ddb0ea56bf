"""A request for text: its tokens so far, how it samples and when it stops, and what has come of it."""

from __future__ import annotations

import functools
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyggml.runtime.arguments import count
from pyggml.runtime.engine.completion import Completion, CutOff, FinishReason, PromptProgress
from pyggml.runtime.engine.prompts import Encoded
from pyggml.runtime.engine.sampling import Sampler, SamplingOptions, TokenLogprob, largest, log_softmax
from pyggml.runtime.forward.graphs import Outputs
from pyggml.runtime.forward.run import Floats
from pyggml.runtime.loaded import LoadedModel
from pyggml.text.chat.answer import Answer, Piece
from pyggml.text.chat.prompt import ChatOptions, plain_stop_ids
from pyggml.text.constrain.grammar import text_form
from pyggml.text.constrain.guide import Guide
from pyggml.text.tools.typed import is_type, schema_of


class Options(ChatOptions, SamplingOptions, total=False):
    """The options of a request. None means the default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    json_schema: Mapping[str, Any] | type[Any] | None
    grammar: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    on_progress: Callable[[PromptProgress], object] | None


class Request:
    """Only the thread that runs a step changes a request, except that its reader takes the `pieces`.

    `options` has no None, and has the sampling defaults. The context has `room` for so many tokens after the prompt.
    """

    def __init__(self, model: LoadedModel, encoded: Encoded, options: Mapping[str, Any], *, room: int) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(Options.__annotations__)}")
        tokenizer = model.tokenizer
        self.tokens = array("i", encoded.ids)
        self.n_prompt = len(self.tokens)
        self.spans = encoded.spans

        # Where it ends.
        max_tokens = count("max_tokens", options.get("max_tokens", room), 0)
        self.limit = self.n_prompt + min(max_tokens, room)
        self._limit_is_context = "max_tokens" not in options or max_tokens > room
        end_ids = encoded.chat.stop_ids if encoded.chat else plain_stop_ids(tokenizer, self.tokens)
        self.stop_ids = frozenset() if options.get("ignore_eos") else end_ids

        # How its tokens are read.
        self._new_answer = functools.partial(Answer, tokenizer, options.get("stop", ()), encoded.chat)
        self._answer = self._new_answer()
        self._answer_is_torn = False  # whether it is being changed, which Ctrl-C may leave half done

        # Which probabilities it reports.
        self._n_top = count("logprobs", options["logprobs"], 0, model.n_vocab) if "logprobs" in options else None
        self._n_prompt_top = count("prompt_logprobs", options.get("prompt_logprobs", 0), 0, model.n_vocab)
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] | None = [] if "prompt_logprobs" in options else None
        self.next_scored = 1 if "prompt_logprobs" in options else self.n_prompt  # a position in the prompt

        # How it chooses.
        schema = options.get("json_schema")
        self._answer_type = None if schema is None else object
        if is_type(schema):
            self._answer_type = schema
            schema = schema_of(schema)
        form = text_form(schema, options.get("grammar"))
        n_allowed = self.limit - self.n_prompt
        guide = Guide(
            tokenizer, encoded.chat, form, self._answer, end_ids, n_prompt=self.n_prompt, max_tokens=n_allowed
        )
        sampling = {name: value for name, value in options.items() if name in SamplingOptions.__annotations__}
        if guide.is_needed:
            sampling["logits_processors"] = [*sampling.get("logits_processors", ()), guide]
        self.sampler = Sampler(model.n_vocab, self.n_prompt, **sampling)
        self.dictated = guide.dictated
        self.is_seeded = "seed" in options
        needs_whole_rows = "logprobs" in options or "prompt_logprobs" in options
        self.outputs = Outputs(n_best=0 if needs_whole_rows else self.sampler.shortlist)

        # What has come of it.
        self.on_progress: Callable[[PromptProgress], object] | None = options.get("on_progress")
        if self.on_progress is not None and not callable(self.on_progress):
            raise TypeError(f"on_progress should be a function, not {type(self.on_progress).__name__}")
        self.pieces = deque[Piece]()  # what the caller has not taken yet
        self.outcome: Completion | Exception | None = None
        self.n_drafted = 0
        self.n_accepted = 0
        self.n_cached = 0
        self._n_reasoning = 0
        self._end_logprob: TokenLogprob | None = None
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def is_scoring(self) -> bool:
        """Whether tokens of the prompt still lack their log-probabilities."""
        return self.next_scored < self.n_prompt

    @property
    def has_started(self) -> bool:
        """Whether it has got its cells."""
        return self._started is not None

    @property
    def is_answering(self) -> bool:
        """Whether it has got past its prompt."""
        return len(self.tokens) > self.n_prompt

    def has_news(self) -> bool:
        """Whether there is a piece to take, or the request has ended."""
        return bool(self.pieces) or self.outcome is not None

    def start(self, n_cached: int) -> None:
        """Notes that the request has got its cells. Resuming after a suspension does not count."""
        if self._started is None:
            self._started = time.perf_counter()
            self.n_cached = n_cached

    def score_prompt(self, rows: Sequence[Floats]) -> int:
        """Takes the logits that precede the prompt's tokens from `next_scored` on, and says how many rows it used."""
        assert self.prompt_logprobs is not None
        tokens = self.tokens[self.next_scored : self.n_prompt][: len(rows)]
        entries = [_entry(id, log_softmax(row), self._n_prompt_top) for id, row in zip(tokens, rows, strict=False)]
        self.prompt_logprobs = self.prompt_logprobs + entries  # a new list, since the caller may be reading the old
        self.next_scored += len(entries)
        return len(entries)

    def sample(self, logits: Floats) -> int:
        """Chooses from a whole row of logits, which it overwrites."""
        logprobs = None if self._n_top is None else log_softmax(logits)
        token = self.sampler.sample(logits, self.tokens)
        if logprobs is not None and token in self.stop_ids:
            self._end_logprob = _entry(token, logprobs, self._n_top or 0)
        elif logprobs is not None:
            self.logprobs.append(_entry(token, logprobs, self._n_top or 0))
        return token

    def accept(self, token: int) -> FinishReason | None:
        """Takes the next token, and says why it is the last, if it is."""
        if self._first_token is None:
            self._first_token = time.perf_counter()
        if token in self.stop_ids:
            return "stop"
        self._answer_is_torn = True
        self.tokens.append(token)
        self.pieces += self._answer.push(token)
        self._answer_is_torn = False
        if self._answer.is_thinking:
            self._n_reasoning += 1
        if self._answer.stop_string:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def finish(self, reason: FinishReason) -> Completion:
        """Gives out what was held back, and sets `outcome`."""
        if self._answer_is_torn:
            self._answer = self._new_answer()
            for token in self.tokens[self.n_prompt :]:
                self._answer.push(token)
        del self.logprobs[len(self.tokens) - self.n_prompt :]
        self._answer_is_torn = True
        self.pieces += self._answer.flush()
        if reason == "stop" or (reason == "length" and self._answer.stop_string):
            reason = "tool_calls" if self._answer.calls else "stop"
        answer = self.tokens[self.n_prompt :].tolist()
        now = time.perf_counter()
        first_token = self._first_token or now
        started = self._started or first_token
        self.outcome = completion = Completion(
            text=self._answer.text,
            token_ids=answer,
            finish_reason=reason,
            prompt_tokens=self.n_prompt,
            completion_tokens=len(answer),
            cached_tokens=self.n_cached,
            logprobs=None if self._n_top is None else self.logprobs,
            prompt_seconds=first_token - started,
            generation_seconds=now - first_token,
            drafted_tokens=self.n_drafted,
            accepted_tokens=self.n_accepted,
            prompt_logprobs=self.prompt_logprobs,
            reasoning=self._answer.reasoning,
            tool_calls=self._answer.calls,
            reasoning_tokens=self._n_reasoning,
            stop_string=self._answer.stop_string,
            end_logprob=self._end_logprob,
            cut_off=self._cut_off() if reason == "length" else None,
            answer_type=self._answer_type,
        )
        return completion

    def _cut_off(self) -> CutOff:
        return "context" if self._limit_is_context or len(self.tokens) < self.limit else "max_tokens"


def _entry(token: int, logprobs: Floats, n_top: int) -> TokenLogprob:
    return TokenLogprob(token, float(logprobs[token]), {id: float(logprobs[id]) for id in largest(logprobs, n_top)})

"""Text in, text out: a context with a scheduler, samplers and reuse of prefixes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Self, Unpack, cast

from pyggml.graph.types import Type
from pyggml.kv import reuse
from pyggml.runtime.arguments import count, real, token_ids
from pyggml.runtime.context import decoder_of
from pyggml.runtime.engine.completion import Completion
from pyggml.runtime.engine.driver import Driver, is_in_event_loop
from pyggml.runtime.engine.generation import Generation
from pyggml.runtime.engine.prompt_cache import PROMPT_CACHE_BYTES, PromptCache
from pyggml.runtime.engine.prompts import Encoded, Messages, Prompt, encode, is_chat, naming_prompt, snapshot
from pyggml.runtime.engine.request import Options, Request
from pyggml.runtime.engine.sampling import sampling_defaults
from pyggml.runtime.engine.scheduler import Scheduler
from pyggml.runtime.engine.search import BeamSearch, ContrastiveSearch
from pyggml.runtime.engine.strategy import Strategy
from pyggml.runtime.engine.stream import Stream
from pyggml.runtime.inspect.interventions import Intervention
from pyggml.runtime.model import ContextOptions, Model, load
from pyggml.runtime.speculate.drafting import Draft, Drafting, open_draft
from pyggml.text import Tokenizer
from pyggml.text.chat.prompt import ChatOptions

MAX_BRANCHES = 1024


class LLM:
    """Generates text with a model, or with the one that `load` gives for `source`, `quantize`, `lora` and `mmproj`.

    Other keywords go to `Model.context`. Any number of threads may call it at once: their requests run in one batch,
    and each reuses the longest prefix that any other has left in the cache. A prompt is text, in which special tokens
    are parsed, or token ids, or a list of chat messages. `defaults` holds the options that a request leaves out.
    Messages may have pictures, each of which is scaled down to take at most `image_max_tokens`.

    Tokens are guessed ahead and checked several at a time, which changes only the speed. `draft` says how: True looks
    them up in the text so far, and asks the model's own draft head if it has one. A `Model` or a source is a smaller
    model with the same vocabulary, or a head in a file of its own, such as Gemma 4's assistant.

    `prompt_cache` is a folder in which long prompts outlive the process, in up to `prompt_cache_bytes`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Model,
        *,
        quantize: Type | str | None = None,
        lora: str | os.PathLike[str] | None = None,
        mmproj: str | os.PathLike[str] | Literal[False] | None = None,
        image_max_tokens: int | None = None,
        draft: Draft = True,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_bytes: int = PROMPT_CACHE_BYTES,
        **context_options: Unpack[ContextOptions],
    ) -> None:
        for_load = _given({"quantize": quantize, "lora": lora, "mmproj": mmproj})
        if isinstance(source, Model) and for_load:
            raise ValueError(f"this model is already loaded; pass {next(iter(for_load))} to pyggml.load instead")
        self.image_max_tokens = None if image_max_tokens is None else count("image_max_tokens", image_max_tokens, 1)
        self.model = source if isinstance(source, Model) else load(source, **for_load)
        self._owns_model = self.model is not source
        self.defaults = sampling_defaults(self.model.metadata, self.model.name)
        drafts_from = open_draft(draft, self.model)
        context_options.setdefault("draft_head", False if isinstance(drafts_from, Model) else drafts_from)
        self.context = self.model.context(**context_options)
        decoder = decoder_of(self.context)
        self._store = decoder.store
        self._drafting = Drafting(drafts_from, self.model, decoder)
        self._prompt_cache: PromptCache | None = None
        if prompt_cache is not None:
            max_bytes = count("prompt_cache_bytes", prompt_cache_bytes, 1, 1 << 60)
            self._prompt_cache = PromptCache(prompt_cache, max_bytes, self.model, decoder)
        self._scheduler: Scheduler | None = Scheduler(decoder, sum(self.model.bytes_per_token))
        self._driver = Driver(self._scheduler)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self.model.tokenizer

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self.context.max_length

    @property
    def n_requests(self) -> int:
        """How many requests are running or waiting."""
        return self._scheduler.n_requests if self._scheduler else 0

    @property
    def n_running(self) -> int:
        """How many of them are running."""
        return self._scheduler.n_running if self._scheduler else 0

    def encode(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> Encoded:
        """The prompt as the model gets it, in `.ids`. The result is a prompt too, which keeps these options."""
        if unknown := options.keys() - ChatOptions.__annotations__.keys():
            raise TypeError(
                f"{min(unknown)!r} is no option of a prompt; there are {', '.join(ChatOptions.__annotations__)}"
            )
        can_grow = self.max_length < self._open().decoder.max_positions
        if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping):
            prompt = cast(Prompt, list(prompt))
        defaults = self.defaults if is_chat(prompt) else {}
        for_chat, _ = _divided(defaults | _given(options))
        return encode(
            self.model, self.max_length, prompt, for_chat, can_grow=can_grow, image_max_tokens=self.image_max_tokens
        )

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues the prompt, by default until the model stops or the context is full.

        Sampling: `temperature` (0 takes the likeliest token), `top_k` (0 for no limit), `top_p`, `min_p`, `seed`.
        Before it: `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `logit_bias` `{id: bias}`,
        `logits_processors` `[(token_ids, logits) -> logits]`, and `json_schema` or a GBNF `grammar`.
        Ending: `max_tokens`, `stop` strings, `ignore_eos`. `logprobs=n` reports each token and the `n` likeliest,
        and `prompt_logprobs=n` does so for the prompt's tokens from the second on.
        `json_schema` may be a type, such as a pydantic model, of which `.parsed` then gives an instance.
        `on_progress` is called with `(n_done, n_prompt, is_waiting)`, as one named tuple, as the prompt is evaluated.
        """
        return self._generate([self._request(prompt, options)])[0]

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """The assistant's answer to `[{"role": "user", "content": "Hello"}, ...]`, with the options of `generate`.

        `tools` are typed functions or OpenAI's schemas, and `tool_choice` is "auto", "none", "required" or a name;
        `parallel_tool_calls=False` allows one call. A thought goes to `.reasoning`, or with
        `separate_reasoning=False` stays in the text. `chat_template_kwargs` are the template's variables, and
        `continue_final_message` goes on with the assistant's last message.
        """
        if isinstance(messages, str | Mapping) or not is_chat(messages := list(messages)):
            raise ValueError('messages should be a list like [{"role": "user", "content": "Hello"}]')
        return self.generate(messages, **options)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """As `generate`, but returns at once: iterate for pieces of text, then read `.completion`, or `.close()` it.

        `async for` works too. In an event loop, another thread encodes the prompt, so a refusal comes with the reading.
        """
        self._open()
        if not is_in_event_loop():
            return Stream(self._driver, self._generation(self._request(prompt, options)))
        prompt = snapshot(prompt)
        options = snapshot(options)
        return Stream(self._driver, lambda: self._generation(self._request(prompt, options)))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Completion]:
        """As `generate` for each prompt, with as many running at once as fit. What they share is evaluated once.

        An error names the index of its prompt.
        """
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts; use generate for one")
        requests = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index):
                requests.append(self._request(prompt, options))
        return self._generate(requests, names_prompts=True)

    def score(self, prompt: Prompt, continuations: Iterable[str | Iterable[int]]) -> list[float]:
        """The log-probability of each continuation, which is text or token ids. The prompt is computed once."""
        if isinstance(continuations, str):
            raise TypeError("score takes a list of continuations")
        encoded = self.encode(prompt)
        start = list(encoded.ids)
        requests = []
        for continuation in continuations:
            ids = self._continuation(prompt, start, continuation)
            whole = Encoded(start + ids, spans=encoded.spans)
            requests.append(self._request(whole, {"max_tokens": 0, "prompt_logprobs": 0}))
            requests[-1].next_scored = len(start)
        scored = self._generate(requests)
        return [float(sum(token.logprob for token in done.prompt_logprobs or ())) for done in scored]

    def beam_search(self, prompt: Prompt, *, n_beams: int = 4, max_tokens: int = 64) -> list[Completion]:
        """The `n_beams` likeliest continuations that the search finds, best first."""
        n_beams = count("n_beams", n_beams, 1, MAX_BRANCHES)
        max_tokens = count("max_tokens", max_tokens)
        prompt = self.encode(prompt)
        options: Options = {"max_tokens": max_tokens}
        request = self._request(prompt, options)
        search = BeamSearch(request, self._open().decoder, n_beams)
        search.use_prompt_cache(self._prompt_cache)
        (done,) = self._run([search])
        answers = [_answer(self._request(prompt, options), beam.tokens, done.cached_tokens) for beam in search.beams]
        return [dataclasses.replace(done, score=beam.score) for done, beam in zip(answers, search.beams, strict=True)]

    def contrastive_search(
        self, prompt: Prompt, *, top_k: int = 4, alpha: float = 0.6, max_tokens: int = 64
    ) -> Completion:
        """A likely continuation that avoids repeating itself, more so as `alpha` nears 1."""
        top_k = count("top_k", top_k, 1, MAX_BRANCHES)
        alpha = real("alpha", alpha, 0, 1)
        request = self._request(prompt, {"max_tokens": count("max_tokens", max_tokens)})
        return self._run([ContrastiveSearch(request, self._open().decoder, top_k, alpha)])[0]

    def intervene(self, functions: Mapping[str, Intervention]) -> AbstractContextManager[None]:
        """As `Context.intervene`, for all requests that run meanwhile. They use no drafts and no stored prefixes."""
        return self.context.intervene(functions)

    def forget(self) -> None:
        """Drops all stored prefixes. Requests that are under way evaluate their tokens again."""
        self._open().alone(lambda: reuse.forget(self._store))

    def close(self) -> None:
        """Cancels all requests and frees the cache, and the model too if it was loaded here."""
        if self._scheduler:
            self._driver.finish_preparing()
            self._scheduler.alone(self.context.close, cancel=True)
            self._driver.join()
            self._scheduler = None
            self._drafting.close()
        if self._prompt_cache:
            self._prompt_cache.close()
            self._prompt_cache = None
        if self._owns_model:
            self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Scheduler:
        scheduler = self._scheduler
        self._store.check_open()
        return cast(Scheduler, scheduler)

    def _generation(self, request: Request, index: int = 0) -> Generation:
        generation = Generation(request, self._open().decoder, index, self._drafting)
        generation.use_prompt_cache(self._prompt_cache)
        return generation

    def _generate(self, requests: Sequence[Request], names_prompts: bool = False) -> list[Completion]:
        return self._run([self._generation(request, i) for i, request in enumerate(requests)], names_prompts)

    def _run(self, strategies: Sequence[Strategy], names_prompts: bool = False) -> list[Completion]:
        scheduler = self._open()
        for strategy in strategies:
            strategy.caller = strategies[0].caller
        streams = [Stream(self._driver, strategy) for strategy in strategies]
        try:
            for index, stream in enumerate(streams):
                with naming_prompt(index if names_prompts else None):
                    for _ in stream:
                        pass
        finally:
            for strategy in strategies:
                scheduler.cancel(strategy, wait=False)
            for stream in streams:
                stream.close()
        return [cast(Completion, stream.completion) for stream in streams]

    def _continuation(self, prompt: Prompt, start: list[int], given: str | Iterable[int]) -> list[int]:
        """Text alone may get a space before it, so it is encoded with the prompt unless that changes the prompt."""
        if not isinstance(given, str):
            return token_ids(given, self.model.n_vocab).tolist()
        alone = self.tokenizer.encode(given, add_special=False, parse_special=True)
        whole = self.tokenizer.encode(prompt + given, parse_special=True) if isinstance(prompt, str) else []
        return whole[len(start) :] if whole[: len(start)] == start else alone

    def _request(self, prompt: Prompt, options: Options) -> Request:
        given = _given(options)
        for_chat, _ = _divided(given)
        encoded = self.encode(prompt, **for_chat)
        _, for_request = _divided(_given(self.defaults) | given)
        return Request(self.model, encoded, for_request, room=max(1, self.max_length - len(encoded.ids)))


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _divided(options: Mapping[str, Any]) -> tuple[ChatOptions, dict[str, Any]]:
    """The options that shape a chat's prompt, and the others."""
    for_chat = {name: value for name, value in options.items() if name in ChatOptions.__annotations__}
    others = {name: value for name, value in options.items() if name not in for_chat}
    return cast(ChatOptions, for_chat), others


def _answer(request: Request, tokens: Sequence[int], n_cached: int) -> Completion:
    """The completion for tokens that a search has chosen."""
    request.start(n_cached)
    endings = [request.accept(token) for token in tokens]
    return request.finish(endings[-1] or "length")

"""Results of version 1 record neither their request nor their model's files. Their bodies still tell something."""

from __future__ import annotations

from pyggml.api import ROUTES, ApiError, Ask, Served, parse
from pyggml.api.answers import MAX_AT_ONCE
from pyggml.api.openai.choices import ChoicesAsk
from pyggml.api.openai.embeddings import EmbeddingsAsk
from pyggml.batch.rows import Json, Result, request_of
from pyggml.errors import Error

_OBJECTS = {
    "/v1/chat/completions": "chat.completion",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "list",
    "/v1/responses": "response",
}


def mismatch(result: Result, row: Json, served: Served) -> str | None:
    """What shows that the result is not this row's answer, if anything does."""
    try:
        url, body = request_of(row)
    except ApiError as error:
        return str(error)
    is_newer_route = url == "/infill" or url.startswith("/api/")  # than any result without a stamp
    if is_newer_route or (url in _OBJECTS and result.kind != _OBJECTS[url]):
        return f"it is no answer of {url}"
    try:
        ask = parse(ROUTES[url], body)
        n_prompt = _prompt_tokens(ask, served)
    except (ApiError, Error, ValueError, TypeError):  # such as a prompt that fitted a larger -c
        return None
    if n_prompt is not None and n_prompt != result.prompt_tokens:
        return f"its prompt had {result.prompt_tokens} tokens, and this one has {n_prompt}"
    if isinstance(ask, ChoicesAsk):
        limit = ask.options(0)["max_tokens"]
        if result.n_choices != ask.n_choices:
            return f"it has {result.n_choices} choices"
        if limit is not None and result.completion_tokens > limit * ask.n_choices:
            return "it is longer than max_tokens"
    return None


def _prompt_tokens(ask: Ask, served: Served) -> int | None:
    """As `usage` counts them, without running the model. None where the count may differ from day to day."""
    if isinstance(ask, EmbeddingsAsk):
        texts = served.encoder.tokenize(ask.input, truncate=ask.truncate, prompt_name=ask.prompt_name)
        return sum(len(text.ids) for text in texts)
    if not isinstance(ask, ChoicesAsk) or ask.n_choices > MAX_AT_ONCE:
        return None
    if hasattr(ask, "messages") and "strftime_now" in (served.llm.tokenizer.chat_template or ""):
        return None
    reply = ask.reply(served)
    reply.close()
    assert reply.answers
    first_of_each_prompt = [done for choice, done in reply.answers.done.items() if choice % ask.n == 0]
    return sum(done.prompt_tokens for done in first_of_each_prompt)

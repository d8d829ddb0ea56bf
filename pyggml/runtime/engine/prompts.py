"""From what a caller gives as a prompt to checked token ids."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from pyggml.errors import ShapeError
from pyggml.runtime.arguments import count, token_ids
from pyggml.runtime.engine.prompt_pictures import PromptSight, too_long
from pyggml.runtime.loaded import LoadedModel
from pyggml.text.chat.prompt import Chat, ChatOptions, prepare_chat
from pyggml.text.tokens.lengths import Limit
from pyggml.vision.tiles import Span

T = TypeVar("T")

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Encoded:
    """A prompt that fits the context. If it is a conversation, `chat` says how to read the answer.

    `spans` are the stretches of `ids` that stand for pictures.
    """

    ids: Sequence[int]
    chat: Chat | None = None
    spans: tuple[Span, ...] = ()


Prompt = str | Iterable[int] | Messages | Encoded


def encode(
    model: LoadedModel,
    n_ctx: int,
    prompt: Prompt,
    options: ChatOptions,
    *,
    can_grow: bool,
    image_max_tokens: int | None = None,
) -> Encoded:
    """The prompt's ids. Special tokens are parsed in a text, and never in messages."""
    if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable | Encoded):
        raise TypeError(f"a prompt is a str, a list of token ids or a list of messages, not {type(prompt).__name__}")
    given: Any = prompt if isinstance(prompt, str | Encoded) else list(prompt)
    limit = Limit(n_ctx, can_grow)
    chat = None
    spans: tuple[Span, ...] = ()
    if is_chat(given):
        if (budget := options.get("reasoning_budget")) is not None:
            count("reasoning_budget", budget, 0)
        sight = PromptSight(model, limit, image_max_tokens)
        chat = prepare_chat(model.tokenizer, given, limit, sight, **options)
        spans = sight.spans(chat.ids)
        given = chat.ids
    elif used := [name for name, value in options.items() if value is not None]:
        raise TypeError(f"{used[0]} needs a list of messages as the prompt")
    elif isinstance(given, Encoded):
        chat = given.chat
        spans = given.spans
        given = given.ids
    elif isinstance(given, str):
        limit.check_text(model.tokenizer, given)
        given = model.tokenizer.encode(given, parse_special=True)
    if not len(given):
        raise ShapeError("the prompt is empty; give at least one token")
    ids = token_ids(given, model.n_vocab)
    if len(ids) > n_ctx:
        raise too_long(limit, f"{len(ids):,}") if spans else limit.exceeded(f"{len(ids):,}")
    return Encoded(ids, chat, spans)


def counted_ids(
    model: LoadedModel,
    messages: Messages,
    options: ChatOptions,
    image_max_tokens: int | None,
    at_most: int = sys.maxsize,
) -> list[int]:
    """A conversation's ids, even if they are far too many for the context."""
    limit = Limit(at_most, can_grow=False)
    sight = PromptSight(model, limit, image_max_tokens, keeps_tiles=False)
    return prepare_chat(model.tokenizer, messages, limit, sight, **options).ids


@contextlib.contextmanager
def naming_prompt(index: int | None) -> Iterator[None]:
    """Has an error say which of several prompts it is about."""
    try:
        yield
    except Exception as error:
        if index is not None and error.args == (str(error),):
            error.args = (f"prompt {index}: {error}",)
        elif index is not None:
            error.add_note(f"This is about prompt {index}.")
        raise


def snapshot(given: T) -> T:
    """A copy of a prompt or of options that later changes to their lists and dictionaries do not reach."""
    copy: Any = given
    if isinstance(given, dict):
        copy = {key: snapshot(value) for key, value in given.items()}
    elif isinstance(given, list | Iterator):
        copy = list(given)
        if copy and not isinstance(copy[0], int):  # token ids may be very many
            copy = list(map(snapshot, copy))
    return cast(T, copy)


def is_chat(prompt: object) -> bool:
    """Whether it is a list of messages."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)

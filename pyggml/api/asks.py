"""What all routes share."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AliasChoices, Field, ValidationError

from pyggml.api import settings
from pyggml.api.answers import Answers
from pyggml.api.errors import ApiError, unsupported
from pyggml.api.fields import Fields
from pyggml.api.history import History
from pyggml.api.models import Header
from pyggml.runtime import LLM
from pyggml.runtime.embed.encoder import Encoder

Json = dict[str, Any]

MAX_PARTS = 4096  # the answers, or the texts to encode, in one request

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or pydantic describes every bad item, and holds the GIL meanwhile
Stops = Annotated[Items[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]


@dataclass(frozen=True)
class Served:
    """A model as clients see it."""

    model: LLM | Encoder
    name: str
    separate_reasoning: bool = True  # whether a chat completion has its thought in `reasoning_content`
    history: History = field(default_factory=History)

    @property
    def llm(self) -> LLM:
        """The model, if it generates."""
        if not isinstance(self.model, LLM):
            raise _cannot_generate(self.name)
        return self.model

    @property
    def encoder(self) -> Encoder:
        """The model, if it embeds or ranks."""
        if isinstance(self.model, LLM):
            raise _cannot_encode(self.name)
        return self.model

    @property
    def max_tokens(self) -> int:
        """The most tokens in a prompt with its answer, or in an encoder's text."""
        return self.model.max_length if isinstance(self.model, LLM) else self.model.max_tokens


def _cannot_generate(name: str) -> ApiError:
    return ApiError(404, f"{name} is an encoder, which only embeds or ranks; see /v1/embeddings and /v1/rerank")


def _cannot_encode(name: str) -> ApiError:
    return ApiError(404, f"{name} generates text; serve an embedding model or a reranker for this route")


class Reply:
    """The response to one request. Call either `whole` or `chunks`, once."""

    answers: Answers | None = None

    def __init__(self, body: Json) -> None:
        self._body = body

    def whole(self) -> Json:
        """The body. Its long lists are iterators, for `json_text`."""
        return self._body

    def chunks(self) -> Iterator[Json]:
        """The objects of a streamed response."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends the work that is still to do, from any thread."""
        if self.answers:
            self.answers.close()


class Ask(Fields):
    """A request's body."""

    unused: ClassVar = frozenset((
        "user", "metadata", "service_tier", "safety_identifier", "store", "prediction", "verbosity",
        "cache_prompt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    ))  # fmt: skip
    names_events: ClassVar[bool] = False  # whether a stream has `event:` lines
    needs_encoder: ClassVar[bool] = False
    keep_alive_seconds: ClassVar[float | None] = None  # if a silent stream needs them more often than usual

    model: str = ""  # the server finds it, before `reply`

    @property
    def n_choices(self) -> int:
        """How many answers are asked for."""
        return 1

    @property
    def is_streamed(self) -> bool:
        """Whether the client wants `chunks`."""
        return False

    def check_model(self, name: str, header: Header) -> None:
        """Refuses a model of the wrong kind before it is loaded, so that no other has to go for nothing."""
        if self.needs_encoder and header.generates:
            raise _cannot_encode(name)

    def reply(self, served: Served) -> Reply:
        """Encodes the prompts and queues them. Whatever is wrong with the request is raised here."""
        raise NotImplementedError

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        """The refusal in this API's form."""
        return error.body


class SamplingAsk(Ask):
    """The fields of every route that generates."""

    unused: ClassVar = settings.UNUSED
    harmless: ClassVar = settings.NEUTRAL_VALUES

    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    # Not in every API, but usual among other servers.
    seed: int | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int = -1
    ignore_eos: bool | None = None

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        """Ollama's clients put the sampling fields in `options`."""
        options = fields.get("options")
        if not isinstance(options, dict):
            return fields
        inner = {name: value for name, value in options.items() if value is not None}
        outer = {name: value for name, value in fields.items() if name != "options"}
        return inner | outer

    @property
    def is_streamed(self) -> bool:
        return self.stream

    def check_model(self, name: str, header: Header) -> None:
        if not header.generates:
            raise _cannot_generate(name)

    def sampling(self, choice: int = 0) -> Json:
        """Keywords for `LLM.stream`. None leaves a value to the model's defaults."""
        has_penalty = self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1)
        if has_penalty and self.repeat_last_n not in (-1, 64):  # no window, and the one that clients send unasked
            raise unsupported("repeat_last_n")
        return {
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # -1 is vLLM's way to say no limit
            "top_p": self.top_p,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "ignore_eos": self.ignore_eos,
            "seed": self._seed_of(choice),
        }

    def _seed_of(self, choice: int) -> int | None:
        """With a seed, the answers are repeatable and yet differ from each other."""
        if self.seed is None or self.seed == -1:  # -1 is random, as in llama.cpp
            return None
        return (self.seed + choice) % 2**63


A = TypeVar("A", bound=Fields)


def parse(kind: type[A], body: bytes | Json) -> A:
    """The checked request."""
    try:
        if isinstance(body, bytes):
            return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        return kind.model_validate(body)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
    name = ".".join(map(str, error["loc"]))[:100]
    if not name:
        raise ApiError(400, f"the body: {error['msg']}")
    raise ApiError(400, f"{name}: {error['msg']}", param=str(error["loc"][0]))


def json_text(body: Json, space: str = "") -> str:
    """The body as JSON. An iterator is written as a list, item by item, so that other threads can run meanwhile.

    `space` follows each comma and colon. Responses have none, since some clients search the text, as llama.vim does.
    """
    return "".join(_json_pieces(body, f",{space}", f":{space}"))


def _json_pieces(value: Any, comma: str, colon: str) -> Iterator[str]:
    if isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            if index:
                yield comma
            yield "".join(_json_pieces(item, comma, colon))
        yield "]"
    elif isinstance(value, dict) and any(isinstance(item, dict | Iterator) for item in value.values()):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            if index:
                yield comma
            yield json.dumps(key) + colon
            yield from _json_pieces(item, comma, colon)
        yield "}"
    else:
        yield json.dumps(value, separators=(comma, colon))


def format_in(config: Json, param: str) -> Any:
    """The `format` in an object of settings. A schema that lies beside it would enforce nothing."""
    for name in ("schema", "json_schema", "type"):
        if config.get(name) is not None:
            raise ApiError(400, f"{param}.{name} belongs inside {param}.format", param=param)
    return config.get("format")


def text_of(content: Any, kinds: tuple[str, ...], param: str) -> str:
    """Content that is a string, or a list of parts of these kinds."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ApiError(400, f"in {param}, content should be a string or a list of parts", param=param)
    for part in content:
        if part.get("type") not in kinds or not isinstance(part.get("text"), str):
            raise unsupported(f"content of type {part.get('type')!r:.40}", param)
    return "\n".join(part["text"] for part in content)

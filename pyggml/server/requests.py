"""What clients may ask. A field that is not listed here is refused by name, never ignored."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from pyggml.text import Tokenizer

MAX_CHOICES = 16  # `n` times the number of prompts
MAX_TOP_LOGPROBS = 20

# Fields that do not change the answer, and fields that are harmless with these values, which clients often send.
_UNUSED = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
_OFF: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
}

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class ApiError(Exception):
    """A refusal, with what OpenAI's error object holds."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class JsonSchema(BaseModel):
    """OpenAI's wrapper around a schema. Output always follows it, `strict` or not."""

    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    """Plain text, any JSON object, or JSON of a schema."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        """The schema to follow, if any."""
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format of type json_schema needs json_schema.schema", param="response_format")
        return self.json_schema.value


class StreamOptions(BaseModel):
    """Whether a last chunk gives the usage."""

    include_usage: bool | None = None


class Ask(BaseModel):
    """The fields that both routes share."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = ""  # there is only one, so any name will do
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=64)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    # Not OpenAI's, but usual among other servers.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    ignore_eos: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {k: v for k, v in fields.items() if v is not None and k not in _UNUSED and v not in _OFF.get(k, ())}
        if isinstance(stop := fields.get("stop"), str):
            fields["stop"] = [stop] if stop else []
        return fields

    @property
    def n_top(self) -> int | None:
        """How many alternatives to list for each token; None if no log-probabilities are wanted."""
        raise NotImplementedError

    def prompts(self, tokenizer: Tokenizer) -> list[Any]:
        """What to give `LLM.stream`: each gets `n` answers."""
        raise NotImplementedError

    @property
    def n_choices(self) -> int:
        """How many answers are asked for."""
        return self.n

    def options(self, choice: int) -> dict[str, Any]:
        """Keywords for `LLM.stream`. With a seed, the answers are repeatable and yet differ from each other."""
        same = {"stop", "temperature", "top_p", "min_p", "logit_bias", "ignore_eos"}
        same |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
        return self.model_dump(include=same, exclude_none=True) | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's way to say no limit
            "seed": None if self.seed is None or self.seed == -1 else (self.seed + choice) % 2**63,  # as in llama.cpp
            "logprobs": self.n_top,
            "json_schema": self.response_format.constraint(),
        }


class ChatAsk(Ask):
    """The body of /v1/chat/completions."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def n_top(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def prompts(self, tokenizer: Tokenizer) -> list[Any]:
        for message in self.messages:
            if message.get("role") in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
                raise ApiError(
                    400, "tools are not supported, and a message has a tool call or result", param="messages"
                )
            if message.get("role") not in ("system", "developer", "user", "assistant"):
                raise ApiError(400, "a message's role should be system, developer, user or assistant", param="messages")
        messages = [
            message | {"role": "system"} if message["role"] == "developer" else message for message in self.messages
        ]
        return [tokenizer.encode_chat(messages, **self.chat_template_kwargs)]


class TextAsk(Ask):
    """The body of /v1/completions."""

    prompt: list[str] | list[list[StrictInt]] = Field(min_length=1)
    max_tokens: int | None = Field(16, ge=1)
    logprobs: TopCount | None = None

    @model_validator(mode="before")
    @classmethod
    def _listed(cls, fields: Any) -> Any:
        match fields:
            case {"prompt": str() | [int(), *_]}:
                return fields | {"prompt": [fields["prompt"]]}
        return fields

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if self.n_choices > MAX_CHOICES:
            raise ValueError(f"n times the number of prompts is {self.n_choices}, and the limit is {MAX_CHOICES}")
        return self

    @property
    def n_top(self) -> int | None:
        return self.logprobs

    @property
    def n_choices(self) -> int:
        return self.n * len(self.prompt)

    def prompts(self, tokenizer: Tokenizer) -> list[Any]:
        return [tokenizer.encode(p, parse_special=True) if isinstance(p, str) else p for p in self.prompt]


A = TypeVar("A", bound=Ask)


def parse(kind: type[A], body: bytes) -> A:
    """The checked request."""
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as invalid:
        error = invalid.errors()[0]
    field = ".".join(map(str, error["loc"]))[:100]
    if error["type"] == "extra_forbidden":
        raise ApiError(400, f"{field} is not supported by this server", code="unsupported_parameter", param=field)
    raise ApiError(400, f"{field or 'the body'}: {error['msg']}", param=str(error["loc"][0]) if field else None)

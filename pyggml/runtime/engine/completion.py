"""What a request gives in the end."""

from __future__ import annotations

import contextlib
import json
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal, NamedTuple

from pyggml.runtime.engine.sampling import TokenLogprob
from pyggml.text import ToolCall
from pyggml.text.tools.typed import adapter_for

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
CutOff = Literal["max_tokens", "context"]


class PromptProgress(NamedTuple):
    """How many of a prompt's tokens are in the cache or in the current step, and whether it has yet to start."""

    n_done: int
    n_prompt: int
    is_waiting: bool


@dataclass(frozen=True)
class Completion:
    """An answer. `token_ids` lack the end-of-text token, but not the tokens of a stop string.

    `cached_tokens` of the prompt were not evaluated again. `prompt_seconds` runs up to the first token, without any
    wait for room, and `generation_seconds` from there to the last. Beam search gives a `score`: the log-probability.
    Of the `drafted_tokens` that were guessed ahead, `accepted_tokens` were right.
    `end_logprob` is the entry that `logprobs` lacks, of the end-of-text token. If the `finish_reason` is "length",
    `cut_off` says what the answer ran into: "max_tokens", or the end of the "context".
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    score: float | None = field(default=None, repr=False)
    prompt_seconds: float = field(default=0.0, repr=False, compare=False)
    generation_seconds: float = field(default=0.0, repr=False, compare=False)
    drafted_tokens: int = field(default=0, repr=False, compare=False)
    accepted_tokens: int = field(default=0, repr=False, compare=False)
    prompt_logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = field(default=0, repr=False)
    stop_string: str | None = field(default=None, repr=False)
    end_logprob: TokenLogprob | None = field(default=None, repr=False)
    cut_off: CutOff | None = field(default=None, repr=False)
    answer_type: InitVar[Any] = None  # that of `parsed`; no field, so that `dataclasses.asdict` stays plain data

    def __post_init__(self, answer_type: Any) -> None:
        if answer_type is not None:
            object.__setattr__(self, "answer_type", answer_type)

    @property
    def parsed(self) -> Any:
        """The answer as an instance of the type that was the `json_schema`, or as plain JSON data for a dictionary.

        It is None without a `json_schema`, and for tool calls. An answer that was cut off raises `ValueError`.
        """
        answer_type = vars(self).get("answer_type")
        if answer_type is None or self.tool_calls:
            return None
        if cause := self._why_unfinished():
            raise ValueError(f"the answer cannot be parsed, since {cause}; its start is in .text")
        return json.loads(self.text) if answer_type is object else adapter_for(answer_type).validate_json(self.text)

    def _why_unfinished(self) -> str | None:
        """JSON may be whole although the model had no time to stop. Only a number never shows that it is."""
        if self.finish_reason == "stop" and self.stop_string is None:
            return None
        with contextlib.suppress(ValueError):
            if type(json.loads(self.text)) not in (int, float):
                return None
        if self.cut_off == "max_tokens":
            return "it was cut off by max_tokens, which should be higher"
        if self.cut_off == "context":
            return "it was cut off by the end of the context, which needs a larger n_ctx or a shorter prompt"
        return f"it was cut off by the stop string {self.stop_string!r}" if self.stop_string else "it was cancelled"

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the conversation's next message, in OpenAI's form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message |= {"content": self.text or None, "tool_calls": [call.as_openai for call in self.tool_calls]}
        return message

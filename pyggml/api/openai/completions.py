"""OpenAI's /v1/completions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, cast

from pydantic import Field, StrictInt

from pyggml.api.answers import Update
from pyggml.api.asks import MAX_PARTS, Items, Json, Served
from pyggml.api.errors import ApiError
from pyggml.api.gaps import encode_gap
from pyggml.api.openai.choices import LIMIT_NAMES, ChoicesAsk, ChoicesReply
from pyggml.api.openai.logprobs import MAX_TOP_LOGPROBS, token_entry
from pyggml.runtime import LLM, Completion, TokenLogprob
from pyggml.runtime.engine.prompts import Encoded, Prompt, naming_prompt
from pyggml.text import Text
from pyggml.text.gaps import Gap


class TextAsk(ChoicesAsk):
    """The body."""

    harmless: ClassVar = {"add_special_tokens": (True,)}

    prompt: Items[str] | Items[Items[StrictInt]] = Field(min_length=1)
    max_tokens: int | None = Field(16, ge=-1, validation_alias=LIMIT_NAMES)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    suffix: str = ""

    @classmethod
    def tidied(cls, fields: Json) -> Json:
        fields = super().tidied(fields)
        match fields:
            case {"prompt": str() | [int(), *_]}:
                return fields | {"prompt": [fields["prompt"]]}
        return fields

    @property
    def n_top(self) -> int | None:
        return self.logprobs

    @property
    def n_choices(self) -> int:
        return self.n * len(self.prompt)

    def options(self, choice: int, *, may_be_empty: bool = False) -> Json:
        options = super().options(choice, may_be_empty=self.echo)
        options["prompt_logprobs"] = self.logprobs if self.echo else None
        return options

    def reply(self, served: Served) -> TextReply:
        if self.n_choices > MAX_PARTS:
            message = f"n times the number of prompts is {self.n_choices:,}, and the limit is {MAX_PARTS:,}"
            raise ApiError(400, message, param="prompt")
        prompts = []
        for index, prompt in enumerate(self.prompt):
            with naming_prompt(index if len(self.prompt) > 1 else None):
                prompts.append(self._encoded(served.llm, cast(Prompt, prompt)))
        return TextReply(self, served, prompts)

    def _encoded(self, llm: LLM, prompt: Prompt) -> Encoded:
        if not self.suffix:
            return llm.encode(prompt)
        if self.echo or not isinstance(prompt, str):
            raise ApiError(400, "suffix cannot be combined with echo, or with a prompt of token ids", param="suffix")
        encoded, _ = encode_gap(llm, Gap(prompt, self.suffix))
        return encoded


class TextReply(ChoicesReply):
    """Each choice is a text, after its prompt with `echo`."""

    def __init__(self, ask: TextAsk, served: Served, prompts: Sequence[Encoded]) -> None:
        super().__init__(ask, served, prompts, "cmpl", "text_completion")
        self._ask = ask
        self._prompts = prompts
        self._tokenizer = served.llm.tokenizer
        self._offsets = Counter[int]()  # of each answer's next token in its text

    def choice(self, last: Update, done: Completion) -> Json:
        return self._fields(last, done.text, done.logprobs or [], is_first=True)

    def delta(self, update: Update, *, is_first: bool) -> Json:
        text = update.event.text if isinstance(update.event, Text) else ""
        return self._fields(update, text, update.logprobs, is_first=is_first)

    def _fields(self, update: Update, text: str, entries: list[TokenLogprob], *, is_first: bool) -> Json:
        echoes_now = self._ask.echo and is_first
        if echoes_now:
            text = self._prompt_text(update.choice) + text
        if self._ask.logprobs is None:
            return {"text": text}
        # Whoever scores a prompt drops as many entries as max_tokens, so one that ends the text has to be there.
        if self._ask.echo and isinstance(update.event, Completion) and update.event.end_logprob:
            entries = [*entries, update.event.end_logprob]
        ids = [entry.id for entry in entries]
        scores: Sequence[TokenLogprob | None] = entries

        if echoes_now:
            prompt_ids = self._prompts[update.choice // self._ask.n].ids
            prompt_entries = update.stream.prompt_logprobs or []
            ids = [prompt_ids[0], *(entry.id for entry in prompt_entries), *ids]
            scores = [None, *prompt_entries, *entries]  # nothing comes before the first token
            # Encoding may have put BOS and a space before the text.
            n_encoded = sum(map(self._n_characters, ids[: len(prompt_ids)]))
            self._offsets[update.choice] = min(0, len(self._prompt_text(update.choice)) - n_encoded)

        logprobs = {
            "tokens": [self._piece(id).decode(errors="backslashreplace") for id in ids],
            "token_logprobs": [self._logprob(entry) if entry else None for entry in scores],
            "top_logprobs": (self._top(entry) if entry else None for entry in scores),
            "text_offset": self._advance(update.choice, ids),
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, choice: int) -> str:
        given = self._ask.prompt[choice // self._ask.n]
        return given if isinstance(given, str) else self._tokenizer.decode(given, special=True)

    def _advance(self, choice: int, ids: list[int]) -> list[int]:
        """Where each of the answer's next tokens starts in its text."""
        offsets = []
        for id in ids:
            offsets.append(max(0, self._offsets[choice]))
            self._offsets[choice] += self._n_characters(id)
        return offsets

    def _n_characters(self, id: int) -> int:
        """How many begin in the token. In UTF-8, a byte 10xxxxxx continues a character."""
        first_bytes = [byte for byte in self._piece(id) if byte & 0xC0 != 0x80]
        return len(first_bytes)

    def _logprob(self, entry: TokenLogprob) -> float:
        return float(token_entry(self._piece(entry.id), entry.logprob)["logprob"])

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """Of two tokens with the same text, the likelier one comes first, and stays."""
        top: dict[str, float] = {}
        for id, logprob in entry.top.items():
            token = token_entry(self._piece(id), logprob)
            top.setdefault(token["token"], token["logprob"])
        return top

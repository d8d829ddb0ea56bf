"""Ollama's /api/generate, whose prompt is a gap to fill, a text to continue, or a question."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from pydantic import Field, StrictInt

from pyggml.api.asks import Items, Json, Served
from pyggml.api.errors import ApiError
from pyggml.api.gaps import encode_gap
from pyggml.api.ollama.answering import AnsweringAsk
from pyggml.api.ollama.chat import Message
from pyggml.api.truncation import room_for_answer
from pyggml.runtime import LLM, Completion
from pyggml.runtime.engine.prompts import Encoded
from pyggml.text.gaps import Gap

_PROMPT_ALONE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")  # the template by which some editors say `raw`
_N_KEPT = 4  # the first tokens of a context that is cut, on which attention leans


class GenerateAsk(AnsweringAsk):
    """The body. `context` is the tokens of earlier turns, as the last response gave them."""

    prompt: str = ""
    suffix: str = ""
    images: Items[str] = Field([])
    raw: bool = False
    template: str = ""
    context: Items[StrictInt] = Field([])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def encoded(self, served: Served) -> Encoded:
        llm = served.llm
        if self.template and not _PROMPT_ALONE.fullmatch(self.template):
            message = "template is not supported, since this server runs no Go templates; fill it in, and send raw"
            raise ApiError(400, message, param="template")
        if self.suffix:
            self._refuse_beside("suffix", "images", "context")  # a client's `system` is meant for its chats
            gap = Gap(self.prompt, self.suffix)
            prompt, _ = encode_gap(llm, gap, truncate=self.may_truncate(llm), max_tokens=self.answer_limit)
            return prompt
        if self.raw:
            self._refuse_beside("raw", "template", "system", "images", "context")
        elif self.template:
            self._refuse_beside("this template", "images")

        wants_chat = llm.tokenizer.chat_template or self.system or self.images
        if self.raw or self.template or not wants_chat:
            prompt = llm.encode(self.prompt)
            n_opening = int(prompt.ids[0] == llm.tokenizer.bos_id)
        else:
            prompt, n_opening = self._question(served)
        return self._after_context(llm, prompt, n_opening) if self.context else prompt

    def said(self, text: str = "", thought: str | None = None, calls: Sequence[Json] = ()) -> Json:
        return {"response": text, "thinking": thought} if thought else {"response": text}

    def remembered(self, prompt: Encoded, done: Completion) -> Json:
        """A picture's tokens are left out, since they mean nothing without it."""
        if self.raw or self.suffix:
            return {}
        ids = list(map(int, prompt.ids))
        for span in reversed(prompt.spans):
            del ids[span.start : span.end]
        return {"context": ids + done.token_ids}

    def _refuse_beside(self, what: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise ApiError(400, f"{what} cannot be combined with {name}", param=name)

    def _question(self, served: Served) -> tuple[Encoded, int]:
        """The prompt, and how many of its first tokens only stand in for the context.

        What a template writes after an answer is the end that two conversations share if only that answer differs.
        """
        options = self.chat_options(served)
        turn = [{"role": "system", "content": self.system}] if self.system else []
        turn.append(Message(role="user", content=self.prompt, images=self.images).for_template())
        if not self.context:
            return served.llm.encode(turn, **options), 0

        def after(answer: str) -> Encoded:
            earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
            return served.llm.encode([*earlier, *turn], **options)

        prompt = after("A")
        backwards = zip(reversed(prompt.ids), reversed(after("B").ids), strict=False)
        n_shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], backwards))
        return prompt, len(prompt.ids) - n_shared

    def _after_context(self, llm: LLM, prompt: Encoded, n_opening: int) -> Encoded:
        """The context in place of the prompt's opening. If too long, it is cut to half the room, to last a while."""
        new = list(prompt.ids[n_opening:])
        context = self.context
        room = llm.max_length - room_for_answer(llm, self.answer_limit) - len(new)
        if len(context) > room and self.may_truncate(llm):
            n_latest = max(0, room // 2 - _N_KEPT)
            context = context[:_N_KEPT] + context[len(context) - n_latest :]
        shift = len(context) - n_opening
        spans = tuple(span._replace(start=span.start + shift) for span in prompt.spans)
        return llm.encode(Encoded(context + new, prompt.chat, spans))

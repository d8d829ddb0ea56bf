"""Have a template write a conversation, so that whatever came from the caller stays text."""

from __future__ import annotations

import functools
import json
import re
import secrets
import weakref
from typing import Any

from pyggml.errors import ModelError
from pyggml.text.chat import messages as forms
from pyggml.text.chat.chat_format import ChatFormat
from pyggml.text.chat.pictures import Gallery, between_marks
from pyggml.text.chat.shown_tools import shown_tool
from pyggml.text.chat.template import TemplateLimitError
from pyggml.text.chat.turn_study import Turns
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tokens.escape import Escaper
from pyggml.text.tools.definitions import Json
from pyggml.text.tools.markup import TAG, atoms

_N_TOOLS_KEPT = 512  # in the form that a template shows
_PICTURE_TOKEN = re.compile(r"[<\[].*(image|IMG|vision_).*[>\]]")


class Writer:
    """A template together with a vocabulary."""

    def __init__(self, tokenizer: BaseTokenizer, template: str) -> None:
        vocabulary = tokenizer.vocabulary
        named = {f"{name}_token": vocabulary.tokens[id] for name, id in vocabulary.named.items()}
        stops = [vocabulary.tokens[id] for id in vocabulary.stop_ids if vocabulary.tokens[id]]
        self.format = ChatFormat(template, named, stops)
        self.turns = Turns(self.format)
        self._shown_tool = functools.lru_cache(_N_TOOLS_KEPT)(lambda text: shown_tool(self.format, json.loads(text)))
        self._control = {vocabulary.tokens[id]: id for id in vocabulary.control}
        self._message_ends = vocabulary.message_ends
        added = [vocabulary.tokens[id] for id in vocabulary.added.keys() - vocabulary.control]
        # Only a picture brings a picture's tokens, even if the vocabulary has them as ordinary ones.
        self._reserved = [*self._control, *filter(_PICTURE_TOKEN.fullmatch, added)]
        self._escaper = Escaper(self._reserved) if len(self._reserved) > len(self._control) else tokenizer.escaper
        # Many vocabularies have tags such as </tool_response> as ordinary added tokens, which a user may type.
        # What comes from a tool comes from a stranger.
        self._tags = [token for token in added if TAG.fullmatch(token) and (token in template or "tool" in token)]

    @functools.cached_property
    def enders(self) -> frozenset[int]:
        """The control token that follows an answer, if one does."""
        return self._first_control(self.format.ending)

    @functools.cached_property
    def call_enders(self) -> frozenset[int]:
        """The same for calls, if theirs is another."""
        return self._first_control(self.format.calls.ender)

    @functools.cached_property
    def has_channels(self) -> bool:
        """Whether a thought is marked by a name between control tokens. Left inline, only the name would show."""
        parts = atoms(self.format.thoughts.opener)
        return len(parts) > 1 and parts[0] in self._control

    def write(
        self, conversation: list[Json], specs: list[Json], variables: dict[str, Any], continues: bool, gallery: Gallery
    ) -> str:
        """The prompt's text, in which whatever came from the caller is escaped."""
        conversation = self.escaped(conversation)
        variables = {"add_generation_prompt": True} | variables
        cut = secrets.token_hex(8)
        if continues:
            if conversation[-1]["role"] != "assistant" or "tool_calls" in conversation[-1]:
                raise ValueError("continue_final_message needs a last message of role assistant, without tool calls")
            conversation[-1]["content"] += cut  # which also keeps a template from trimming its end
            variables["add_generation_prompt"] = False
        text = self.text(forms.adapted(conversation, self.turns), specs, variables, gallery)
        if continues and cut not in text:
            raise ValueError("the chat template leaves the final message out, so it cannot be continued")
        return text.partition(cut)[0]

    def escaped(self, conversation: list[Json]) -> list[Json]:
        """Copies of the messages, in which no text can be read as a control token."""
        return [self._escaped(message) for message in conversation]

    def text(self, conversation: list[Json], specs: list[Json], variables: dict[str, Any], gallery: Gallery) -> str:
        """As `write`, for messages that are escaped and adapted already."""
        if "messages" in variables:
            raise ValueError("chat_template_kwargs cannot replace the messages")
        variables = {name: self._escape(value, is_of_tools=name == "tools") for name, value in variables.items()}
        if specs:
            specs = self._tool_escaper.everything(specs)
        return self._render(conversation, specs, variables, gallery)

    def _render(self, conversation: list[Json], specs: list[Json], variables: dict[str, Any], gallery: Gallery) -> str:
        """The tools go in the system prompt, unless the template lists them itself."""
        format = self.format
        if specs and format.calls.lists_tools:
            if text := self._with_own_list(conversation, specs, variables, gallery):
                return text
            variables = variables | {"tools": []}
        if self.turns.needs_tool_list:
            variables = variables | {"tools": variables.get("tools") or []}
        if specs:
            conversation = forms.with_tool_list(conversation, specs, format.calls.example, format)
        return self._text(conversation, variables, gallery)

    def _text(self, conversation: list[Json], variables: dict[str, Any], gallery: Gallery) -> str:
        render = functools.partial(forms.rendered, variables=variables, turns=self.turns)
        return gallery.rendered(conversation, render, self.format)

    def _with_own_list(
        self, conversation: list[Json], specs: list[Json], variables: dict[str, Any], gallery: Gallery
    ) -> str | None:
        """The text, if the template shows all the tools."""
        shown = [self._shown_tool(json.dumps(spec, default=str)) for spec in specs]
        if not all(shown):
            return None
        try:
            text = self._text(conversation, variables | {"tools": shown}, gallery)
        except TemplateLimitError:
            raise
        except ModelError:
            return None
        return text if all(spec["function"]["name"] in text for spec in specs) else None

    @functools.cached_property
    def _tool_escaper(self) -> Escaper:
        return Escaper([*self._reserved, *self._tags]) if self._tags else self._escaper

    def _escaped(self, message: Json) -> Json:
        is_result = message["role"] == "tool"
        return {
            self._escaper.text(key): self._escape(value, is_of_tools=is_result or key == "tool_calls")
            for key, value in message.items()
        }

    def _escape(self, value: Any, *, is_of_tools: bool) -> Any:
        escaper = self._tool_escaper if is_of_tools else self._escaper
        return between_marks(escaper.text, value) if isinstance(value, str) else escaper.everything(value)

    def _first_control(self, text: str) -> frozenset[int]:
        tokens = [token for token in self._control if token and text.lstrip().startswith(token)]
        if not tokens:
            return frozenset()
        id = self._control[max(tokens, key=len)]
        return frozenset({id} - self._message_ends)


_writers: weakref.WeakKeyDictionary[BaseTokenizer, dict[str, Writer]] = weakref.WeakKeyDictionary()


def writer_of(tokenizer: BaseTokenizer, tools: object = None) -> Writer:
    """The writer of the template that a chat with these tools gets."""
    if not (template := tokenizer.template_for(tools)):
        tokenizer.encode("")  # a model without a vocabulary has a better reason to give
        raise ModelError(
            f"{tokenizer.name} has no chat template, so it is probably a base model: continue a text with "
            "`pyggml run` or `generate`, or give a template with --chat-template"
        )
    writers = _writers.get(tokenizer, {})
    if template not in writers:
        latest = list(writers.items())[-15:]
        writers = dict(latest)  # a new dictionary, since other threads may be reading the old one
        writers[template] = Writer(tokenizer, template)
        _writers[tokenizer] = writers
    return writers[template]

"""Sort a model's tokens into text, reasoning and tool calls, as they come."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pyggml.text.chat.markers import Markers, State, markers_by_state
from pyggml.text.chat.prompt import Chat
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tokens.stream import Detokenizer, Stops, any_of, control_tokens_in, unfinished_from
from pyggml.text.tools.calls import Call
from pyggml.text.tools.definitions import CALL_ID, ToolCall, new_call_id
from pyggml.text.tools.headers import MAX_HEADER, Headers


@dataclass(frozen=True, slots=True)
class Text:
    """More of the answer's text."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the model's thought."""

    text: str


Piece = Text | Reasoning | ToolCall


class Answer:
    """`push` each token, and `flush` at the end. Stop strings apply to the text alone.

    From where a call begins, all is held back to the end: only then is it known to be a call, and not broken text.
    """

    def __init__(self, tokenizer: BaseTokenizer, stop: str | Iterable[str] | None, chat: Chat | None) -> None:
        self._chat = chat
        self._stops = Stops(tokenizer, stop)
        self._syntaxes = chat.calls.syntaxes if chat and chat.calls and chat.tools else ()
        self._syntaxes += tuple(syntax.unwrapped for syntax in self._syntaxes if syntax.unwrapped)
        self._headers = chat.thoughts.headers if chat and chat.thoughts else None
        self._markers: dict[State, Markers] = {}
        shown = self._learn_markers(tokenizer, chat) if chat and chat.thoughts else {}
        continues = chat is not None and chat.place == "text"
        is_new_message = chat is not None and not continues
        self._detokenizer = Detokenizer(tokenizer, self._stops.stand_ins | shown, strip_space=is_new_message)
        self.state: State = "start"
        if chat and chat.place in ("thought", "text"):
            self.state = "text" if continues else "thought"
        self.held = ""  # could be the start of a marker; in a call, all of it so far
        self.trusts_calls = True
        self._space = ""  # is dropped if a marker follows
        # Without calls or channels nothing can follow the text, which then keeps all its space, except after a thought.
        has_channels = chat and chat.thoughts and chat.thoughts.answer_start
        self._text_is_last = not (self._syntaxes or has_channels)
        self._begun: set[type] = {Text} if continues or self._text_is_last else set()
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self.calls: list[ToolCall] = []

    @property
    def text(self) -> str:
        """All the text so far."""
        return "".join(self._texts)

    @property
    def reasoning(self) -> str | None:
        """All the thought so far, if there is any."""
        return "".join(self._thoughts) or None

    @property
    def is_thinking(self) -> bool:
        """Whether the next token belongs to a thought that is kept apart."""
        return self.state in ("thought", "aside") and bool(self._markers)

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the answer."""
        return self._stops.found

    def push(self, id: int) -> list[Piece]:
        """What is safe to give out now."""
        new = self._detokenizer.push(id)
        return self._read(new, final=False) if self._markers else self._give_text(new)

    def flush(self) -> list[Piece]:
        """What was held back."""
        new = self._detokenizer.flush()
        pieces = self._read(new, final=True) if self._markers else self._give_text(new)
        is_only_space = self.state == "start" and self._text_is_last and Text in self._begun
        last_space = self._space if self.state == "text" or is_only_space else ""
        self._space = ""
        return pieces + self._give_text(last_space, final=True)

    def _learn_markers(self, tokenizer: BaseTokenizer, chat: Chat) -> dict[int, str]:
        """Fills in which text leads from each state to which, and gives the control tokens that take part."""
        assert chat.thoughts
        markup = [*chat.thoughts.markup, *(part for syntax in self._syntaxes for part in syntax.markup)]
        control = control_tokens_in(tokenizer, markup)
        self._markers = markers_by_state(chat, self._syntaxes, list(control))
        return {id: token for token, id in control.items()}

    def _read(self, new: str, *, final: bool) -> list[Piece]:
        pieces: list[Piece] = []
        self.held += new
        while self.held and self._stops.found is None:
            if self.state == "call":
                if not final:
                    break
                pieces += self._read_calls()
            elif self.state == "aside":
                assert self._chat and self._chat.thoughts  # noqa: PT018
                is_closed = self._chat.thoughts.closer in self.held
                if not (final or is_closed):
                    break
                pieces += self._end_aside(may_be_calls=not is_closed)
            elif self.state == "header":
                assert self._headers
                if not self._read_header(self._headers, final=final):
                    break
            elif not self._read_to_marker(pieces, final=final):
                break
        return pieces

    def _read_header(self, headers: Headers, *, final: bool) -> bool:
        """Goes on to what the header says. Returns False when it must wait for more text."""
        header, is_whole, body = self.held.partition(headers.body_tag)
        # A grammar takes over before the name, so that counts as soon as the format's own start of it is there.
        is_addressed = any(syntax.head.strip() in header for syntax in self._syntaxes if syntax.headers)
        if is_addressed or (is_whole and self._syntaxes and headers.recipient(header)):
            self.state = "call"
        elif is_whole:
            self.state = "thought" if headers.is_thought(header) else "text"
            self.held = body
            self._space = "\n\n"  # which parts this message from an earlier one of its kind
        elif final and headers.channel_tag in header and len(header.split()) <= 3:  # it was cut off
            self.held = ""
        elif final or len(header) > MAX_HEADER:  # it is none
            self.state = "text"
            self.held = header.removeprefix(headers.channel_tag)
        else:
            return False
        return True

    def _read_to_marker(self, pieces: list[Piece], *, final: bool) -> bool:
        """Adds to `pieces` what comes before the next marker. Returns False when it must wait for more text."""
        markers = self._markers[self.state]
        at_start = self.state in ("start", "role")
        if at_start:
            rest = self.held.lstrip()
            self._space += self.held.removesuffix(rest)
            self.held = rest
        n_safe = len(self.held) if final else unfinished_from(self.held, markers.ordered)
        if not n_safe:
            return False

        found = markers.pattern.match(self.held) if at_start else markers.pattern.search(self.held)
        if found and found.start() < n_safe:
            pieces += self._give(self.held[: found.start()])
            self._pass_marker(found, markers.leading_to[found[0]])
            return True
        if at_start:
            self.state = "text"
            return True
        pieces += self._give(self.held[:n_safe])
        self.held = self.held[n_safe:]
        return False

    def _pass_marker(self, marker: re.Match[str], next_state: State) -> None:
        if next_state in ("call", "aside", "header"):  # the marker is its own start, and may yet turn out to be text
            self.held = self.held[marker.start() :]
        else:
            self.held = self.held[marker.end() :]
            if next_state != self.state:
                self._space = ""
        if self._text_is_last and self.state != "text":
            self._begun.discard(Text)
        self.state = next_state

    def _end_aside(self, *, may_be_calls: bool) -> list[Piece]:
        assert self._chat
        if may_be_calls:
            for syntax in self._syntaxes:
                calls, rest = syntax.read(self.held, self._chat.tools)
                if calls and not rest.strip():
                    return self._read_calls()
        self.state = "thought"
        trigger = self._markers["thought"].pattern.match(self.held)
        assert trigger
        self.held = self.held[trigger.end() :]
        return self._give(trigger[0])

    def _read_calls(self) -> list[Piece]:
        assert self._chat and self._chat.calls  # noqa: PT018
        if self.trusts_calls:
            text = self._stops.without_stand_ins(self.held)
            for syntax in self._syntaxes:
                calls, rest = syntax.read(text, self._chat.tools)
                if calls:
                    self.state = "start"
                    self._space = ""
                    self.held = rest.removeprefix(self._chat.calls.ender)
                    return self._give_calls(calls, self._chat)
        return self._give_broken_call()

    def _give_calls(self, calls: list[Call], chat: Chat) -> list[Piece]:
        pieces = self._give_text("", final=True)
        for id, name, arguments in calls:
            if self.calls and chat.one_call:
                break
            # The model's own id lets the next prompt match the cache, if it is of any use.
            is_used = id in chat.used_ids or any(id == call.id for call in self.calls)
            if not id or not re.fullmatch(CALL_ID, id) or is_used:
                id = new_call_id()
            call = chat.tools[name].call(id, arguments)
            self.calls.append(call)
            pieces.append(call)
        return pieces

    def _give_broken_call(self) -> list[Piece]:
        """What only began like a call is text, up to where another may begin."""
        if self._headers and not self._syntaxes[0].begins_anywhere:
            ends = [self._headers.end_tag]
        else:
            ends = [marker for marker, state in self._markers["text"].leading_to.items() if state == "call"]
        next_call = any_of(ends).search(self.held, 1)
        end = next_call.start() if next_call else len(self.held)
        broken = self.held[:end]
        self.held = self.held[end:]
        self.state = "text"
        return self._give(broken)

    def _give(self, text: str) -> list[Piece]:
        """Gives the text as what the state says, and drops or holds back the space next to where a marker may be."""
        kind = Reasoning if self.state == "thought" else Text
        body = text if self.state == "text" and self._text_is_last else text.rstrip()
        if not body:
            self._space += text
            return []
        trailing_space = text[len(body) :]
        body = self._space + body if kind in self._begun else body.lstrip()
        self._space = trailing_space
        self._begun.add(kind)
        if kind is Text:
            return self._give_text(body)
        self._thoughts.append(self._stops.without_stand_ins(body))
        return [Reasoning(self._thoughts[-1])]

    def _give_text(self, text: str, *, final: bool = False) -> list[Piece]:
        if text := self._stops.push(text, final=final):
            self._texts.append(text)
            return [Text(text)]
        return []

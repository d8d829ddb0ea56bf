"""Write the grammar of an answer for llguidance: a thought, then tool calls or text of a given form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyggml.text.chat.prompt import Chat
from pyggml.text.chat.thoughts import Thoughts
from pyggml.text.constrain.call_rules import any_calls
from pyggml.text.constrain.rules import Rules, laid_out
from pyggml.text.tokens.base import BaseTokenizer
from pyggml.text.tools.definitions import Json
from pyggml.text.tools.headers import TYPE_TAG
from pyggml.text.tools.markup import atoms
from pyggml.text.tools.schemas import answer_schema

Parts = list[Json]  # the first is the whole, and refers to the others by name

_SPACE = r"/[ \n]{1,4}/?"


def text_form(json_schema: Mapping[str, Any] | None, grammar: str | None) -> Json | None:
    """The part for text that follows a JSON schema, or a grammar in GBNF or Lark."""
    if json_schema is not None and grammar is not None:
        raise ValueError("give a JSON schema or a grammar, not both")
    if grammar is not None:
        if not isinstance(grammar, str):
            raise TypeError(f"grammar should be a string of GBNF, not {type(grammar).__name__}")
        return {"gbnf": grammar}
    if json_schema is None:
        return None
    if not isinstance(json_schema, Mapping):
        raise ValueError(
            f"json_schema should be a dictionary or a type, such as a pydantic model, not {type(json_schema).__name__}"
        )
    return {"json_schema": laid_out(answer_schema(json_schema))}


def whole_answer(tokenizer: BaseTokenizer, chat: Chat, form: Json | None) -> Parts:
    """An answer that must be a call, or else may be one or text of this form. A thought before it is free."""
    assert chat.thoughts
    thoughts = chat.thoughts
    rules = Rules(tokenizer, chat)
    choices = [any_calls(rules, chat)] if chat.tools else []
    named_parts = []
    if form and not chat.must_call:
        choices.append(f"{_answer_start(rules, thoughts)} @text")
        named_parts.append(form | {"name": "text"})
    answer = rules.add(" | ".join(choices))
    after_thought = f"{rules.until(thoughts.closer)} {_SPACE} {answer}"
    if chat.place == "thought":
        start = after_thought
    elif (chat.place == "start" and thoughts.is_known) or thoughts.headers:  # where any message may be a thought
        # The lexer never goes back, so a header is cut at the same places whatever it turns out to begin.
        parts = atoms(thoughts.opener) if thoughts.headers else [thoughts.opener]
        opener = " ".join(map(rules.literal, parts))
        start = f"{answer} | {opener} {after_thought}"
    else:
        start = answer
    return [rules.part(start), *named_parts]


def _answer_start(rules: Rules, thoughts: Thoughts) -> str:
    """A header may name the type of its content."""
    if not thoughts.headers:
        return rules.literal(thoughts.answer_start)
    tag, name, body_tag = map(rules.literal, atoms(thoughts.answer_start))
    return f'{tag} {name} (" "? {rules.literal(TYPE_TAG)} "json")? {body_tag}'


def calls_alone(tokenizer: BaseTokenizer, chat: Chat) -> Parts:
    """Calls, from their trigger on."""
    rules = Rules(tokenizer, chat)
    return [rules.part(any_calls(rules, chat))]

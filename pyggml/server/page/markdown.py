"""A model's Markdown as HTML that runs nothing and loads nothing."""

from __future__ import annotations

import re
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")  # as Markdown counts them
_LINK_ATTRIBUTES = {"rel": "noopener noreferrer", "target": "_blank"}


class Rendered(NamedTuple):
    """The HTML of a text in two parts. More text can change only the second, whose Markdown is `open_text`."""

    settled_html: str
    open_html: str
    open_text: str


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays text."""
        return _SAFE_LINK.match(url) is not None


def render(text: str, *, is_whole: bool) -> Rendered:
    """While an answer grows, the page sends only its `open_text` again, with what has come since."""
    n_settled = len(text) if is_whole else _start_of_last_block(text)
    open_text = text[n_settled:]
    return Rendered(_PARSER.render(text[:n_settled]), _PARSER.render(open_text), open_text)


def _start_of_last_block(text: str) -> int:
    """Only whole lines count: after a list, "2" is a paragraph until its dot comes."""
    line_starts = [0, *(match.end() for match in _LINE_END.finditer(text))]
    blocks = _PARSER.parse(text[: line_starts[-1]])
    first_lines = [block.map[0] for block in blocks if block.level == 0 and block.map]
    return line_starts[first_lines[-1]] if len(first_lines) > 1 else 0


def _make_harmless(state: StateCore) -> None:
    for block in state.tokens:
        if style := block.attrs.pop("style", None):  # a column's alignment, which the page's policy would block
            block.attrSet("class", str(style).removeprefix("text-align:"))
        if block.children:
            block.children = [token for child in block.children for token in _without_picture(child)]
        for token in block.children or ():
            if token.type == "link_open":
                token.attrs |= _LINK_ATTRIBUTES


def _without_picture(token: Token) -> list[Token]:
    """Loading a picture would tell its host whatever the model put in the address. It becomes a link."""
    if token.type != "image":
        return [token]
    address = str(token.attrs["src"])
    return [
        Token("link_open", "a", 1, attrs={"href": address}),
        Token("text", "", 0, content=token.content or address),
        Token("link_close", "a", -1),
    ]


_PARSER = _Parser("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
_PARSER.core.ruler.push("harmless", _make_harmless)

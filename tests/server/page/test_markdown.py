"""A model's Markdown as harmless HTML."""

from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyggml.server.page.markdown import render

LINES = [
    "",
    "",
    "Words 😀",
    "# Title",
    "1. one",
    "2. two",
    "- item",
    "  more",
    "```",
    "> said",
    "|a|b|",
    "|-|-|",
    "===",
]


def elements_of(text):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(render(text, is_whole=True).settled_html)
    return found


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "a <img src=x onerror=alert(1)>",
        "[a](javascript:alert(1))",
        "[a](JaVa&#x53;cript:alert(1))",
        "<javascript:alert(1)>",
        "[a][b]\n\n[b]: data:text/html,x",
        "![a](data:image/png;base64,AAAA)",
        "[a](//other.test) [b](/metrics) [c](file:///x) [d](steam://run)",
    ],
)
def test_markup_and_links_that_are_not_to_the_web_stay_text(text):
    assert {tag for tag, _ in elements_of(text)} == {"p"}


@pytest.mark.parametrize("text", ["[a](https://a.test/b)", "![a](https://a.test/b)", "<https://a.test/b>"])
def test_links_and_pictures_become_links_that_tell_nothing(text):
    link = {"href": "https://a.test/b", "rel": "noopener noreferrer", "target": "_blank"}
    assert elements_of(text) == [("p", {}), ("a", link)]


def test_columns_are_aligned_without_inline_style():
    assert ("th", {"class": "right"}) in elements_of("|a|\n|-:|\n|1|")


@given(st.lists(st.sampled_from(LINES), max_size=12), st.sampled_from(["\n", "\r\n"]))
def test_a_text_that_comes_by_characters_looks_like_the_whole(lines, line_end):
    text = line_end.join(lines)
    settled = ""
    rendered = render("", is_whole=False)
    for character in text:
        rendered = render(rendered.open_text + character, is_whole=False)
        settled += rendered.settled_html
    assert settled + rendered.open_html == render(text, is_whole=True).settled_html


def test_only_the_last_block_stays_open():
    assert render("Words.\n\n" * 100 + "Last\nof all", is_whole=False).open_text == "Last\nof all"

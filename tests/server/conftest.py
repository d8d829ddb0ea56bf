"""Fixtures for the modules that have an `llm` of their own."""

import pytest

from tests.text.chats import saying


@pytest.fixture
def say(llm, monkeypatch):
    """Sets the next answer."""
    return lambda text: monkeypatch.setitem(llm.defaults, "logits_processors", [saying(llm.tokenizer, text)])


@pytest.fixture
def prompts(llm, monkeypatch):
    """The text of those that the model is asked from now on."""
    seen = []
    stream = llm.stream

    def noting(prompt, **options):
        seen.append(llm.tokenizer.decode(prompt.ids, special=True).removeprefix("<s>"))
        return stream(prompt, **options)

    monkeypatch.setattr(llm, "stream", noting)
    return seen

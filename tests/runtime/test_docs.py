"""The code in the manual's pages on the runtime."""

import re
from pathlib import Path

from tests.runtime.reference import model


def blocks(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return [code for _, code in re.findall(r"^```(python)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)]


def test_the_python_page_runs(smollm, capsys):
    exec("\n".join(blocks("python.md")).replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(smollm)), {})
    assert capsys.readouterr().out.startswith("The capital of France is Paris.")


def test_the_cache_page_prints_what_it_shows(capsys):
    _, making, printed, _, shifting = blocks("kv-cache.md")
    names = {"model": model("llama")}
    exec(making + shifting, names)
    assert capsys.readouterr().out == printed
    assert names["ctx"].cache.positions(0) == [0, 1, 2]

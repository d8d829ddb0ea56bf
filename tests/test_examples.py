"""Every example runs, and so does the code in the README and the docs, each in a process and a folder of its own.

A page's `python` blocks form one script, which must print what its `output` blocks show. A `py` block is a fragment.
"""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pyggml as gg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = ("kv-cache.md", "python.md")  # by tests/runtime/test_docs.py
SERVER = "http://127.0.0.1:8080/v1"

# What each example must print, as a regular expression.
PRINTS = {
    "attention_map": r"(layer \d+, head \d gives [7-9]\d% .*\n){3}wrote attention_map.png",
    "chat": r"Paris",
    "custom_op": r"both agree: True\nthe first row ends at 1.000",
    "first_graph": r"step 1: y = \[0.466 0.266 0.125 0.143\]\n.*\n\[0.308\d 0.266 +0. +\]",
    "gpt2": re.escape(  # from transformers 5.27: AutoModelForCausalLM.generate(max_new_tokens=30, do_sample=False)
        "Alan Turing theorized that computers would one day become the most powerful machines on the planet.\n\n"
        "The computer is a machine that can perform complex calculations, "
        "and it can perform these calculations in a way\n"
    ),
    "logit_lens": r"after layer 29: Paris (?s:.*)after layer 1: (?!Paris)",
    "steering": r"strength 0: (?!.*\bsea\b).*\nstrength 1: .*\bsea\b",
}


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return list(map(textwrap.dedent, found))


@pytest.fixture
def run(request, tmp_path):
    """Runs a script, and gives what it printed."""

    def run(script):
        for repo, fixture in {"SmolLM2-135M": "smollm", "openai-community/gpt2": "gpt2"}.items():
            if repo in script.read_text("utf-8"):
                request.getfixturevalue(fixture)
        done = subprocess.run(
            [sys.executable, script],
            input="What is the capital of France?\n",
            cwd=tmp_path,
            env=os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"},
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_example_runs(run, script, tmp_path):
    printed = run(script)
    assert re.search(PRINTS.get(script.stem, r"\w"), printed), printed
    for picture in re.findall(r"wrote (\S+\.png)", printed):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_code_on_a_page_runs(run, page, tmp_path, request):
    code = "\n".join(blocks(page, "python"))
    with contextlib.ExitStack() as stack:
        if SERVER in code:  # it gets a server of its own, on a free port
            from tests.server.test_stress import client_of

            client = stack.enter_context(client_of(gg.LLM(request.getfixturevalue("smollm"), n_ctx=256)))
            code = code.replace(SERVER, str(client.base_url))
        (tmp_path / "page.py").write_text(code, "utf-8")
        printed = run(tmp_path / "page.py")
    for output in blocks(page, "output"):
        assert output in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []

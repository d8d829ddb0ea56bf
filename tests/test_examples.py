"""Every example runs, and so does the code in the README and the docs, each in a process and a folder of its own.

A page's `python` blocks form one script, which must print what its `output` blocks show. A `py` block is an addition
to the source file that its first line names.
"""

import contextlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
import wave
from pathlib import Path

import numpy as np
import pytest

import pyggml as gg
from tests.conftest import downloaded

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/whisper.py"})  # which has tests of its own
# By tests/runtime/test_docs.py, tests/server/test_pictures.py and tests of their own here.
RUN_ELSEWHERE = ("kv-cache.md", "python.md", "pictures.md", "every-day.md", "finetuning.md")
SERVER = "http://127.0.0.1:8080"

# What each example must print, as a regular expression. A new example needs a line here.
PRINTS = {
    "agent": r"\[weather\(\{'city': 'Paris'\}\) gave 'It is raining in Paris\.'\]\n.*\brain",
    "batch_job": (  # in any order
        r"(?s)(?=.*France -> [^\n]*Paris)(?=.*Japan -> [^\n]*Tokyo)"
        r"(?=.*Italy -> [^\n]*Rome)(?=.*Egypt -> [^\n]*Cairo)"
    ),
    # The script checks the rows that it wrote. The times are not judged.
    "kv_append_timing": r"^in place +[\d.]+ ms a token\nconcatenate +[\d.]+ ms a token\nrestack +[\d.]+ ms a token\n$",
    # 100 cells of 2 heads of 64 F16 values, and a difference under 2e-3.
    "kv_prefix_views": rf"extension at byte {100 * 2 * 64 * 2}\n.*two: (1\.\de-03|\d\.\de-0[4-9]|0\.0e\+00)\n",
    "semantic_search": r"^ *-?\d+\.\d\d  Bread rises because yeast.*\n.*\n.*\n$",
    "attention_map": r"(layer \d+, head \d gives [7-9]\d% .*\n){3}wrote attention_map.png",
    "attribution": r"(?s)after layer 11: 1\.00 exactly, (0\.9|1\.0)\d estimated, at 'to'.*wrote attribution.png",
    "chat": r"Paris",
    "custom_op": r"both agree: True\nthe first row ends at 1.000",
    "first_graph": r"step 0: y = \[[\d. ]+\]\nstep 1: y = \[[\d. ]+\]",  # its numbers have a test of their own
    "gpt2": re.escape(  # from transformers 5.27: AutoModelForCausalLM.generate(max_new_tokens=30, do_sample=False)
        "Alan Turing theorized that computers would one day become the most powerful machines on the planet.\n\n"
        "The computer is a machine that can perform complex calculations, "
        "and it can perform these calculations in a way\n"
    ),
    "train_network": r"final loss 0\.0\d\d, with (99|100)% of the points right",
    "lora": r"base: (.*)\nadapted: (?!\1$)",
    "head_ablation": r"with all heads: 2.53\nwithout layer 8, head 10: -0.99\n",
    "patching": r"after layer 0: 1.00 at token 9, 'John'\n(?s:.*)after layer 9: 0.98 at token 13, 'to'\n",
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


def test_every_example_has_an_expectation():
    assert sorted(PRINTS) == sorted(script.stem for script in EXAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example_runs(run, script, tmp_path):
    printed = run(script)
    assert re.search(PRINTS[script.stem], printed), printed
    for picture in re.findall(r"wrote (\S+\.png)", printed):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_first_graph_prints_what_numpy_computes(run):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((4, 64))
    scores = np.exp([weights @ rng.standard_normal(64) / 8 for _ in range(2)])
    want = scores / scores.sum(axis=1, keepdims=True)

    printed = run(ROOT / "examples/first_graph.py")
    *steps, column = (np.array(row.split(), float) for row in re.findall(r"(?m)(?:y = |^)\[([\d. ]+)\]$", printed))
    np.testing.assert_allclose(steps, want, atol=0.005)  # each instruction set rounds to 8 bits in its own way
    np.testing.assert_allclose(column, [*want[:, 1], 0], atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_code_on_a_page_runs(run, page, tmp_path, request):
    code = "\n".join(blocks(page, "python"))
    with contextlib.ExitStack() as stack:
        if SERVER in code:  # it gets a server of its own, on a free port
            from tests.server.test_stress import client_of

            client = stack.enter_context(client_of(gg.LLM(request.getfixturevalue("smollm"), n_ctx=256)))
            code = code.replace(SERVER, str(client.base_url).removesuffix("/v1/"))
        (tmp_path / "page.py").write_text(code, "utf-8")
        printed = run(tmp_path / "page.py")
    for output in blocks(page, "output"):
        assert output in printed


@pytest.mark.slow
def test_the_page_for_every_day_can_be_followed(run, smollm, tmp_path):
    downloaded("sentence-transformers/all-MiniLM-L6-v2")
    printed = follow(ROOT / "docs/every-day.md", run, tmp_path)
    assert "all-MiniLM-L6-v2" in printed[-1]


@pytest.mark.slow
def test_the_page_on_fine_tuning_can_be_followed(run, smollm, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    follow(ROOT / "docs/finetuning.md", run, tmp_path)


def follow(page, run, tmp_path):
    """Runs a page's commands, and then its code against the last one's server. Gives what the others printed."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace("~", tmp_path.as_posix()).splitlines()
    *first, serve = ([sys.executable, "-m", *shlex.split(line)] for line in lines if line.startswith("pyggml"))
    done = [subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True) for command in first]
    with subprocess.Popen([*serve, "--port", "0"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("the chat page")).split()[-1]
            (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")).replace(SERVER, url), "utf-8")
            printed = run(tmp_path / "page.py")
        finally:
            server.terminate()
            server.communicate()
    for output in blocks(page, "output"):
        assert output.strip() in printed
    return [command.stdout for command in done]


def test_the_servers_page_has_code_that_talks_to_it():
    assert any(SERVER in code for code in blocks(ROOT / "docs/server.md", "python"))


@pytest.mark.slow
def test_the_additions_that_the_docs_describe_pass_the_op_tests(tmp_path):
    for folder in ("pyggml", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("data"))
    additions = [code for page in PAGES for code in blocks(page, "py")]
    for code in [*additions, "# pyggml/__init__.py\nfrom pyggml.graph.ops.rows import cumsum"]:
        path = re.match(r"# (\S+\.py)\n", code)
        assert path, f"nothing runs this block, so mark it as python:\n{code}"
        with (tmp_path / path[1]).open("a", encoding="utf-8") as file:
            file.write(code)
    types, page = tmp_path / "pyggml/graph/types.py", (ROOT / "docs/extending.md").read_text("utf-8")
    (member,) = re.findall(r"`(TQ2_0 = .*?)`", page)
    types.write_text(types.read_text("utf-8").replace("    F32 = 0", f"    {member}\n    F32 = 0"), "utf-8")

    tests = ["tests/cpu/test_ops.py", "tests/cpu/test_op_gradients.py"]
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", "cumsum or cast-TQ2_0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert re.search(r"^4 passed", done.stdout, re.MULTILINE), done.stdout + done.stderr


@pytest.fixture(scope="module")
def whisper():
    downloaded("openai/whisper-tiny")
    return runpy.run_path(str(ROOT / "examples/whisper.py"))


@pytest.mark.slow
def test_whisper_gives_the_logits_of_transformers(whisper):
    want = np.load(ROOT / "tests/data/whisper_logits.npz")
    step = whisper["decoder"](whisper["read_wav"](ROOT / "examples/speech.wav"))
    got = np.array([step(token)[::97] for token in want["tokens"]])
    assert (np.square(got - want["logits"]).sum(1) / np.square(want["logits"]).sum(1)).max() < 1e-8


@pytest.mark.slow
def test_whisper_transcribes_its_sample(whisper, run):
    assert run(ROOT / "examples/whisper.py") == "The quick brown fox jumps over the lazy dog.\n"


@pytest.mark.slow
@pytest.mark.parametrize(("n_channels", "width", "rate"), [(2, 2, 44100), (1, 1, 8000), (2, 3, 48000), (1, 4, 16000)])
def test_whisper_reads_any_rate_width_and_number_of_channels(whisper, tmp_path, n_channels, width, rate):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    words = (tone(rate) * 2**31).astype("<i4").repeat(n_channels).view(np.uint8).reshape(-1, 4)[:, -width:]
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((n_channels, width, rate, 0, "NONE", ""))
        file.writeframes((words ^ 0x80 if width == 1 else words).tobytes())
    np.testing.assert_allclose(whisper["read_wav"](tmp_path / "tone.wav"), tone(16000), atol=0.015)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []

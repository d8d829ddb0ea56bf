import json
import subprocess
import sys

import pytest

import pyggml as gg
from pyggml.cli import terminal
from tests.formats.files import REFERENCE

MODEL = REFERENCE / "llama/model.gguf"
GREEDY = ("--temp", 0, "-n", 12)


@pytest.fixture(scope="module")
def continuation():
    with gg.LLM(MODEL) as llm:
        return llm.generate("é\nb", temperature=0, max_tokens=12).text


def test_only_the_generated_text_goes_to_stdout(cli, continuation):
    result = cli("run", MODEL, "-p", "é\nb", *GREEDY)
    assert result.stdout_bytes.decode() == continuation
    assert "tokens/s" in result.stderr


@pytest.mark.parametrize("data", ["é\nb", "é\nb\n", "\ufeffé\r\nb\r\n"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(cli, tmp_path, continuation, data):
    (tmp_path / "prompt").write_bytes(data.encode())
    assert cli("run", MODEL, "-f", tmp_path / "prompt", *GREEDY).stdout_bytes.decode() == continuation


def test_a_prompt_comes_from_a_pipe(process, continuation):
    assert process("run", MODEL, *GREEDY, input="é\nb\n").stdout == continuation.replace("\r", "\n")


def test_a_closed_pipe_ends_the_run_quietly():
    command = [sys.executable, "-m", "pyggml", "run", MODEL, "-p", "a", "--temp", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        child.stdout.close()
        assert [line for line in child.stderr if "compiling" not in line.lower()] == []
    assert child.returncode == 0


def test_a_seed_repeats_a_sample(cli):
    first, again, other = (cli("run", MODEL, "-p", "a", "-n", 20, "--seed", seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_an_answer_follows_a_schema(cli):
    assert json.loads(cli("run", MODEL, "-p", "a", "-j", '{"enum": ["yes", "no"]}').stdout) in ("yes", "no")


def test_a_template_file_replaces_the_models(cli, tmp_path, continuation):
    (tmp_path / "t.jinja").write_text("é\r\n{{ messages[0].content }}\r\n", "utf-8-sig", newline="")
    result = cli("run", MODEL, "-p", "b", "--chat-template", tmp_path / "t.jinja", *GREEDY)
    assert result.stdout_bytes.decode() == continuation.removeprefix(" ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("run", "missing.gguf", "-p", "a"), "no file or folder 'missing.gguf'"),
        (("run", __file__, "-p", "a"), "not a GGUF file"),
        (("run", MODEL, "-f", "missing.txt"), "missing.txt: No such file"),
        (("run", MODEL, "-f", MODEL), "not UTF-8"),
        (("run", MODEL, "-p", "a", "-f", __file__), "not both"),
        (("run", MODEL, "-p", "x" * 99, "-c", 32), "32"),
        (("run", MODEL, "-p", "a", "-c", 2**40), "n_ctx"),
        (("run", MODEL, "-p", "a", "--temp", -1), "temperature"),
        (("run", MODEL, "-p", "a", "-ctk", "q3"), "Q8_0"),
        (("run", MODEL, "-p", "a", "-j", "{"), "not valid JSON"),
        (("run", MODEL, "-p", "a", "--chat-template", "chatml"), "Jinja"),
        (("chat", MODEL), "pyggml run"),
        (("bench", MODEL, "-p", "1;2"), "whole numbers"),
        (("perplexity", MODEL, "-f", __file__, "-c", 100_000), "more text"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(cli, args, message):
    result = cli(*args, status=1)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not result.stdout


def test_a_terminal_is_never_sent_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.show("\x1b[2J[bold]\r\n\x9b")
    assert capsys.readouterr().out == "\\x1b[2J[bold]\n\\x9b"


def test_an_adapter_changes_the_text_as_it_does_in_python(cli):
    adapter = next(REFERENCE.parent.glob("*/lora-llama"))
    with gg.LLM(MODEL, lora=adapter) as llm:
        want = llm.generate("one", temperature=0, max_tokens=12).text
    command = ["run", MODEL, "-p", "one", *GREEDY]
    assert cli(*command, "--lora", adapter).stdout == want != cli(*command).stdout


def test_drafts_change_the_figures_and_not_the_text(cli):
    command = ["run", REFERENCE / "qwen2", "-p", "one two one two one", "-n", 40, "--temp", 0]
    plain, drafted = cli(*command, "--no-draft"), cli(*command, "-md", REFERENCE / "qwen2")
    assert (drafted.stdout, "drafts" in drafted.stderr, "drafts" in plain.stderr) == (plain.stdout, True, False)
    assert "not both" in cli(*command, "--no-draft", "-md", "x", status=1).stderr

"""What someone types who is used to llama.cpp."""

import json

import pytest

from pyggml.cli import app
from pyggml.formats import open_model
from tests.formats.files import REFERENCE
from tests.runtime.encoders import FOLDER

MODEL = REFERENCE / "llama/model.gguf"
GREEDY = ("-p", "a", "--temp", 0, "-n", 8)
COMMANDS = [command.callback.__name__ for command in app.registered_commands if command.name != "list"]
REQUIRED = {
    "batch": ["-i", "in", "-o", "out"],
    "finetune": ["-i", "in", "-o", "out"],
    "perplexity": ["-f", __file__],
    "run": ["-p", "a"],
}
REQUIRED |= {"embed": ["a text"], "serve": ["--port", 0]}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_looks_for_the_model_after_m(cli, tmp_path, command):
    result = cli(command, "-m", tmp_path / "absent.gguf", *REQUIRED.get(command, []), status=1)
    assert "absent.gguf" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["-m", MODEL], ["--model", MODEL], [MODEL, "-c", 0], [MODEL, "-fa", "auto"], ["-m", MODEL, "-md", MODEL]],
)
def test_other_spellings_give_the_same_text(cli, arguments):
    assert cli("run", *arguments, *GREEDY).stdout == cli("run", MODEL, *GREEDY).stdout != ""


@pytest.mark.parametrize(("value", "is_on"), [("auto", True), ("on", True), ("off", False)])
def test_flash_attention_is_on_unless_it_is_turned_off(cli, value, is_on):
    (result,) = json.loads(cli("bench", MODEL, "-fa", value, "-p", 0, "-n", 1, "-r", 1, "-o", "json").stdout)
    assert result["flash_attn"] is is_on


def test_after_m_every_argument_is_a_text_to_embed(cli):
    with_m = cli("embed", "-m", FOLDER / "bert", "one", "two").stdout
    assert with_m == cli("embed", FOLDER / "bert", "one", "two").stdout
    assert len(with_m.splitlines()) == 2


def test_after_m_the_argument_is_the_file_to_convert_to(cli, tmp_path):
    cli("convert", "-m", MODEL, tmp_path / "new.gguf")
    assert open_model(tmp_path / "new.gguf").metadata["general.architecture"] == "llama"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "-p", "a"], "give a model"),
        (["run", MODEL, "-m", MODEL, "-p", "a"], "give one model"),
        (["convert", "a.gguf", "b.gguf", "-m", MODEL], "give one model"),
    ],
)
def test_no_model_or_two_are_refused(cli, arguments, message):
    assert message in cli(*arguments, status=2).stderr

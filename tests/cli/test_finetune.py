import dataclasses
import inspect
import json
import re

import pyggml as gg
from pyggml.cli.finetune import Training
from tests.formats.files import REFERENCE
from tests.text.chats import TEMPLATES

MODEL = REFERENCE / "qwen2"
TEMPLATE = ("--chat-template", TEMPLATES["no tools"])
CHAT = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "the end"}]}


def test_an_adapter_is_trained_and_then_gives_its_answer(cli, tmp_path):
    rows = tmp_path / "chats.jsonl"
    rows.write_text((json.dumps(CHAT) + "\n") * 20)
    command = ("finetune", MODEL, *TEMPLATE, "-q", "q8_0", "-i", rows, "-o", tmp_path / "a", "--lr", 5e-3)
    done = cli(*command, "--epochs", 3)
    assert done.stdout == ""
    assert re.search(r"^step 57/57, loss [\d.]+, held-out loss [\d.]+, .* 0:00:00 left$", done.stderr, re.MULTILINE)
    assert "\x1b" not in done.stderr
    answer = cli("run", MODEL, *TEMPLATE, "--lora", tmp_path / "a", "--chat", "-p", "Who?", "--temp", 0, "-n", 20)
    assert answer.stdout.strip() == "the end"

    assert "already done" in cli(*command, "--epochs", 3).stderr
    assert "--epochs (3 then, 1 now)" in cli(*command, "--epochs", 1, status=1).stderr
    assert "step 20/20" in cli(*command, "--epochs", 1, "--held-out", rows, "--force").stderr
    assert "held-out" not in cli(*command, "--epochs", 1, "--held-out", 0, "--force").stderr


def test_the_help_gives_the_defaults_of_the_function():
    defaults = inspect.signature(gg.finetune).parameters
    for name, field in inspect.signature(Training, eval_str=True).parameters.items():
        if type(default := defaults[name].default) in (int, float):
            stated = re.search(r"default ([\d.e-]*\d)", field.annotation.__metadata__[0].help)
            assert float(stated[1]) == default
    assert {field.name for field in dataclasses.fields(Training)} < set(defaults)

import re
import sys

import pytest

import pyggml as gg
from pyggml.cli import chat
from pyggml.cli.options import Sampling
from tests.formats.files import REFERENCE
from tests.text.chats import saying

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}a:"


def start(n_ctx=256, system="Be brief."):
    llm = gg.LLM(REFERENCE / "qwen2", n_ctx=n_ctx)
    llm.tokenizer.chat_template = TEMPLATE
    letters = {llm.tokenizer.encode(letter)[0]: 50.0 for letter in "XYZ"}  # random weights write broken characters
    return chat.Conversation(llm, Sampling(max_tokens=8, temperature=0).keywords | {"logit_bias": letters}, system)


def evaluated(capsys):
    return tuple(map(int, re.search(r"(\d+) new of (\d+)", capsys.readouterr().err).groups()))


def test_smollm_holds_a_conversation_from_a_pipe(process, smollm):
    lines = "What is the capital of France?\n/nonsense\nAnd of Italy?\n/exit\nAnd of Spain?\n"
    result = process("chat", smollm, "--temp", 0, "-n", 12, input=lines)
    assert result.stdout.startswith("The capital of France is Paris.")
    assert "Rome" in result.stdout
    assert "Madrid" not in result.stdout
    assert "there is no command /nonsense" in result.stderr
    assert result.returncode == 1


def test_only_the_new_turn_is_evaluated(capsys):
    conversation = start()
    conversation.handle("one")
    _, first = evaluated(capsys)
    conversation.handle("two")
    new, second = evaluated(capsys)
    assert second - new >= first + 7


def test_commands_change_the_conversation_and_paths_are_messages():
    conversation = start()
    for line in ("one", "/system Be kind.", "/clear", "", "/usr/bin is what?", "//help"):
        assert conversation.handle(line)
    assert conversation.system == "Be kind."
    assert [turn["content"] for turn in conversation.turns[::2]] == ["/usr/bin is what?", "/help"]


def test_a_thought_is_dimmed_on_a_terminal_and_inline_in_a_pipe(capsys, monkeypatch):
    def answer():
        conversation = start()
        conversation.sampling = {
            "max_tokens": 99,
            "logits_processors": [saying(conversation.llm.tokenizer, "<think>X\x1b</think>Yes")],
        }
        conversation.handle("one")
        return capsys.readouterr().out

    assert answer() == "<think>X\x1b</think>Yes\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert answer() == "\x1b[2mX\x1b[22m\x1b[2m\\x1b\x1b[22m\n\nYes\n"


def test_ctrl_c_keeps_the_conversation_and_the_answer_so_far(monkeypatch):
    def interrupt(text):
        if text != "\n":
            raise KeyboardInterrupt

    conversation = start()
    conversation.handle("one")
    with monkeypatch.context() as patch:
        patch.setattr(chat, "show", interrupt)
        with pytest.raises(KeyboardInterrupt):
            conversation.handle("two")
    conversation.handle("three")
    assert [len(turn["content"]) for turn in conversation.turns[1::2]] == [8, 1, 8]


def test_a_full_context_drops_the_oldest_turns_and_says_so(capsys):
    conversation = start(n_ctx=128)
    for i in range(12):
        conversation.handle(f"question {i}")
    assert "dropped the oldest" in capsys.readouterr().err
    assert (conversation.system, conversation.turns[-2]["content"]) == ("Be brief.", "question 11")
    assert conversation.turns[0]["role"] == "user"

    before = list(conversation.turns)
    with pytest.raises(gg.ContextFullError, match="128"):
        conversation.handle("x" * 200)
    assert conversation.turns == before


def test_a_saved_conversation_goes_on_without_being_evaluated_again(tmp_path, capsys):
    first, second = start(), start(system="")
    first.handle("one")
    first.handle(f"/save {tmp_path}/my chat")
    first.handle("two")
    expected = re.findall(r"\d+ new of \d+", capsys.readouterr().err)[-1]
    second.handle(f'/load "{tmp_path}/my chat"')
    second.handle("two")
    assert (second.system, second.turns) == (first.system, first.turns)
    assert expected in capsys.readouterr().err


def test_saving_never_replaces_a_file_of_another_kind(tmp_path):
    (tmp_path / "notes.txt").write_text("precious")
    conversation = start()
    for _ in range(2):
        conversation.handle(f"/save {tmp_path}/state")
    with pytest.raises(ValueError, match="not a saved conversation"):
        conversation.handle(f"/save {tmp_path}/notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_a_conversation_saved_by_version_1_still_loads(capsys):
    conversation = start(system="")
    conversation.handle(f"/load {REFERENCE.parent / 'chat-v1.state'}")
    assert (conversation.system, conversation.turns[0]["content"]) == ("Be brief.", "one")
    conversation.handle("two")
    new, total = evaluated(capsys)
    assert new < total / 2

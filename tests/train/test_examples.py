"""Rows, as people save them, become the same tokens. Bad ones are named."""

import json

import pytest

import pyggml as gg
from pyggml.train.examples import MAX_ROW_CHARACTERS, read_lessons
from tests.text.chats import TEMPLATES, TOOLS, tagged_checkpoint

ASKED = {"role": "user", "content": "Rain?"}
ANSWERED = {"role": "assistant", "content": "No"}
CHAT = {"messages": [ASKED, ANSWERED]}
RESULT = {"role": "tool", "content": "Sunny"}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}


WITH_TOOLS = {"messages": [ASKED, calling({"city": "Rome"}), RESULT, ANSWERED], "tools": TOOLS}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer = gg.Tokenizer.load(tagged_checkpoint(tmp_path_factory.mktemp("tagged")))
    tokenizer.chat_template = TEMPLATES["json in tags"]
    return tokenizer


def shown(tokenizer, rows):
    """Each sequence's text, with its counted tokens in guillemets."""
    texts = []
    for lesson in read_lessons(rows, tokenizer, 2000).by_number.values():
        for ids, counted in lesson:
            pieces = [tokenizer.piece(id).decode() for id in ids]
            marked = (f"«{piece}»" if counts else piece for piece, counts in zip(pieces, counted, strict=True))
            texts.append("".join(marked).replace("»«", ""))
    return texts


def test_only_answers_count_and_turns_share_a_sequence(tokenizer):
    turn = "<|from|>user:Rain?</s><|from|>assistant:"
    messages = [ASKED, ANSWERED, ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED, ASKED]
    assert shown(tokenizer, [{"messages": messages}]) == [f"{turn}«No</s>»{turn}No</s>{turn}«No</s>»"]


@pytest.mark.parametrize(
    ("given", "question"), [(float("nan"), "Rain?"), ("", "Rain?"), (0, "Rain?\n\n0"), (["x"], 'Rain?\n\n["x"]')]
)
def test_an_input_is_left_out_only_if_its_cell_is_empty(tokenizer, given, question):
    row = {"instruction": "Rain?", "input": given, "output": "No"}
    row |= dict.fromkeys(("messages", "tools", "system", "image"), float("nan"))
    assert shown(tokenizer, [row]) == [f"<|from|>user:{question}</s><|from|>assistant:«No</s>»"]


@pytest.mark.parametrize("text", ["a b", "a b</s>"])
def test_a_text_counts_whole_and_ends_once(tokenizer, text):
    assert shown(tokenizer, [{"text": text, "messages": None}]) == ["a« b</s>»"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": json.dumps(CHAT["messages"]), "tools": None, "text": None, "id": 7},
        {"messages": [ASKED | {"tool_calls": None}, ANSWERED | {"tool_calls": [], "weight": None}], "tools": "[]"},
        {"messages": [ASKED | {"content": [{"type": "text", "text": "Rain?", "image_url": None}]}, ANSWERED]},
        {"messages": [ASKED | {"role": "User"}, ANSWERED | {"role": "model", "weight": 1.0}]},
        {"conversations": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "No"}]},
        {"instruction": "Rain?", "input": "", "output": "No", "text": "### Instruction"},
        {"prompt": "Rain?", "completion": "No"},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        CHAT["messages"],
    ],
    ids=str,
)
def test_other_forms_of_a_chat_give_the_same(tokenizer, row):
    assert shown(tokenizer, [row]) == shown(tokenizer, [CHAT])


@pytest.mark.parametrize(
    "row",
    [
        WITH_TOOLS | {"tools": json.dumps(TOOLS)},
        WITH_TOOLS | {"tools": list(map(json.dumps, TOOLS))},
        WITH_TOOLS | {"tools": json.loads(json.dumps(TOOLS).replace('"days"', '"other": null, "days"'))},
        WITH_TOOLS | {"messages": [ASKED, calling('{"city": "Rome"}') | {"content": None}, RESULT, ANSWERED]},
        WITH_TOOLS | {"messages": [ASKED, calling({"city": "Rome", "days": None}), RESULT, ANSWERED]},
        {
            "functions": [tool["function"] for tool in TOOLS],
            "messages": [
                ASKED,
                {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city": "Rome"}'}},
                {"role": "function", "name": "weather", "content": "Sunny"},
                ANSWERED,
            ],
        },
    ],
)
def test_other_forms_of_tool_use_give_the_same(tokenizer, row):
    (text,) = shown(tokenizer, [WITH_TOOLS])
    assert '«<use>{"name": "weather", "input": {"city": "Rome"}}</use></s>»<|from|>tool:Sunny' in text
    assert shown(tokenizer, [row]) == [text]


def test_a_null_that_the_tool_allows_is_kept(tokenizer):
    tool = {"name": "weather", "parameters": {"properties": {"city": {"type": ["string", "null"], "default": None}}}}
    (text,) = shown(tokenizer, [{"messages": [ASKED, calling({"city": None})], "tools": [tool]}])
    assert '"default": null' in text
    assert '"input": {"city": null}' in text


def test_a_file_from_windows_gives_the_same(tokenizer, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(f"\ufeff{json.dumps(CHAT)} \r\n\r\n\ufeff{json.dumps(CHAT, separators=',:')}".encode())
    assert shown(tokenizer, path) == shown(tokenizer, [CHAT, CHAT])
    assert read_lessons(path, tokenizer, 99).digest == read_lessons([CHAT, CHAT], tokenizer, 99).digest


BAD = [
    ('{"messages": ', "not JSON"),
    ("3", "should be an object"),
    ({"chosen": "a"}, "it has 'chosen', but neither"),
    ({"text": " "}, "text is empty"),
    ({"messages": []}, "no messages"),
    ({"messages": [ASKED]}, "nothing to learn"),
    ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, "weight should be 0 or 1"),
    ({"messages": [ASKED, ANSWERED | {"content": None}]}, "an answer is empty"),
    ({"messages": [ASKED, ANSWERED | {"role": "asistant"}]}, "the role 'asistant'"),
    ({"messages": [ASKED, calling("{city")]}, "not JSON"),
    ({"messages": [ASKED | {"content": [{"type": "image_url", "image_url": "a.png"}]}, ANSWERED]}, "a picture"),
    (CHAT | {"tools": [{"name": "a b"}]}, "needs a name"),
    ({"messages": [ASKED, ANSWERED | {"content": "a " * 200}]}, "over the limit of 100 tokens"),
    ('{"text": "caf\udce9"}', "not UTF-8"),
    ('{"text": "\\ud83d"}', "lone surrogate"),
    ('{"text": ' + "[" * 99_999, "nested too deeply"),
    ({"text": "a" * MAX_ROW_CHARACTERS}, "8,000,000 characters"),
]


def test_all_bad_rows_are_named_by_their_lines(tokenizer, tmp_path, caplog):
    lines = [json.dumps(CHAT), "", *(row if isinstance(row, str) else json.dumps(row) for row, _ in BAD)]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(lines), "utf-8", "surrogateescape")
    with pytest.raises(ValueError, match=f"{len(BAD)} of {len(BAD) + 1} rows") as caught:
        read_lessons(path, tokenizer, 100)
    for number, (line, (_, words)) in enumerate(zip(str(caught.value).splitlines()[1:-1], BAD, strict=True), 3):
        assert line.startswith(f"  line {number}: ")
        assert words in line
    assert list(read_lessons(path, tokenizer, 100, skip_bad_rows=True).by_number) == [1]
    assert "line 8: it has nothing to learn" in caplog.text


def test_the_list_of_bad_rows_is_bounded(tokenizer):
    with pytest.raises(ValueError, match=r"rows 1, 2, .* and 970 more: its text is empty") as caught:
        read_lessons([{"text": ""}] * 1000 + [{f"field{n}": 1} for n in range(1000)], tokenizer, 100)
    assert len(str(caught.value).splitlines()) < 25


def test_a_token_that_the_model_lacks_is_named(tokenizer):
    (id,) = tokenizer.encode("<|from|>", add_special=False, parse_special=True)
    with pytest.raises(ValueError, match=r"row 1: the model has no embedding for its token '<\|from\|>'"):
        read_lessons([CHAT], tokenizer, 100, n_vocab=id)


def test_a_row_at_the_limit_is_kept_whole(tokenizer):
    n_tokens = len(tokenizer.encode_chat(CHAT["messages"], add_generation_prompt=False))
    assert len(read_lessons([CHAT], tokenizer, n_tokens).by_number[1][0].ids) == n_tokens
    with pytest.raises(ValueError, match="row 1: it is over the limit"):
        read_lessons([CHAT], tokenizer, n_tokens - 1)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (json.dumps([CHAT, CHAT]).encode(), "a JSON array"),
        (json.dumps([CHAT, CHAT], indent=2).encode(), "a JSON array"),
        (json.dumps(CHAT, indent=2).encode(), "over several lines"),
        (json.dumps(CHAT).encode("utf-16"), "not UTF-8"),
        (b"\n", "no rows"),
    ],
)
def test_a_file_that_is_not_json_lines_is_named(tokenizer, tmp_path, data, words):
    (tmp_path / "rows").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        read_lessons(tmp_path / "rows", tokenizer, 100)

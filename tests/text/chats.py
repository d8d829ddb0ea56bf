"""Small templates, one for each way to write tool calls, and a model that says what a test wants."""

import json

from tests.formats.files import checkpoint_copy

LISTED = "{% if tools %}<|from|>tools:{{ tools | tojson }}</s>{% endif %}"


def turns(calls, thought="", prompt=""):
    """A template with this code for the calls and the thought of the assistant's message `m`."""
    return (
        LISTED + "{% for m in messages %}<|from|>{{ m.role }}:"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|from|>assistant:{prompt}{{% endif %}}"
    )


def each_call(code, separator=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"{code}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def each_pair(code, separator="", pairs="f.arguments.items()"):
    return f"{{% for k, v in {pairs} %}}{code}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"


THINK = "<think>{{ m.reasoning_content }}</think>"
AS_TEXT = "{{ v if v is string else v | tojson }}"
QUOTED = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    + each_pair("{{ k }}:{{ show(x) }}", ",", "v | dictsort").replace("k, v in", "k, x in")
    + "}{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    "json in tags": turns(
        each_call('<use>{"name": "{{ f.name }}", "input": {{ f.arguments | tojson }}}</use>', "{{ '\n' }}"), THINK
    ),
    "json list with ids": turns(
        "<|use|>["
        + each_call(
            "{% if call.id | length != 9 %}{{ raise_exception('9') }}{% endif %}"
            '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}',
            ", ",
        )
        + "]"
    ),
    "bare json, one call": turns(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
        + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "name, then json": turns(each_call("<|use|>{{ f.name }}<|args|>{{ f.arguments | tojson }}")).removeprefix(LISTED),
    "xml, always thinking": turns(
        each_call("<use={{ f.name }}>\n" + each_pair("<arg={{ k }}>\n" + AS_TEXT + "{{ '\n' }}</arg>\n") + "</use>"),
        THINK,
        "<think>{% if enable_thinking is false %}</think>{% endif %}",
    ),
    "xml with cdata": turns(
        each_call(
            '<use name="{{ f.name }}">'
            + each_pair("<arg {{ k }}>{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</arg>")
            + "</use>"
        )
    ),
    "python": turns(
        "<|use|>["
        + each_call(
            "{{ f.name }}(" + each_pair('{{ k }}={{ "\'" + v + "\'" if v is string else v }}', ", ") + ")", ", "
        )
        + "]<|done|>"
    ),
    "own quotes": QUOTED + turns(each_call("<|use|>{{ f.name }}{{ show(f.arguments) }}<|done|>")),
    "channels": LISTED + "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|from|>ai<|channel|>analysis<|message|>{{ m.thinking }}<|over|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|from|>ai to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|done|>"
    "{% else %}<|from|>ai<|channel|>final<|message|>{{ m.content }}</s>{% endif %}"
    "{% else %}<|from|>{{ m.role }}<|message|>{{ m.content }}<|over|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|from|>ai{% endif %}",
    "no tools": "{% for m in messages %}<|from|>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|from|>assistant:{% endif %}",
}

CONTROL = ["<|from|>", "<|use|>", "<|args|>", "<|done|>", "<|q|>", "<|channel|>", "<|message|>", "<|over|>"]
ORDINARY = ["<tool_result>"]

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
ASKED = [{"role": "user", "content": "Rain?"}]


def tagged_checkpoint(tmp_path):
    """The small Qwen 2, with its last tokens given over to the templates' tags."""
    folder = checkpoint_copy(tmp_path, "qwen2")
    file = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    vocabulary, tags = file["model"]["vocab"], CONTROL + ORDINARY
    for tag in tags:
        id = vocabulary.pop("".join(file["model"]["merges"].pop()))
        vocabulary[tag] = id
        file["added_tokens"].append(file["added_tokens"][0] | {"id": id, "content": tag, "special": tag in CONTROL})
    (folder / "tokenizer.json").write_text(json.dumps(file), "utf-8")
    return folder


def saying(tokenizer, text):
    """A logits processor for one answer, which has the model say this text and stop, as far as it may."""
    script = iter(tokenizer.encode(text, add_special=False, parse_special=True))

    def process(tokens, logits):
        logits[next(script, tokenizer.vocabulary.named["eos"])] += 1000

    return process

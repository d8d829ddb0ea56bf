"""`python -m tests.test_python_reference` writes docs/reference.md from the signatures and docstrings."""

import dataclasses
import functools
import inspect
import re
import typing
from pathlib import Path

import pyggml_models

import pyggml as gg
import pyggml.batch
import pyggml.nn
import pyggml.text
from pyggml.kv.cache import Cache
from pyggml.runtime import Stream, TokenLogprob
from pyggml.runtime.engine.request import Options
from pyggml.runtime.inspect.interventions import Rows
from pyggml.runtime.model import ContextOptions
from pyggml.train.run import Finetuned, Progress

PAGE = Path(__file__).parents[1] / "docs/reference.md"
INTRODUCTION = """# Python reference

The public names, with `import pyggml as gg`. [ops.md](ops.md) has the ops, leaves and types.
`python -m tests.test_python_reference` writes this page from the signatures and docstrings.
"""


def named(prefix, module, names=None):
    return {prefix + name: getattr(module, name) for name in names or module.__all__}


SECTIONS = {
    "Models": named("gg.", gg, ["LLM", "Completion", "load", "Model", "Context", "Encoder", "Tokenizer"]),
    "What their methods give and take": {
        kind.__name__: kind for kind in (Options, ContextOptions, Stream, TokenLogprob, Cache, Rows)
    },
    "A stream's events": named("pyggml.text.", pyggml.text, ["Text", "Reasoning", "ToolCall"]),
    "Graphs": named("gg.", gg, ["Tensor", "Graph", "Type", "read_gguf"]),
    "Errors": named(
        "gg.", gg, ["Error", "ShapeError", "ModelError", "ContextFullError", "InternalError", "ToolCallError"]
    ),
    "Fine-tuning": {"gg.finetune": gg.finetune, "Progress": Progress, "Finetuned": Finetuned},
    "Batch jobs": named("pyggml.batch.", pyggml.batch),
    "Layers": named("gg.nn.", pyggml.nn),
    "Families": named("pyggml_models.", pyggml_models, ["register", "register_tower"]),
}


def call(name, function):
    """The name with its parameters and their defaults. An editor shows their types."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    public = [parameter for parameter in parameters if not parameter.name.startswith("_")]
    text = str(signature.replace(parameters=public, return_annotation=signature.empty))
    text = re.sub(r"<function [\w.]*<lambda>[^>]*>", "...", text)
    return name + re.sub(r"<(?:function|class) '?(?:\w+\.)*(\w+)[^>]*>", r"\1", text)


def words(value):
    return " ".join((inspect.getdoc(value) or "").split())


def members(kind):
    """The public methods and properties that it has from pyggml's classes, a subclass's first."""
    seen = set()
    for owner in kind.__mro__:
        for name, member in vars(owner).items() if owner.__module__.startswith("pyggml") else ():
            if name in seen or (name.startswith("_") and name != "__call__"):
                continue
            seen.add(name)
            if isinstance(member, property | functools.cached_property):
                yield name, words(member)
            elif inspect.isroutine(member) and getattr(kind, name).__doc__:
                yield call(name, getattr(kind, name)), words(getattr(kind, name))


def entry(name, value):
    if not inspect.isclass(value):
        return f"### `{call(name, value)}`\n\n{words(value)}\n" if inspect.isroutine(value) else ""
    fields = []
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    elif typing.is_typeddict(value) or issubclass(value, tuple):
        fields = list(value.__annotations__)
    elif inspect.isfunction(value.__init__) and value.__init__.__module__.startswith("pyggml"):
        is_made_by_callers = name.startswith(("gg.", "pyggml")) and value not in (gg.Model, gg.Context, gg.Tensor)
        name = call(name, value.__init__) if is_made_by_callers else name
    parts = [f"### `{name}`", words(value)]
    if public := [f"`{field}`" for field in fields if not field.startswith("_")]:
        parts.append(f"Fields: {', '.join(public)}.")
    if lines := [f"- `{signature}`: {text}" for signature, text in members(value)]:
        parts.append("\n".join(lines))
    return "\n\n".join(parts) + "\n"


def reference():
    parts = [INTRODUCTION]
    for title, values in SECTIONS.items():
        parts += [f"## {title}\n", *filter(None, (entry(name, value) for name, value in values.items()))]
    return "\n".join(parts)


def test_the_reference_is_in_step_with_the_code():
    assert PAGE.read_text("utf-8") == reference(), "run: python -m tests.test_python_reference"


def test_every_public_name_is_in_one_of_the_two_references():
    text = PAGE.read_text("utf-8") + PAGE.with_name("ops.md").read_text("utf-8")
    assert [name for name in gg.__all__ if not re.search(rf"\b{name}\b", text) and callable(getattr(gg, name))] == []


def test_an_llm_is_typed_with_the_options_of_a_context():
    assert list(ContextOptions.__annotations__) == list(inspect.signature(gg.Model.context).parameters)[1:]


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")

"""Public names are documented. `python -m tests.test_reference` writes docs/ops.md from the ops' docstrings."""

import functools
import inspect
import re
from pathlib import Path

import pyggml_models
import pytest

import pyggml as gg
import pyggml.nn

PAGE = Path(__file__).parents[1] / "docs/ops.md"
INTRODUCTION = """# Op reference

Sizes are in ggml's order, innermost first. Strides and offsets count bytes. [graphs.md](graphs.md) shows how to run
ops, and [porting.md](porting.md) how they differ from ggml's. `python -m tests.test_reference` writes this page
from the docstrings.
"""
SECTIONS = {
    "leaves": "Leaves",
    "types": "Types",
    "ops.views": "Views",
    "ops.copies": "Copies and conversions",
    "ops.elementwise": "Elementwise",
    "ops.rows": "Rows",
    "ops.matmul": "Products",
    "ops.attention": "Attention",
    "ops.recurrent": "Recurrent layers",
    "ops.convolution": "Convolutions",
    "ops.resampling": "Pooling and scaling",
    "gradients.backward": "Gradients",
    "ops.training": "Training",
    "ops.custom": "Custom ops",
}


def entry(function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    call = function.__name__ + str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    text = " ".join(inspect.getdoc(function).split()).replace("|", r"\|")
    return f"| `{call}` | {text} |"


def reference():
    functions = {f"pyggml.graph.{module}": [] for module in SECTIONS}
    for function in filter(inspect.isfunction, (getattr(gg, name) for name in gg.__all__)):
        if function.__module__.startswith("pyggml.graph"):
            functions[function.__module__].append(function)
    parts = [INTRODUCTION]
    for title, members in zip(SECTIONS.values(), functions.values(), strict=True):
        members.sort(key=lambda function: function.__code__.co_firstlineno)
        rows = "\n".join(map(entry, members))
        parts.append(f"## {title}\n\n{inspect.getmodule(members[0]).__doc__}\n\n| call | result |\n|---|---|\n{rows}\n")
        if title == "Types":
            rows = "\n".join(f"| `{type}` | {type.block_size} | {type.type_size} |" for type in gg.Type)
            parts.append(f"| type | values in a block | bytes in a block |\n|---|---|---|\n{rows}\n")
    return "\n".join(parts)


def test_the_op_reference_is_in_step_with_the_code():
    assert PAGE.read_text("utf-8") == reference(), "run: python -m tests.test_reference"


def public_definitions(module):
    """The functions and classes in `__all__`, and the public methods and properties that those classes define."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isroutine(value) or inspect.isclass(value):
            yield name, value
        for member, definition in vars(value).items() if inspect.isclass(value) else ():
            is_code = inspect.isroutine(definition) or isinstance(definition, property | functools.cached_property)
            if is_code and not member.startswith("_"):
                yield f"{name}.{member}", getattr(value, member)


@pytest.mark.parametrize("module", [gg, pyggml.nn, pyggml_models], ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring(module):
    definitions = dict(public_definitions(module))
    assert definitions
    # A dataclass or named tuple without a docstring gets its signature as one.
    assert [name for name, value in definitions.items() if (value.__doc__ or f"{name}(").startswith(f"{name}(")] == []


def test_every_op_gives_its_shapes():
    ops = [value for name in gg.graph.ops.__all__ if callable(value := getattr(gg, name))]
    assert [op.__name__ for op in ops if not re.search(r"shape|`\[", op.__doc__)] == []


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")

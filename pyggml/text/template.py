"""Render chat templates as transformers does. A template comes with the model, so it runs in Jinja's sandbox."""

from __future__ import annotations

import functools
import json
import time
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.parser import Parser
from jinja2.runtime import Context

from pyggml.errors import ModelError

MAX_SECONDS = 5.0  # of processor time
MAX_REPEAT = 1 << 20  # the length of a repeated string, and the bits of a power

_deadline: ContextVar[float] = ContextVar("deadline")


class _RefusalError(Exception):
    """The template itself objects to the messages."""


def render(template: str, variables: dict[str, Any]) -> str:
    """The prompt's text. Messages that the template refuses are a ValueError, and its own faults a ModelError."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        return _compile(template).render({"tools": None, "documents": None, **variables})
    except _RefusalError as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None
    except Exception as error:  # a template is a program, and can fail in any way
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise ModelError(
            f"the chat template failed{line}: {str(error) or type(error).__name__}; "
            "give another with --chat-template, or set tokenizer.chat_template"
        ) from error


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols])
    environment.filters |= {"tojson": _to_json, "in_time": _in_time}
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    tree = environment.parse(template)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "in_time", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Also stops a template that would run for too long: every loop and call looks at the clock first."""

    intercepted_binops = frozenset(("*", "**"))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().call(context, _in_time(context, function), *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right)]
        if operator == "**" and isinstance(left, int):
            sizes[0] = left.bit_length()
        if (operator == "**" or hasattr(left, "__len__") or hasattr(right, "__len__")) and (
            sizes[0] * sizes[1] > MAX_REPEAT
        ):
            raise OverflowError(f"its {operator} would give a huge result")
        return super().call_binop(context, operator, left, right)


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@jinja2.pass_context  # which keeps Jinja from folding the call away when it compiles
def _in_time(context: Context, value: Any) -> Any:
    if time.thread_time() > _deadline.get():
        raise TimeoutError(f"it ran for over {MAX_SECONDS:g} seconds")
    return value


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)

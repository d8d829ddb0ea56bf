"""Tools as a caller describes them, and the calls that a model makes."""

from __future__ import annotations

import copy
import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pyggml.text.tools.schemas import PARAMETER_KEYS, unwrapped
from pyggml.text.tools.typed import call_typed, described

Json = dict[str, Any]
ToolSpec = Mapping[str, Any] | Callable[..., Any]

CALL_ID = "[a-zA-Z0-9]{9}"  # Mistral's templates take no other kind


class _WithFunction:
    """A call is plain data. So its function lies in a slot, out of sight of equality, `vars` and pickles."""

    __slots__ = ("_function",)

    def __getstate__(self) -> Json:
        return vars(self)

    def __copy__(self) -> Self:
        return type(self)(**vars(self))._bound_to(getattr(self, "_function", None))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(**copy.deepcopy(vars(self), memo))._bound_to(getattr(self, "_function", None))

    def _bound_to(self, function: Callable[..., Any] | None) -> Self:
        object.__setattr__(self, "_function", function)
        return self


@dataclass(frozen=True)
class ToolCall(_WithFunction):
    """A model's wish to have a function run. Answer it with a message of role `tool` and this `tool_call_id`."""

    id: str
    name: str
    arguments: Json

    @property
    def as_openai(self) -> Json:
        """The call as an entry of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}

    def run(self) -> Any:
        """Calls the tool with arguments of the types that it declares, and gives its result.

        Await that of an async function. A model or a dataclass as the tool gives its instance.
        Arguments that do not fit raise `ToolCallError`, whose text can go back to the model.
        """
        function = getattr(self, "_function", None)
        if function is None:
            raise TypeError(
                f"there is no function to run for {self.name}, since the tool was given as a schema, or the call was "
                "pickled or made by hand; use its .name and .arguments"
            )
        return call_typed(function, self.name, self.arguments)


@dataclass(frozen=True)
class Tool:
    """A checked tool. `spec` is what a template gets: `{"type": "function", "function": {...}}`."""

    name: str
    parameters: Json
    strict: bool
    spec: Json
    function: Callable[..., Any] | None = field(default=None, compare=False)  # unless it was given as a schema

    def call(self, id: str, arguments: Json) -> ToolCall:
        """A call that can be run."""
        return ToolCall(id, self.name, arguments)._bound_to(self.function)


def new_call_id() -> str:
    """An id that every template takes."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def read_tools(specs: Sequence[ToolSpec] | None) -> dict[str, Tool]:
    """Tools by name, from OpenAI's schemas (with or without the wrapper) and typed functions."""
    if isinstance(specs, str | Mapping) or callable(specs):
        raise TypeError("tools should be a list of functions or schemas")
    tools: dict[str, Tool] = {}
    for spec in specs or ():
        tool = replace(_tool(described(spec)), function=spec) if callable(spec) else _tool(spec)
        if tools.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"two tools are named {tool.name}")
    return tools


def chosen_tools(tools: dict[str, Tool], choice: str | Mapping[str, Any] | None) -> tuple[dict[str, Tool], bool]:
    """The tools that may be called, and whether one must be."""
    match choice:
        case None | "auto":
            return tools, False
        case "none":
            return {}, False
        case "required":
            if not tools:
                raise ValueError("tool_choice is required, but there are no tools")
            return tools, True
        case str(name) | {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if name not in tools:
                raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools")
            return {name: tools[name]}, True
    raise ValueError(f"tool_choice should be auto, none, required or a tool's name, not {choice!r:.80}")


def _tool(spec: Mapping[str, Any]) -> Tool:
    if not isinstance(spec, Mapping):
        raise TypeError(f"each of the tools should be a function or a schema, not {spec!r:.80}")
    kind = spec.get("type", "function")
    if kind != "function":
        raise ValueError(f"tools of type {kind!r:.40} are not supported; only functions are")
    given = spec.get("function", {key: value for key, value in spec.items() if key != "type"})
    name = given.get("name") if isinstance(given, Mapping) else None
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
        raise ValueError(f"each of the tools needs a name of 1 to 128 letters, digits and _-.:/, not {name!r:.80}")
    function = {key: value for key, value in given.items() if value is not None}
    function.setdefault("description", "")  # many templates take these for granted
    key = next((key for key in PARAMETER_KEYS if key in function), "parameters")  # Anthropic and MCP have their own
    parameters = function.get(key, {"type": "object", "properties": {}})
    if isinstance(parameters, Mapping):
        parameters = unwrapped(parameters)
    if key != "parameters":
        del function[key]
    function["parameters"] = parameters
    if not (
        isinstance(function["description"], str)
        and isinstance(parameters, Mapping)
        and parameters.get("type", "object") == "object"
        and isinstance(parameters.get("properties", {}), Mapping)
    ):
        raise ValueError(f"the tool {name} needs a string as its description, and an object's schema as its parameters")
    return Tool(name, dict(parameters), bool(function.get("strict")), {"type": "function", "function": function})

"""Python's types and typed functions as JSON schemas, and JSON back as values of those types. pydantic does both."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import json
import re
import typing
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any

from pyggml.errors import ToolCallError

if TYPE_CHECKING:
    from pydantic import BaseModel, TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

Json = dict[str, Any]

_GATHERING = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_N_FAULTS_NAMED = 8


def is_type(given: object) -> bool:
    """Whether it is a class, or something like `list[Person]` or `Cat | Dog`."""
    return isinstance(given, type) or typing.get_origin(given) is not None


def adapter_for(kind: Any) -> TypeAdapter[Any]:
    """What makes values of the type from JSON."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def schema_of(kind: Any) -> Json:
    """The schema of an answer of this type. Keys that parsing would drop are ruled out, or a model may write on."""
    with _describing(f"the type {getattr(kind, '__name__', kind)}"):
        schema = _schema(kind)
    for definition in (schema, *schema.get("$defs", {}).values()):
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema


def described(tool: Callable[..., Any]) -> Json:
    """A tool's definition. The schema comes from the annotations, and the descriptions from the docstring."""
    inner = getattr(tool, "func", tool) if not isinstance(tool, type) else tool  # of a `functools.partial`
    name = getattr(tool, "__name__", None) or getattr(inner, "__name__", None)
    with _describing(f"the parameters of {name}"):
        schema = _schema(tool if _is_record(tool) else _arguments_model(tool))
    if "$ref" in schema:  # a model that holds others of its own kind
        schema |= json.loads(json.dumps(schema["$defs"][schema.pop("$ref").rpartition("/")[2]]))
    schema.pop("title", None)
    schema.pop("description", None)  # the tool has it already
    description, _, about_arguments = _own_docstring(inner).partition("Args:\n")
    for key, entry in schema.get("properties", {}).items():
        entry.pop("title", None)  # it repeats the name, which only costs tokens
        # An entry is `key (type): text`, and goes on in the lines that are indented further.
        if about := re.search(rf"^( +){re.escape(key)}(?: \(.*\))?: *(.+(?:\n\1 +.+)*)", about_arguments, re.M):
            entry.setdefault("description", " ".join(about[2].split()))
    return {"name": name, "description": description.strip(), "parameters": schema}


def call_typed(tool: Callable[..., Any], name: str, arguments: Json) -> Any:
    """Calls a function, or makes a model, with the values that the JSON `arguments` stand for."""
    if _is_record(tool):
        return _validated(tool, name, arguments)
    from pydantic.fields import FieldInfo

    parameters = _named_parameters(tool)
    known = [parameter.name for parameter in parameters.values()]
    keywords = {key: value for key, value in arguments.items() if key not in known}
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in inspect.signature(tool).parameters.values())
    if unknown := [key for key in keywords if not takes_any or key in _bound_keywords(tool)]:
        raise ToolCallError(f"{name} has no parameter {unknown[0]!r:.80}; it has {known}")

    values = _validated(_arguments_model(tool), name, {key: arguments[key] for key in known if key in arguments})
    positional = []
    for field, parameter in parameters.items():
        # pydantic would copy a default, which may be an object that the function is meant to change.
        is_default = parameter.name not in arguments and parameter.default is not Parameter.empty
        keeps_default = is_default and not isinstance(parameter.default, FieldInfo)
        value = parameter.default if keeps_default else getattr(values, field)
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            positional.append(value)
        else:
            keywords[parameter.name] = value
    return tool(*positional, **keywords)


def as_plain(value: object) -> Any:
    """For `json.dumps` of a tool's result: the fields of a model or a dataclass, an enum's value, or else text."""
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.value if isinstance(value, enum.Enum) else str(value)


def _validated(kind: Any, name: str, arguments: Json) -> Any:
    """Through JSON text, since a strict model takes an enum's value or a date only from there."""
    from pydantic import ValidationError

    try:
        return adapter_for(kind).validate_json(json.dumps(arguments))
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])):.80}: {fault['msg']}" for fault in error.errors()]
        raise ToolCallError(f"the arguments of {name} do not fit: {'; '.join(faults[:_N_FAULTS_NAMED])}") from error


def _is_record(tool: object) -> bool:
    """Whether it is a class whose fields say more than its signature does: a model, a dataclass or a TypedDict."""
    from pydantic import BaseModel

    return isinstance(tool, type) and (issubclass(tool, BaseModel | dict) or dataclasses.is_dataclass(tool))


def _named_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """By their fields. Under an alias, a parameter may have any name, also one that pydantic keeps for itself."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    bound = _bound_keywords(function)
    free = [parameter for parameter in parameters if parameter.kind not in _GATHERING and parameter.name not in bound]
    return {f"p{index}": parameter for index, parameter in enumerate(free)}


def _bound_keywords(function: Callable[..., Any]) -> Collection[str]:
    """What the program has settled, such as a user or a key, a model may neither see nor replace."""
    return function.keywords if isinstance(function, functools.partial) else ()


def _arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    import pydantic

    fields: dict[str, Any] = {}
    for field, parameter in _named_parameters(function).items():
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[field] = (Annotated[annotation, pydantic.Field(alias=parameter.name)], default)
    model: type[BaseModel] = pydantic.create_model("Arguments", **fields)
    return model


@contextmanager
def _describing(what: str) -> Iterator[None]:
    from pydantic import PydanticUserError

    try:
        yield
    except (PydanticUserError, NameError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")
        raise TypeError(f"{what} cannot be described in JSON: {cause}; give a schema") from None


def _schema(kind: Any) -> Json:
    return adapter_for(kind).json_schema(schema_generator=_generator())


@functools.cache
def _generator() -> type[GenerateJsonSchema]:
    """Which docstrings pydantic shows differs between kinds of classes, and between its versions."""
    from pydantic.json_schema import GenerateJsonSchema

    class OwnDocstrings(GenerateJsonSchema):
        def generate_inner(self, schema: Any) -> Json:
            result = super().generate_inner(schema)
            kind = schema.get("cls")
            if isinstance(kind, type) and not _own_docstring(kind):
                definition = self.definitions.get(self.json_to_defs_refs.get(result.get("$ref", ""), ""), result)  # type: ignore[call-overload]
                if definition.get("description") == inspect.getdoc(kind):
                    definition.pop("description", None)
            return result

    return OwnDocstrings


def _own_docstring(thing: object) -> str:
    """What its author wrote. A class may also inherit one, and a dataclass or a named tuple gets its signature."""
    if not isinstance(thing, type):
        return inspect.getdoc(thing) or ""
    text = vars(thing).get("__doc__") or ""
    is_signature = re.fullmatch(rf"{re.escape(thing.__name__)}(\(.*\))?", text, re.DOTALL)
    is_copied = any(text == base.__doc__ for base in thing.__mro__[1:])
    return "" if is_signature or is_copied else inspect.cleandoc(text)

"""What makes a function a command: shared groups of options, two ways to name the model, and errors as one line."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from pyggml.cli.terminal import note
from pyggml.errors import Error

EXPECTED = (Error, ValueError, OSError, MemoryError)  # what bad input or a full machine raises

_MODEL_OPTION = Parameter(
    "model",
    Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[str | None, typer.Option("-m", "--model", metavar="MODEL", help="Another way to give MODEL.")],
)


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """The function as Typer should see it. If it takes a model, it must do so as `source`, which `-m` can give too.

    Each dataclass parameter is spread into its fields, which become options. A field is left out if the function has
    its own parameter of that name.
    """
    declared = inspect.signature(function, eval_str=True).parameters
    parameters = []
    groups: dict[str, Any] = {}
    for name, parameter in declared.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
        elif name == "source":
            parameters += [parameter.replace(default=None), _MODEL_OPTION]
        else:
            parameters.append(parameter)

    fields_of: dict[str, list[Parameter]] = {}
    for name, group in groups.items():
        fields = inspect.signature(group, eval_str=True).parameters.values()
        fields_of[name] = [field for field in fields if field.name not in declared]
        parameters += fields_of[name]
    parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]

    @functools.wraps(function)
    def command(**values: Any) -> None:
        if "source" in declared:
            _settle_source(values, default=declared["source"].default)
        try:
            for name, group in groups.items():
                given = {field.name: values.pop(field.name) for field in fields_of[name]}
                values[name] = group(**given)
            function(**values)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has had enough, as `head` does; Python would complain again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except EXPECTED as error:
            report(error)
            raise typer.Exit(1) from None

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _settle_source(values: dict[str, Any], default: Any) -> None:
    """Leaves the model in `source`, whether it came as the first argument or after -m."""
    model = values.pop("model")
    first_argument = values["source"]
    if model is None:
        if first_argument is None and default is Parameter.empty:
            raise typer.BadParameter("give a model, as MODEL or with -m MODEL")
        if first_argument is None:
            values["source"] = default
        return

    values["source"] = model
    if first_argument is None:
        return
    # Typer took the first argument for the model, but it is the one after.
    if "texts" in values:  # embed -m MODEL TEXT...
        values["texts"] = [first_argument, *(values["texts"] or [])]
    elif "destination" in values and values["destination"] is None:  # convert -m MODEL OUTPUT
        values["destination"] = Path(first_argument)
    else:
        raise typer.BadParameter(f"give one model, not both {first_argument!r} and -m {model!r}")


def report(error: BaseException) -> None:
    """Shows an error without a traceback."""
    if isinstance(error, OSError) and error.filename:
        note(f"error: {error.filename}: {error.strerror}")
    else:
        note(f"error: {str(error) or 'out of memory'}")

"""A run that is not finished, as one safetensors file.

It has the arrays of `State`, and the rows as tokens: a template may write today's date, and the run must go on with
yesterday's. Its metadata `pyggml` is JSON, with the `version`, the run's `identity`, and the losses so far.
"""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pyggml.errors import Error
from pyggml.system import atomic
from pyggml.train.examples import Example, Lesson
from pyggml.train.identity import Identity
from pyggml.train.loop import State
from pyggml.train.plan import Plan

VERSION = 1


class Checkpoint(NamedTuple):
    """A file's header. Its arrays are read when they are asked for."""

    path: Path
    identity: Identity
    losses: list[float]
    held_out_losses: dict[int, float]
    n_trained_rows: int

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        """Raises Error if the file is damaged, or of a later version."""
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads(file.metadata()["pyggml"])
            if header["version"] > VERSION:
                raise Error(f"{path} was written by a later pyggml; upgrade, or start again with --force")
            held_out_losses = {int(step): loss for step, loss in header["held_out_losses"].items()}
            return cls(path, dict(header["identity"]), header["losses"], held_out_losses, header["n_trained_rows"])
        except (SafetensorError, ValueError, LookupError, TypeError, AttributeError):
            raise Error(f"{path} is damaged; start again with --force") from None

    def lessons(self) -> tuple[list[Lesson], list[Lesson]]:
        """Those to train on, and those that are held out."""
        with safe_open(self.path, "numpy") as file:
            cuts = np.cumsum(file.get_tensor("example_lengths"))[:-1]
            examples = map(Example, np.split(file.get_tensor("ids"), cuts), np.split(file.get_tensor("counted"), cuts))
            lessons = [list(itertools.islice(examples, n)) for n in file.get_tensor("lesson_lengths").tolist()]
        return lessons[: self.n_trained_rows], lessons[self.n_trained_rows :]

    def restore(self, state: State) -> None:
        """Fills the arrays in place, since graphs share them."""
        with safe_open(self.path, "numpy") as file:
            for name, array in state.arrays.items():
                stored = file.get_tensor(name)
                if stored.shape != array.shape:
                    raise Error(f"{self.path} holds an adapter of another size; start again with --force")
                array[:] = stored
        state.losses = list(self.losses)
        state.held_out_losses = dict(self.held_out_losses)


def write_checkpoint(path: Path, identity: Identity, plan: Plan, state: State) -> None:
    """Takes the place of the one before in one step."""
    lessons = plan.lessons + plan.held_out
    examples = [example for lesson in lessons for example in lesson]
    rows: dict[str, Any] = {
        "ids": np.concatenate([example.ids for example in examples]),
        "counted": np.concatenate([example.counted for example in examples]),
        "example_lengths": np.array([len(example.ids) for example in examples], np.int64),
        "lesson_lengths": np.array(list(map(len, lessons)), np.int64),
    }
    header = {
        "version": VERSION,
        "identity": identity,
        "losses": state.losses,
        "held_out_losses": state.held_out_losses,
        "n_trained_rows": len(plan.lessons),
    }
    try:
        with atomic.replacing(path, private=True) as draft:  # it holds the rows
            save_file(state.arrays | rows, draft, {"pyggml": json.dumps(header)})
    except SafetensorError as error:
        raise Error(f"cannot write {path}: {error}; the same command will go on") from None

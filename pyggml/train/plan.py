"""What a run will do: which rows are held out, which each step takes, and at what learning rate."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.train.examples import Lesson, Lessons, named

HELD_OUT_SHARE = 20  # one row in so many
MAX_HELD_OUT = 100
MAX_BATCH_SIZE = 8
ROWS_PER_BATCH_ROW = 100  # a step takes one row more for every so many in the data
MIN_EPOCHS = 2
MAX_EPOCHS = 8
ENOUGH_STEPS = 300  # a small set gets more epochs, to come near this
WARM_UP_SHARE = 0.05
MAX_EVALUATIONS = 10
TOKENS_PER_HELD_OUT_TOKEN = 10  # trained between evaluations; a held-out token costs a third of a trained one


@dataclass(frozen=True)
class Options:
    """What decides the result beside the model and the rows. None is chosen by the number of rows."""

    rank: int
    alpha: float
    epochs: int | None
    batch_size: int | None
    learning_rate: float
    weight_decay: float
    max_grad_norm: float
    seed: int


class Split(NamedTuple):
    """The rows to learn and those to measure on, with a `name` for the latter and what tells them from others."""

    trained: list[Lesson]
    held_out: list[Lesson]
    name: str
    identity: str


def split_off(lessons: Lessons, wanted: float | None, seed: int) -> Split:
    """Holds out a number or a share of the rows, at random. By default it is few, since they are not learnt."""
    numbers = list(lessons.by_number)
    if wanted is None:
        n_held = min(len(numbers) // HELD_OUT_SHARE, MAX_HELD_OUT)
    elif 0 < wanted < 1:
        n_held = max(1, round(wanted * len(numbers)))
    elif wanted >= 0 and wanted % 1 == 0:
        n_held = int(wanted)
    else:
        raise ValueError(f"held_out must be a number of rows, or a share between 0 and 1, not {wanted}")
    if n_held >= len(numbers):
        raise ValueError(f"holding out {n_held:,} of {len(numbers):,} rows leaves none to train on; hold out fewer")
    held = sorted(numbers[index] for index in _shuffled(len(numbers), seed, 0)[:n_held])
    trained = dict(lessons.by_number)
    held_out = [trained.pop(number) for number in held]
    return Split(list(trained.values()), held_out, named(held, lessons.unit) if held else "none", str(n_held))


def split_beside(lessons: Lessons, others: Lessons) -> Split:
    """Trains on all the rows, and holds out others."""
    held_out = list(others.by_number.values())
    return Split(list(lessons.by_number.values()), held_out, f"{len(held_out):,} other rows", others.digest)


def n_tokens(lessons: Sequence[Lesson]) -> int:
    """How many the model reads."""
    return sum(len(example.ids) for lesson in lessons for example in lesson)


def n_counted(lessons: Sequence[Lesson]) -> int:
    """How many of them count in the loss."""
    return sum(int(example.counted.sum()) for lesson in lessons for example in lesson)


class Plan:
    """Everything here follows from a step's number, counted from 0, so a run can go on from any step."""

    def __init__(self, lessons: list[Lesson], held_out: list[Lesson], options: Options) -> None:
        self.lessons = lessons
        self.held_out = held_out
        batch_size = options.batch_size or min(math.ceil(len(lessons) / ROWS_PER_BATCH_ROW), MAX_BATCH_SIZE)
        self.steps_per_epoch = math.ceil(len(lessons) / batch_size)
        enough_epochs = round(ENOUGH_STEPS / self.steps_per_epoch)
        epochs = options.epochs or max(MIN_EPOCHS, min(enough_epochs, MAX_EPOCHS))
        self.options = replace(options, epochs=epochs, batch_size=batch_size)
        self.n_steps = epochs * self.steps_per_epoch
        self.n_tokens = epochs * n_tokens(lessons)
        affordable = self.n_tokens // (TOKENS_PER_HELD_OUT_TOKEN * n_tokens(held_out) or 1)
        self._n_evaluations = max(1, min(affordable, MAX_EVALUATIONS))

    def batch(self, step: int) -> list[Lesson]:
        """The step's rows. Each epoch has its own order, and its batches differ in size by one row at most."""
        epoch, index = divmod(step, self.steps_per_epoch)
        order = _shuffled(len(self.lessons), self.options.seed, 1 + epoch)
        start = index * len(order) // self.steps_per_epoch
        end = (index + 1) * len(order) // self.steps_per_epoch
        return [self.lessons[row] for row in order[start:end]]

    def learning_rate(self, step: int) -> float:
        """It rises to its peak and falls to nothing, both in a straight line. No step has a rate of zero."""
        n_rising = math.ceil(WARM_UP_SHARE * self.n_steps)
        rising = (step + 1) / n_rising
        falling = (self.n_steps - step) / (self.n_steps - n_rising + 1)
        return self.options.learning_rate * min(rising, falling)

    def is_evaluated(self, n_done: int) -> bool:
        """Whether the held-out loss is taken after so many steps: before the first, after the last, and between."""
        part = n_done * self._n_evaluations // self.n_steps
        part_before = (n_done - 1) * self._n_evaluations // self.n_steps
        return bool(self.held_out) and part != part_before


@functools.lru_cache(1)
def _shuffled(n: int, seed: int, purpose: int) -> NDArray[np.intp]:
    return np.random.RandomState([seed, purpose]).permutation(n)  # unlike a Generator, the same in every NumPy

"""The steps of a run: gradients over a batch, clipping, AdamW, and the loss on the held-out rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyggml.graph import ops
from pyggml.graph.graph import Graph
from pyggml.graph.leaves import tensor
from pyggml.train.adapter import Adapter
from pyggml.train.examples import Lesson
from pyggml.train.learner import Learner
from pyggml.train.plan import Plan, n_counted

# Rounded as the kernel gets them. Else the corrections would not fit the moments, and each step would be 6e-6 too long.
BETA1 = float(np.float32(0.9))
BETA2 = float(np.float32(0.999))
EPSILON = 1e-8

Floats = NDArray[np.float32]


class NotFiniteError(ArithmeticError):
    """A loss or a gradient is infinite, or no number."""


@dataclass
class State:
    """All that changes during a run. The arrays are laid out as `Adapter.values`."""

    values: Floats
    first_moments: Floats
    second_moments: Floats
    good_values: Floats  # those before the latest update, which gave a finite loss and gradient
    losses: list[float] = field(default_factory=list)  # one for each step that is done
    held_out_losses: dict[int, float] = field(default_factory=dict)  # by the number of steps done

    @property
    def arrays(self) -> dict[str, Floats]:
        """By name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


class Loop:
    """Trains an adapter. Wherever an exception leaves it, `state` is one to go on from, unless `is_updating`."""

    def __init__(self, adapter: Adapter, plan: Plan, n_threads: int | None) -> None:
        values = adapter.values
        self.state = State(values, np.zeros_like(values), np.zeros_like(values), values.copy())
        self.is_updating = False
        self._plan = plan
        self._n_threads = n_threads
        lengths = [len(ids) for lesson in (*plan.lessons, *plan.held_out) for ids, _ in lesson]
        self._learner = Learner(adapter, n_threads, lengths)
        self._settings = np.zeros(7, np.float32)  # as `opt_step_adamw` takes them
        step = ops.opt_step_adamw(
            tensor(values),
            tensor(self._learner.gradients),
            tensor(self.state.first_moments),
            tensor(self.state.second_moments),
            tensor(self._settings),
        )
        self._adamw = Graph(step)

    @property
    def n_done(self) -> int:
        """Of the steps."""
        return len(self.state.losses)

    def step(self) -> None:
        """Learns from the next batch, in which every counted token has the same weight."""
        batch = self._plan.batch(self.n_done)
        weight = 1 / n_counted(batch)
        gradients = self._learner.gradients
        gradients[:] = 0
        total = 0.0
        for lesson in batch:
            for ids, counted in lesson:
                total += self._learner.add_gradients(ids.tolist(), counted.tolist(), weight)
        _check("loss", total)

        norm = math.sqrt(np.einsum("i,i", gradients, gradients, dtype=np.float64))
        _check("gradient", norm)
        max_norm = self._plan.options.max_grad_norm
        if 0 < max_norm < norm:
            gradients *= max_norm / norm
        self._update(total * weight)

    def evaluate(self) -> None:
        """Takes the held-out loss, if that is due."""
        if self._plan.is_evaluated(self.n_done) and self.n_done not in self.state.held_out_losses:
            self.state.held_out_losses[self.n_done] = self._mean_loss(self._plan.held_out)

    def check_result(self) -> None:
        """No later step shows whether the last update did harm."""
        _check("adapter", float(np.abs(self.state.values).max()))
        if not self._plan.held_out:
            self._mean_loss(self._plan.lessons[:1])

    def _update(self, loss: float) -> None:
        number = self.n_done + 1
        rate = self._plan.learning_rate(self.n_done)
        corrections = [1 / (1 - beta**number) for beta in (BETA1, BETA2)]  # the moments start at zero
        self._settings[:] = [rate, BETA1, BETA2, EPSILON, self._plan.options.weight_decay, *corrections]
        self.is_updating = True
        self.state.good_values[:] = self.state.values
        self._adamw.compute(n_threads=self._n_threads)
        self.state.losses.append(loss)
        self.is_updating = False

    def _mean_loss(self, lessons: Sequence[Lesson]) -> float:
        total = sum(self._learner.loss(ids.tolist(), counted.tolist()) for lesson in lessons for ids, counted in lesson)
        _check("loss", total)
        return total / n_counted(lessons)


def _check(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise NotFiniteError(f"the {name} is {value}")

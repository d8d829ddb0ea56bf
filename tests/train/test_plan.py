import numpy as np
import pytest

from pyggml.train.examples import Example
from pyggml.train.plan import Options, Plan, held_out_numbers


def plan_for(n_rows, n_held_out=0, epochs=None, batch_size=None, seed=0):
    lessons = [[Example(np.full(5, row), np.ones(5, bool))] for row in range(n_rows + n_held_out)]
    return Plan(lessons[:n_rows], lessons[n_rows:], Options(16, 32, epochs, batch_size, 1.0, 0, 1, seed))


def rows_of(plan, steps):
    return [int(lesson[0].ids[0]) for step in steps for lesson in plan.batch(step)]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    plan = plan_for(13, epochs=2, batch_size=4)
    assert [len(plan.batch(step)) for step in range(plan.n_steps)] == [3, 3, 3, 4] * 2
    first = rows_of(plan, range(4))
    second = rows_of(plan, range(4, 8))
    assert sorted(first) == sorted(second) == list(range(13))
    assert second != first != rows_of(plan_for(13, batch_size=4, seed=1), range(4))


def test_the_rate_rises_and_falls():
    rates = list(map(plan_for(60, epochs=1).learning_rate, range(60)))
    assert rates == pytest.approx([1 / 3, 2 / 3, *(n / 58 for n in range(58, 0, -1))])
    assert plan_for(1, epochs=1).learning_rate(0) == 1


@pytest.mark.parametrize(("n_rows", "n_held_out"), [(1, 0), (19, 0), (30, 1), (500, 25), (9000, 100)])
def test_few_rows_are_held_out(n_rows, n_held_out):
    assert len(set(held_out_numbers(range(n_rows), None, 0))) == n_held_out


def test_all_rows_cannot_be_held_out():
    with pytest.raises(ValueError, match="none to train on"):
        held_out_numbers([1, 2], 2, 0)


@pytest.mark.parametrize(("n_held_out", "steps"), [(0, []), (2, [0, 25, 50]), (99, [0, 50])])
def test_held_out_rows_are_measured_first_last_and_as_often_as_is_cheap(n_held_out, steps):
    plan = plan_for(50, n_held_out, epochs=1)
    assert [step for step in range(51) if plan.is_evaluated(step)] == steps

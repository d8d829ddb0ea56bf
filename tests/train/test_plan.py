import numpy as np
import pytest

from pyggml.train.examples import Example, Lessons
from pyggml.train.plan import Options, Plan, split_off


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


def split(n_rows, wanted):
    return split_off(Lessons({row: row for row in range(n_rows)}, "row", ""), wanted, 0)


@pytest.mark.parametrize(
    ("n_rows", "wanted", "n_held_out"),
    [(1, None, 0), (19, None, 0), (30, None, 1), (500, None, 25), (9000, None, 100), (30, 0.1, 3), (30, 4.0, 4)],
)
def test_rows_are_either_trained_or_held_out(n_rows, wanted, n_held_out):
    trained, held_out, *_ = split(n_rows, wanted)
    assert len(held_out) == n_held_out
    assert sorted(trained + held_out) == list(range(n_rows))


@pytest.mark.parametrize(("wanted", "words"), [(2, "none to train on"), (-1, "not -1"), (1.5, "not 1.5")])
def test_an_impossible_split_is_refused(wanted, words):
    with pytest.raises(ValueError, match=words):
        split(2, wanted)


@pytest.mark.parametrize(("n_held_out", "steps"), [(0, []), (2, [0, 25, 50]), (99, [0, 50])])
def test_held_out_rows_are_measured_first_last_and_as_often_as_is_cheap(n_held_out, steps):
    plan = plan_for(50, n_held_out, epochs=1)
    assert [step for step in range(51) if plan.is_evaluated(step)] == steps

"""An adapter's names, loss, gradients and training against what PEFT recorded."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.train.adapter import Adapter
from pyggml.train.examples import Example
from pyggml.train.learner import Learner
from pyggml.train.loop import Loop
from pyggml.train.plan import Options, Plan
from tests.train import peft_cases as cases
from tests.train.adapters import base, random_adapter

QUICK = ("llama", "qwen3.5")


def slow_unless_quick(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("format", ["checkpoint", "gguf"])
@pytest.mark.parametrize("name", cases.FAMILIES)
def test_the_factors_have_pefts_names(name, format, tmp_path):
    adapter = Adapter(gg.load(base(name, format, tmp_path)))
    assert sorted(adapter.parameters) == cases.recorded(name)["names"]


@pytest.mark.parametrize("name", slow_unless_quick(cases.FAMILIES))
def test_the_loss_and_the_gradients_are_pefts(name, tmp_path):
    recorded = cases.recorded(name)
    adapter = random_adapter(gg.load(cases.checkpoint(name, tmp_path)))
    learner = Learner(adapter)
    assert learner.add_gradients(*cases.row(1), 1.0) == pytest.approx(recorded["loss"], rel=1e-5)
    for key, want in zip(recorded["names"], recorded["sketches"], strict=True):
        got = cases.sketch(key, learner.gradients[adapter.slices[key]])
        assert np.linalg.norm(got - want) <= 1e-3 * np.linalg.norm(want), key


@pytest.mark.parametrize("name", slow_unless_quick(cases.TRAINED))
def test_ten_steps_have_pefts_losses(name, tmp_path):
    options = Options(
        rank=cases.RANK,
        alpha=cases.ALPHA,
        epochs=cases.N_STEPS,
        batch_size=cases.BATCH_SIZE,
        learning_rate=cases.LEARNING_RATE,
        weight_decay=cases.WEIGHT_DECAY,
        max_grad_norm=cases.MAX_GRAD_NORM,
        seed=0,
    )

    def lessons(step):
        return [[Example(*row)] for row in cases.batch(step)]

    plan = Plan(lessons(0), [], options)
    plan.batch = lessons  # in the recorded order
    loop = Loop(random_adapter(gg.load(cases.checkpoint(name, tmp_path))), plan, None)
    for _ in range(10):
        loop.step()
    recorded = cases.recorded(name)
    assert max(recorded["norms"]) > cases.MAX_GRAD_NORM  # so clipping takes part
    np.testing.assert_allclose(loop.state.losses, recorded["steps"], rtol=2e-6)

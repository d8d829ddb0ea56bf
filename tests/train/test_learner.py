"""Padding a row, and computing its products again, change neither its loss nor its gradient."""

import numpy as np
import pytest

from pyggml.train.adapter import Adapter
from pyggml.train.learner import MAX_SIZES, Learner, sizes_for
from tests.runtime.reference import EXACT, log_softmax, model, random_tokens

IDS = random_tokens(300, 0)
COUNTED = [index > 10 and index % 50 != 0 for index in range(300)]  # more than one chunk of logits


def test_rows_of_any_length_share_a_few_sizes_and_gain_little_padding():
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 2000).astype(int)
    sizes = np.array(sizes_for(lengths.tolist()))
    assert len(sizes) == MAX_SIZES
    assert sizes[np.searchsorted(sizes, lengths)].sum() < 1.25 * lengths.sum()


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5"])
def test_the_loss_is_that_of_the_logits_and_the_gradient_is_the_same_however_it_is_computed(name, monkeypatch):
    adapter = Adapter(model(name), rank=4, alpha=8, seed=0)
    usual = Learner(adapter)
    loss = usual.add_gradients(IDS, COUNTED, 0.5)
    logprobs = log_softmax(model(name).context(**EXACT).decode(IDS[:-1], n_logits=None))
    assert loss == pytest.approx(-logprobs[np.arange(299), IDS[1:]][COUNTED[1:]].sum(), rel=1e-5)

    monkeypatch.setattr("pyggml.train.learner.SAVED_BYTES", 0)
    padded = Learner(adapter, lengths=[400])
    padded.add_gradients(random_tokens(400, 1), [True] * 400, 0)  # which leaves its values in the padding
    assert padded.add_gradients(IDS, COUNTED, 0.5) == pytest.approx(loss, rel=1e-5)
    assert np.sum((padded.gradients - usual.gradients) ** 2) < 1e-7 * np.sum(usual.gradients**2)

"""A pass with no cache gives transformers' logits, whatever is watched."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.effects import overwritten_by
from pyggml.graph.order import depth_first
from pyggml.nn.attention import WEIGHTS
from pyggml.nn.recurrent import STATES
from pyggml.runtime.forward.uncached import uncached_pass
from tests.models import variants

NAMES = [f"{name}-{index}" for name in (WEIGHTS, *STATES) for index in range(8)]


@pytest.mark.parametrize("watched", [[], NAMES], ids=["plain", "watched"])
@pytest.mark.parametrize(
    "name", ["gemma4-moe", "gpt-oss-defaults", "glm-groups", "qwen3.5-uneven", "lfm2-one-tap", "nemotron-h-mixed"]
)
def test_it_gives_the_logits_and_writes_to_no_leaf(name, watched, tmp_path):
    folder, want = variants.checkpoint(tmp_path, name)
    logits, _ = uncached_pass(gg.load(folder).network, gg.tensor(variants.TOKENS), {}, watched)
    np.testing.assert_allclose(logits.numpy(), want, atol=1e-3)
    written = [tensor for node in depth_first([logits], set()) for tensor in overwritten_by(node)]
    assert all((tensor.base or tensor).op != "leaf" for tensor in written)

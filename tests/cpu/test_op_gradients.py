"""Every case of the op table, differentiated, against finite differences of its NumPy reference in float64.

The loss is the result's sum under random weights. Its slope along a random direction of one input must be that
direction's product with the input's gradient. Over a few directions, that estimates the NMSE of the whole gradient.
"""

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph.ops.copies import WRITE_OPS
from pyggml.graph.order import depth_first
from pyggml.graph.storage import Arena
from pyggml.graph.types import FLOATS, INTEGERS
from tests.cpu import op_cases, op_table
from tests.cpu.test_ops import GUARD, laid_out
from tests.graph.test_empty import emptied

pytestmark = pytest.mark.slow

CASES = [case for case in op_table.CASES if any(input.type in FLOATS for input in case.inputs)]
ONE_OF_EACH_OP = list({case.name.split("-")[0]: case for case in reversed(CASES)}.values())

N_DIRECTIONS = 3
STEP = 1e-6
LIMIT = 1e-8  # on the NMSE
LIMIT_AFTER_ROUNDING = {gg.F16: 1e-5, gg.BF16: 1e-3}  # where a rule may read a result that was rounded to this type


def direction_for(rng, values):
    """No step crosses zero, where many ops have a kink. Infinities stay as they are."""
    return rng.standard_normal(values.shape) * np.minimum(np.abs(values) * 1e3, 1) * np.isfinite(values)


def slope(case, values, index, direction, weights):
    """Of the reference's weighted sum."""

    def moved(step):
        return np.ravel(case.expect(*values[:index], values[index] + step * direction, *values[index + 1 :]))

    with np.errstate(invalid="ignore"):
        change = moved(STEP) - moved(-STEP)
    return change[weights != 0] @ weights[weights != 0] / (2 * STEP)


def built(case, drawn, layout):
    operands = [laid_out(stored, input.type, layout)[0] for (stored, _), input in zip(drawn, case.inputs, strict=True)]
    return operands, case.build(gg, *operands)


def limit_for(result):
    computed = [node for node in depth_first([result], set()) if node.op != "leaf" and not node.base]
    return max([LIMIT, *(LIMIT_AFTER_ROUNDING.get(node.type, LIMIT) for node in computed)])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_gradients_equal_finite_differences(case, monkeypatch):
    rounded = op_cases.rounded
    monkeypatch.setattr(op_cases, "rounded", lambda x, type: rounded(x, type) if type in INTEGERS else x)
    rng = np.random.default_rng(0)
    drawn = [input.make(rng) for input in case.inputs]
    values = [values for _, values in drawn]
    is_finite = np.isfinite(np.ravel(case.expect(*values)))
    weights = (rng.standard_normal(is_finite.size) * is_finite).astype(np.float32)
    indices = [index for index, input in enumerate(case.inputs) if input.type in FLOATS]
    directions = {index: [direction_for(rng, values[index]) for _ in range(N_DIRECTIONS)] for index in indices}
    slopes = {index: [slope(case, values, index, each, weights) for each in directions[index]] for index in indices}

    plain = "contiguous" if case.name.startswith(tuple(WRITE_OPS)) else "constant"
    for layout in (plain, "padded" if case.name.startswith("v_in_k") else "permuted"):
        operands, result = built(case, drawn, layout)
        loss = gg.sum(result.cast(gg.F32).reshape(weights.size) * weights)
        gradients = gg.grad(loss, [operands[index] for index in indices])
        arena = Arena()
        graph = gg.Graph(*gradients, _arena=arena).compute(n_threads=1)
        on_one_thread = [graph[gradient] for gradient in gradients]
        arena.memory[:] = GUARD  # the plan must not rely on what its memory held
        graph.compute(n_threads=3)

        for index, gradient, first in zip(indices, gradients, on_one_thread, strict=True):
            assert gradient.ne == operands[index].ne
            np.testing.assert_array_equal(graph[gradient], first, f"input {index} depends on the threads")
            got = np.array([first.ravel() @ direction.ravel() for direction in directions[index]])
            want = np.zeros(N_DIRECTIONS) if result.type in INTEGERS else np.array(slopes[index])
            assert np.square(got - want).sum() <= limit_for(result) * np.square(want).sum(), (index, layout, got, want)


@pytest.mark.parametrize("case", ONE_OF_EACH_OP, ids=lambda case: case.name)
def test_a_result_of_empty_operands_has_gradients(case):
    drawn = [input.make(np.random.default_rng(0)) for input in case.inputs]
    for size in {1, *(n for input in case.inputs for n in input.ne)}:
        operands = list(emptied(case, drawn, size))
        try:
            loss = gg.sum(case.build(gg, *operands).cast(gg.F32))
            float(loss)
        except gg.ShapeError:
            continue
        wanted = [operand for operand in operands if operand.type in FLOATS]
        gradients = gg.grad(loss, wanted)
        graph = gg.Graph(*gradients).compute(n_threads=2)
        assert [graph[gradient].shape for gradient in gradients] == [operand.shape for operand in wanted]

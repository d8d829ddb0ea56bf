"""Random chains of views have the same sizes, strides, offsets and values in pyggml and in the real ggml."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyggml as gg
from tests.cpu.op_cases import Input
from tests.peer.libggml import Context
from tests.peer.test_ops import leaf

pytestmark = [pytest.mark.peer, pytest.mark.slow]


def factors(draw, count, n):
    """`n` sizes whose product is `count`."""
    if n == 1:
        return [count]
    first = draw(st.sampled_from([k for k in range(1, count + 1) if count % k == 0]))
    return [first, *factors(draw, count // first, n - 1)]


def draw_view(draw, t, n):
    """A view inside the base's memory, whose rows may leave gaps or overlap."""
    size, room = t.type.type_size, ((t.base or t).nbytes - t.offset) // t.type.type_size - 1  # in blocks
    offset = draw(st.integers(0, room // 2))
    ne, strides = [draw(st.integers(1, min(9, room - offset + 1)))], []
    room -= offset + ne[0] - 1
    for _ in range(n - 1):
        ne.append(draw(st.integers(1, 4)))
        strides.append(draw(st.integers(0, room // max(ne[-1] - 1, 1))))
        room -= (ne[-1] - 1) * strides[-1]
    return ne[0] * t.type.block_size, *ne[1:], *(stride * size for stride in strides), offset * size


def draw_step(draw, t):
    """The name and arguments of an op that ggml accepts for the tensor."""
    is_plain, n = not t.type.is_quantized, draw(st.integers(1, 4))
    kinds = ["permute", "view"] + ["reshape"] * t.is_contiguous + ["transpose", "cont"] * is_plain
    match draw(st.sampled_from(kinds)):
        case "permute":
            return "permute", draw(
                st.permutations(range(4)) if is_plain else st.permutations([1, 2, 3]).map([0].__add__)
            )
        case "view":
            n = n if t.nb[0] == t.type.type_size else 1
            return f"view_{n}d", draw_view(draw, t, n)
        case "reshape":
            ne = factors(draw, t.nelements // t.type.block_size, n)
            return f"reshape_{n}d", (ne[0] * t.type.block_size, *ne[1:])
        case kind:
            return kind, ()


@settings(max_examples=400)
@given(st.data(), st.sampled_from([gg.F32, gg.F16, gg.I32, gg.Q8_0, gg.Q4_K]), st.integers(1, 7))
def test_view_chain_equals_ggml(data, type, n_steps):
    ne = data.draw(st.tuples(*[st.integers(1, 5)] * 4))
    counting = Input(
        (ne[0] * type.block_size, *ne[1:]), type, lambda _, shape: np.arange(np.prod(shape)).reshape(shape)
    )
    stored, _ = counting.make(np.random.default_rng(0))
    with Context() as ggml:
        ours, theirs = leaf(gg, type, stored), leaf(ggml, type, stored)
        for _ in range(n_steps):
            name, arguments = draw_step(data.draw, ours)
            ours, theirs = getattr(gg, name)(ours, *arguments), getattr(ggml, name)(theirs, *arguments)
            assert (ours.ne, ours.nb, ours.offset) == (theirs.ne, theirs.nb, theirs.pointer.view_offs)
            assert (ours.nbytes, ours.is_contiguous) == (theirs.nbytes, theirs.is_contiguous)
        want = ggml.evaluate(theirs).reshape(ours.shape)
    np.testing.assert_array_equal(ours.numpy(), want)
    np.testing.assert_array_equal(ours.cont().numpy(), want)

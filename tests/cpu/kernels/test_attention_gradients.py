"""What the op table's gradients leave out: windows, hidden cells, tiles' edges, threads and memory."""

import numpy as np
import pytest

import pyggml as gg
from pyggml.cpu.lowering import lower
from pyggml.graph.ops.attention import causal_attention
from pyggml.graph.storage import Arena
from tests.cpu import references as ref

SCALE = 0.3


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def operands(n_tokens, n_head=4, n_head_kv=2, d=40, dv=24):
    """q, k, v, and the gradient of the result."""
    keys = (1, n_head_kv, n_tokens)
    return normal((1, n_head, n_tokens, d), (*keys, d), (*keys, dv), (1, n_tokens, n_head, dv))


def causal_mask(n_tokens, window=None):
    distances = np.arange(n_tokens)[:, None] - np.arange(n_tokens)
    is_seen = (distances >= 0) & (distances < (window or n_tokens))
    return np.where(is_seen, 0, -np.inf).astype(np.float32)[None, None]


def graph_of(attend, arrays, g, arena=None):
    """Its outputs are the result and the gradients."""
    leaves = [gg.tensor(array) for array in arrays]
    result = attend(*leaves)
    return gg.Graph(result, *gg.grad(gg.sum(result * gg.tensor(g)), leaves), _arena=arena)


def computed(attend, arrays, g, n_threads=2):
    graph = graph_of(attend, arrays, g).compute(n_threads=n_threads)
    return [graph[output] for output in graph.outputs]


def assert_matches(got, reference, arrays, g):
    """The result, and the slope along a random direction of each operand."""
    result, *gradients = got
    arrays = [array.astype(np.float64) for array in arrays]
    np.testing.assert_allclose(result.ravel(), reference(*arrays).ravel(), atol=2e-5)
    rng = np.random.default_rng(1)
    for index, gradient in enumerate(gradients):
        step = 1e-6 * rng.standard_normal(arrays[index].shape)
        above = reference(*arrays[:index], arrays[index] + step, *arrays[index + 1 :])
        below = reference(*arrays[:index], arrays[index] - step, *arrays[index + 1 :])
        want = np.sum((above - below) * g) / 2
        assert gradient.ravel() @ step.ravel() == pytest.approx(
            want, abs=1e-10 * (1 + float(np.linalg.norm(gradient)))
        ), index


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize(
    ("n_tokens", "window"),
    [(1, None), (32, None), (33, 1), (70, 2), (97, 32), (97, 33), (131, None), (131, 130), (131, 500), (290, 70)],
)
def test_a_window_is_the_same_as_its_mask(n_tokens, window, softcap):
    *qkv, g = operands(n_tokens)
    arrays = [*qkv, *normal(4)]
    mask = causal_mask(n_tokens, window)

    def attend(q, k, v, sinks):
        return gg.flash_attn_ext_add_sinks(causal_attention(q, k, v, window, SCALE, softcap), sinks)

    def reference(q, k, v, sinks):
        return ref.attention(q, k, v, mask, SCALE, 0.0, softcap, sinks)

    assert_matches(computed(attend, arrays, g), reference, arrays, g)


@pytest.mark.parametrize("n_kv", [45, 1100])
def test_batches_share_keys_and_a_mask_with_spare_rows(n_kv):
    *arrays, g = normal((4, 6, 35, 8), (2, 2, n_kv, 8), (2, 2, n_kv, 5), (2, 3, 40, n_kv), (4, 35, 6, 5))

    def attend(q, k, v, mask):
        return gg.flash_attn_ext(q, k, v, mask, SCALE, 4.0)

    def reference(q, k, v, mask):
        k, v = (np.repeat(x, 2, axis=0) for x in (k, v))
        return ref.attention(q, k, v, mask, SCALE, 4.0)

    assert_matches(computed(attend, arrays, g), reference, arrays, g)


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_what_is_hidden_has_no_effect_and_no_gradient(garbage):
    q, k, v, g = operands(70)
    mask = causal_mask(70)
    mask[..., 5] = -np.inf  # a cell that no token sees
    mask[..., 40, :] = -np.inf  # a token that sees no cell

    def attend(q, k, v, mask):
        return gg.flash_attn_ext(q, k, v, mask, SCALE, 0.0, 3.0)

    clean = computed(attend, [q, k, v, mask], g)
    k[:, :, 5] = v[:, :, 5] = q[:, :, 40] = garbage
    for got, want in zip(computed(attend, [q, k, v, mask], g), clean, strict=True):
        np.testing.assert_array_equal(got, want)
    _, g_q, g_k, g_v, g_mask = clean
    assert not g_q[:, 40].any()
    assert not g_k[:, 5].any()
    assert not g_v[:, 5].any()
    assert not g_mask[np.isinf(mask[0, 0])].any()


@pytest.mark.parametrize("spoilt", range(3))
def test_a_nan_spoils_only_the_tokens_that_see_it(spoilt):
    *arrays, g = operands(70)
    arrays[spoilt][:, :, 69] = np.nan
    _, g_q, _, _ = computed(lambda q, k, v: causal_attention(q, k, v, None, SCALE, 0.0), arrays, g)
    assert np.isfinite(g_q[:, :69]).all()
    assert np.isnan(g_q[:, 69]).all()


@pytest.mark.parametrize(("n_head", "n_head_kv", "window"), [(4, 1, None), (9, 3, 50)])
def test_the_threads_change_no_bit(n_head, n_head_kv, window):
    *arrays, g = operands(300, n_head, n_head_kv)

    def attend(q, k, v):
        return causal_attention(q, k, v, window, SCALE, 0.0)

    alone = computed(attend, arrays, g, n_threads=1)
    for n_threads in (2, 5, 16):
        for got, want in zip(computed(attend, arrays, g, n_threads), alone, strict=True):
            np.testing.assert_array_equal(got, want)


def test_one_kv_head_has_work_for_many_threads():
    *arrays, g = operands(512, n_head=8, n_head_kv=1)
    graph = graph_of(lambda q, k, v: causal_attention(q, k, v, None, SCALE, 0.0), arrays, g)
    steps = lower(graph.nodes, graph.outputs, 64).steps
    for op in ("flash_attn_ext", "flash_attn_ext_back"):
        assert max(step.n_tasks for step in steps if step.node.op == op) >= 128


@pytest.mark.parametrize("window", [None, 100])
def test_memory_is_linear_in_the_tokens(window):
    def arena_size(n_tokens):
        *arrays, g = operands(n_tokens, n_head=1, n_head_kv=1, d=2, dv=2)
        arena = Arena()
        graph_of(lambda q, k, v: causal_attention(q, k, v, window, SCALE, 0.0), arrays, g, arena).compute(n_threads=1)
        return arena.memory.size

    assert arena_size(4096) - arena_size(2048) < 2048 * 200


def test_no_cells_give_no_gradient():
    q, k, v, g = normal((1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8), (1, 3, 2, 8))
    _, g_q, _, _ = computed(gg.flash_attn_ext, [q, k, v], g)
    assert not g_q.any()

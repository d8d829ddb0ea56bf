"""Where ggml would abort or leave its buffers, there is an exception that names the cause."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyggml as gg
from pyggml import F16, F32, I32, I64, Q4_K, Q8_0


def a(*ne, type=F32):
    return gg.new_tensor(type, *ne, name="left")


def b(*ne, type=F32):
    return gg.new_tensor(type, *ne, name="right")


@pytest.mark.parametrize(
    "op", ["add", "sub", "mul", "div", "mul_mat", "concat", "cpy", "swiglu_split", "swiglu_oai", "soft_max_ext"]
)
def test_a_mismatch_names_the_op_and_both_operands(op):
    with pytest.raises(gg.ShapeError, match=rf"^{op[:6]}.*'left' F32 \[64, 3\] and 'right' F16 \[48, 5\]") as caught:
        getattr(gg, op)(a(64, 3), b(48, 5, type=F16))
    assert isinstance(caught.value, ValueError)


def test_an_unnamed_operand_is_known_by_its_op():
    with pytest.raises(gg.ShapeError, match=r"\(relu\) F32 \[4\]"):
        gg.mul_mat(gg.relu(a(4)), b(5))


REFUSED = {
    "none negative, not [4, -1]": lambda: a(4, -1),
    "none negative, not [-2, -2]": lambda: a(4).reshape(-2, -2),
    "none negative, not [-1]": lambda: a(4).view_1d(-1),
    "none negative, not [-4, 1, 1, 1]": lambda: gg.repeat_4d(a(4), -4),
    "none negative, not [1, -1, 1, 1]": lambda: gg.custom_4d(F32, 1, -1, 1, 1, [], np.zeros),
    "one to four sizes": lambda: a(1, 2, 3, 4, 5),
    "padding [0, -1, 0, 0] must not be negative": lambda: gg.pad(a(4, 4), 0, -1),
    "past the limit": lambda: a(2**32, 2**32),
    "[0, 4294967296, 4294967296] is past the limit": lambda: a(0, 2**32, 2**32),
    "mul_mat: a result of": lambda: gg.mul_mat(*[a(1).view_2d(1, 2**40, 0)] * 2),
    "no multiple of Q8_0's block of 32": lambda: a(33, type=Q8_0),
    "type 'f8' is not supported": lambda: a(4, type="f8"),
    "covers bytes 4 to 20, outside the 16 bytes of 'left' F32 [4]": lambda: a(4).view_1d(4, 4),
    "covers bytes 0 to 52, outside the 48 bytes": lambda: a(4, 3).view_2d(3, 3, 20),
    "covers bytes 12 to 20, outside the 16 bytes": lambda: a(4).view_1d(2, 8).view_1d(2, 4),
    "outside the 16 bytes of (relu)": lambda: gg.relu(a(4)).view_1d(5),
    "offset -4": lambda: a(4).view_1d(1, -4),
    "strides [4, -16": lambda: a(4, 3).view_2d(4, 2, -16, 32),
    "must be byte counts": lambda: a(4).view_2d(4, 1, 2**64),
    "whole blocks of 34 bytes": lambda: a(64, type=Q8_0).view_1d(32, 32),
    "a view's rows have no gaps": lambda: a(4, 3).transpose().view_2d(3, 2, 4),
    "[5, 2] has 10 elements, not 12": lambda: a(4, 3).reshape(5, 2),
    "call cont first": lambda: a(4, 3).transpose().reshape(12),
    "in some order, not [0, 0, 2, 3]": lambda: a(4, 3).permute(0, 0),
    "dimension 0 of a block format cannot move": lambda: a(32, 3, type=Q8_0).transpose(),
    "MXFP4 can only be read": lambda: a(256).cast(gg.MXFP4),
    "Q4_K is made only by cast": lambda: gg.cpy(a(256), gg.new_tensor(Q4_K, 256)),
    "rows must be a multiple of Q8_0's block": lambda: a(48).cast(Q8_0),
    "the type must be one of F32, F16, BF16": lambda: gg.exp(a(4, type=I32)),
    "the type must be one of I32, I64": lambda: gg.get_rows(a(4, 3), b(2)),
    "need indices [r, p, q]": lambda: gg.get_rows(a(4, 3), b(2, 2, type=I32)),
    "needs rows [n, r, p, q] and indices [r]": lambda: gg.set_rows(a(4, 3), b(4, 2), b(3, type=I64)),
    "ids [n_used, n_tokens]": lambda: gg.mul_mat_id(a(4, 3, 2), b(4, 1, 5), b(2, 4, type=I32)),
    "must divide the second's": lambda: gg.mul_mat(a(4, 3, 2), b(4, 3, 3)),
    "need positions [n_tokens]": lambda: gg.rope(a(8, 2, 3), b(2, type=I32)),
    "at most ne[0], but is 10": lambda: gg.rope(a(8), b(1, type=I32), 10),
    "4 frequency factors": lambda: gg.rope_ext(a(8), b(1, type=I32), b(3)),
    "the mask must be [5, 3 or more]": lambda: gg.flash_attn_ext(a(8, 3), b(8, 5), b(8, 5), b(5, 2)),
    "n_head_kv divides n_head": lambda: gg.flash_attn_ext(a(8, 3), b(8, 5), b(8, 4)),
    "max_bias scales the mask": lambda: gg.soft_max_ext(a(4), None, 1.0, 8.0),
    "one sink for each head": lambda: gg.soft_max_add_sinks(gg.soft_max(a(4, 1, 3)), b(2)),
    "cannot pick 5": lambda: gg.top_k(a(4), 5),
    "cannot pick -1": lambda: gg.top_k(a(4), -1),
    "cannot pick 1": lambda: gg.argmax(a(0, 2)),
    "an even length": lambda: gg.swiglu(a(5)),
    "dim must be 0 to 3": lambda: gg.concat(a(4), b(4), -1),
    "eps must not be negative": lambda: gg.rms_norm(a(4), float("nan")),
    "never lead from 0 to 1": lambda: gg.arange(0, 1, 0),
    "no type for float64": lambda: gg.tensor(np.zeros(3)),
    "no type for >f4": lambda: gg.tensor(np.zeros(3, ">f4")),
    "negative stride": lambda: gg.tensor(np.zeros(3, np.float32)[::-1]),
    "shape (3, 4) does not fit 'left' F32 [3, 4]": lambda: a(3, 4).set(np.zeros((3, 4))),
    "out of range for 'left' I32": lambda: a(1, type=I32).set([2**31]),
    "5 to 4294967297 are out of range for I32": lambda: gg.tensor([np.array([2**32 + 1, 5])]),
    "-2147483649 are out of range for I32": lambda: gg.tensor(np.int64(-(2**31) - 1)),
    "9223372036854775808 are out of range for I32": lambda: gg.tensor([2**63]),
    "returned integers that are out of range": lambda: gg.map_custom1(a(1, type=I32), lambda _: [2**32]).numpy(),
    "needs values [length, n_in, batch]": lambda: gg.conv_1d(a(3, 2, 4), b(9, 3)),
    "needs values [width, height, channels, batch]": lambda: gg.conv_2d_dw(a(3, 3, 1, 4), b(9, 9, 3)),
    "the kernel spans 5, more than 2 values": lambda: gg.conv_1d(a(3), b(2), 2, 1, 2),
    "unlike Window(size=3, stride=0": lambda: gg.conv_2d(a(3, 3), b(9, 9), 1, 0),
    "padding=4611686018427387904": lambda: gg.im2col(a(3), b(9), 1, 1, 2**62),
    "the padding leaves nothing": lambda: gg.conv_transpose_1d(a(3), b(2), 1, 2),
    "a window of 5 is more than 4 values": lambda: gg.pool_1d(a(4), gg.OP_POOL_MAX, 5, 2),
    "padding=-1": lambda: gg.pool_2d(a(4, 4), gg.OP_POOL_AVG, 2, 2, 2, 2, np.nan),
    "is not bilinear": lambda: gg.upscale(a(4), 2, gg.SCALE_MODE_BICUBIC | gg.SCALE_FLAG_ANTIALIAS),
    "n_groups must be positive": lambda: gg.group_norm(a(4), 0),
    "one less than a row": lambda: gg.pad_reflect_1d(a(4), 4, 0),
    "need positions [4 * n_tokens]": lambda: gg.rope_multi(a(8), b(1, type=I32), None, 8, [1] * 4),
    "biases [n, n_expert]": lambda: gg.add_id(a(4, 2, 3), b(5, 7), b(2, 3, type=I32)),
    "the states must be [12, n_slots]": lambda: gg.causal_conv(a(4), b(4, 4), b(16), *[b(1, type=I32)] * 2),
    "a slot or -1 for each token": lambda: gg.causal_conv(a(4, 2), b(4, 4), b(12), *[b(1, type=I32)] * 2),
    "n_groups divides n_head": lambda: gg.selective_scan(
        a(4, 3), a(3), a(1, 3), b(4, 2), b(4, 2), b(48), *[b(1, type=I32)] * 2
    ),
    "n_k divides n_v": lambda: gg.delta_rule(a(4, 2), a(4, 2), b(4, 3), b(3), b(3), b(48), *[b(1, type=I32)] * 2),
    "float64 does not fit": lambda: a(1, type=I32).set([0.5]),
    "has no memory of its own": lambda: gg.relu(a(1)).set([1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_operands_that_do_not_fit_are_refused_when_the_op_is_called(message):
    with pytest.raises(gg.ShapeError) as caught:
        REFUSED[message]()
    assert message in str(caught.value)


@pytest.mark.parametrize("call", [gg.relu, gg.cont, gg.Graph, lambda x: gg.map_custom1(x, np.exp)])
def test_an_array_in_place_of_a_tensor_is_pointed_to_the_way_out(call):
    with pytest.raises(TypeError, match=r"wrap an array with pyggml\.tensor"):
        call(np.zeros(3, np.float32))


@given(st.lists(st.integers(0, 4), min_size=4, max_size=4), st.lists(st.integers(0, 12), min_size=4, max_size=4))
def test_a_view_is_refused_exactly_when_an_element_lies_outside(ne, steps):
    *strides, offset = steps
    places = np.array([offset + i0 + np.dot(rest, strides) for i0, *rest in np.ndindex(*ne)], int)
    base = gg.tensor(np.arange(40, dtype=np.float32))
    if (places < 40).all():
        view = base.view_4d(*ne, *(4 * step for step in steps))
        assert view.cont().numpy().reshape(ne[::-1]).T.ravel().tolist() == places.tolist()
    else:
        with pytest.raises(gg.ShapeError, match="outside the 160 bytes"):
            base.view_4d(*ne, *(4 * step for step in steps))


@pytest.mark.parametrize(
    ("dtype", "index"), [("i4", 3), ("i4", -1), ("i4", 2**31 - 1), ("i8", 2**32), ("i8", -(2**63))]
)
def test_a_row_index_out_of_range_raises_and_writes_nothing(dtype, index):
    rows, indices = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([0, index], dtype)
    table, chosen = gg.tensor(rows), gg.tensor(indices, name="chosen")
    read, written = gg.get_rows(table, chosen), gg.set_rows(table, b(2, 2), chosen)
    graphs = {"get_rows": gg.Graph(read), "set_rows": gg.Graph(written)}
    for op, graph in graphs.items():
        with pytest.raises(gg.ShapeError, match=f"{op}: 'chosen' .* holds {index}, which is not from 0 to 2"):
            graph.compute(n_threads=2)
        with pytest.raises(gg.Error, match="has no result"):
            graph[graph.outputs[0]]
    indices[1] = 2
    assert graphs["get_rows"].compute(n_threads=2)[read].tolist() == [[0, 1], [4, 5]]
    assert graphs["set_rows"].compute(n_threads=2)[written].tolist() == [[0, 0], [2, 3], [0, 0]]


def test_an_index_that_the_graph_computes_is_checked_too():
    ids = gg.tensor([[1.0, np.inf]]).cast(I32)
    with pytest.raises(gg.ShapeError, match=r"mul_mat_id: .* holds 2147483647, which is not from 0 to 1"):
        gg.mul_mat_id(a(4, 3, 2), b(4), ids).numpy()


@pytest.mark.parametrize("length", [5, 100, 3000])
def test_rankings_of_nan_are_still_indices_into_the_row(length):
    values = np.where(np.random.default_rng(0).random((3, length)) < [[0.5], [1], [0]], np.nan, -np.inf)
    x = gg.tensor(values.astype(np.float32))
    assert (np.sort(gg.argsort(x).numpy()) == np.arange(length)).all()
    for ranking in (gg.top_k(x, 4).numpy(), gg.argmax(x).numpy()[:, None]):
        assert all(len(set(row) & set(range(length))) == len(row) for row in ranking.tolist())


def test_a_result_beyond_memory_raises_and_leaves_the_graph_usable():
    x = gg.tensor([1.0])
    with pytest.raises(MemoryError):
        a(2**44)
    with pytest.raises(MemoryError):
        gg.Graph(gg.sum(gg.repeat_4d(x, 2**11, 2**11, 2**11, 2**11))).compute()
    assert (x + x).numpy().tolist() == [2]


@pytest.mark.parametrize("field", ["type", "ne", "nb", "offset", "base", "op", "src", "params"])
def test_a_tensors_layout_cannot_be_assigned(field):
    with pytest.raises(AttributeError, match="make a view"):
        setattr(a(4), field, getattr(b(400), field))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_tensor_is_not_duplicated_with_the_address_of_the_original(duplicate):
    with pytest.raises(TypeError, match=r"numpy\(\)"):
        duplicate(a(4))


@pytest.mark.parametrize("n_threads", [0, -1, 10**6])
def test_a_senseless_thread_count_is_refused(n_threads):
    with pytest.raises(ValueError, match="n_threads must be 1 to 1024"):
        gg.Graph(a(4)).compute(n_threads=n_threads)


def test_sinks_cannot_make_a_cycle():
    weights = gg.soft_max(a(4))
    with pytest.raises(gg.ShapeError, match="not computed from the result"):
        gg.soft_max_add_sinks(weights, gg.sum(weights))


def test_sinks_cannot_be_added_behind_the_back_of_a_graph():
    weights = gg.soft_max(a(4))
    graph = gg.Graph(weights)
    with pytest.raises(gg.ShapeError, match="before the node joins a graph"):
        gg.soft_max_add_sinks(weights, b(1))
    assert graph.compute()[weights].tolist() == [0.25] * 4
    del graph
    gg.soft_max_add_sinks(weights, b(1))
    assert weights.numpy().tolist() == pytest.approx([0.2] * 4)


def test_a_tensor_cannot_be_put_together_by_hand():
    with pytest.raises(TypeError, match=r"pyggml\.tensor"):
        gg.Tensor(np.ones(3))
    large = gg.new_tensor(gg.F32, 1000)
    for tensor in (large, large + 1):
        with pytest.raises(AttributeError):
            tensor.storage = gg.new_tensor(gg.F32, 1).storage


@pytest.mark.parametrize("call", [gg.tensor, gg.new_tensor(gg.F32, 2).__add__, lambda v: gg.quantize(v, gg.F16)])
def test_none_does_not_become_nan(call):
    with pytest.raises(TypeError, match="not None"):
        call(None)


def test_rope_refuses_empty_frequency_factors():
    with pytest.raises(gg.ShapeError, match="4 frequency factors"):
        gg.rope_ext(gg.new_tensor(gg.F32, 8), gg.tensor([1]), gg.new_tensor(gg.F32, 4, 0))

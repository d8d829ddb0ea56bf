import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pyggml as gg

GRID = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@settings(max_examples=300)
@given(st.data(), st.sampled_from([GRID, GRID[1].T, GRID[0, 1], GRID.ravel()]))
@pytest.mark.slow
def test_an_index_gives_what_numpy_gives(data, array):
    view = gg.tensor(array)
    for _ in range(2):
        key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True, max_dims=4))
        array = np.atleast_1d(array[key])
        if any(stride < 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)):
            break
        if not array.size:
            key = tuple(slice(0) if isinstance(i, slice) else i for i in (key if isinstance(key, tuple) else (key,)))
            assert view[key].nelements == view[key].numpy().size == 0
            break
        view = view[key]
        assert view.ne == (*array.shape[::-1], 1, 1, 1)[:4]
        array = array.reshape(view.shape)
        np.testing.assert_array_equal(view.numpy(), array)
        np.testing.assert_array_equal((view * 2).numpy(), array * 2)


@pytest.mark.parametrize("key", [np.s_[-1, 2], np.s_[0, :], np.s_[:, 1:], np.s_[0, ..., ::2], np.s_[1:, :]])
def test_a_full_index_reaches_the_outer_size_of_one_row(key):
    row = np.arange(5, dtype=np.float32).reshape(1, 5)
    np.testing.assert_array_equal(gg.tensor(row)[key].numpy().ravel(), row[key].ravel())


def test_a_slice_is_a_view_that_can_be_written():
    array = np.zeros((3, 4), np.float32)
    t = gg.tensor(array)
    t[1].set(1)
    gg.cpy(gg.tensor([7.0, 8.0, 9.0]), t[:, -1]).numpy()
    assert array.tolist() == [[0, 0, 0, 7], [1, 1, 1, 8], [0, 0, 0, 9]]
    assert [row.numpy().sum() for row in t + 1] == [11, 15, 13]


def test_a_block_format_is_cut_between_blocks():
    weights = gg.quantize(np.random.default_rng(0).standard_normal((5, 96)), gg.Q8_0)
    np.testing.assert_array_equal(weights[1::2, 32:].numpy(), weights.numpy()[1::2, 32:])
    np.testing.assert_array_equal(weights[3].numpy(), weights.numpy()[3])
    for key in (np.s_[:, 16:48], np.s_[:, :40], np.s_[:, 0], np.s_[:, ::3], np.s_[..., None]):
        with pytest.raises(gg.ShapeError, match="whole blocks of 32"):
            weights[key]


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (2, IndexError, "2 is outside a dimension of 2"),
        (np.s_[..., -6], gg.ShapeError, "-6 is outside a dimension of 5"),
        (np.s_[0, 0, 0, 0, 0], IndexError, "too many indices"),
        (np.s_[..., 0, ...], IndexError, "only once"),
        (np.s_[::-1], gg.ShapeError, "cannot step backwards"),
        (np.s_[::0], ValueError, "step cannot be zero"),
        (None, gg.ShapeError, "5 dimensions"),
        *((key, TypeError, "get_rows") for key in ([0], np.array([0]), True, 1.0, gg.tensor([0]))),
    ],
)
def test_an_index_that_no_view_can_follow_is_refused(key, error, message):
    with pytest.raises(error, match=message):
        gg.tensor(GRID)[key]

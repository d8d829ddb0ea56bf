"""The lists of visible cells where a window stands in for the mask.

A band then sees a run of cells, and a bias depends only on how far the cell is from the token. So all bands share one
list of every cell, and one table of biases.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pyggml.cpu.arguments import at, at_most
from pyggml.cpu.kernels.attention.parts import Attention
from pyggml.cpu.kernels.attention.visible import CELLS, HEADER, Banding, Lists
from pyggml.cpu.kernels.copies import alias
from pyggml.cpu.plan import Plan, table
from pyggml.cpu.simd import inline, maximum, select


class Seen(NamedTuple):
    """A band's list."""

    cells: int  # its address
    biases: int  # and that of its biases
    n_cells: int
    n_plain: int


def window_lists(plan: Plan, n_tokens: int, window: int, banding: Banding) -> Lists:
    """The biases are `[banding.biases, n_cells, 2]`: for a whole band, and for the last, which may be shorter."""
    n_bands = -(-n_tokens // banding.tokens)
    header = np.zeros(HEADER // 4)
    every_cell = np.minimum(np.arange(n_tokens + CELLS), n_tokens - 1)
    cells = table(np.concatenate([header, every_cell]).astype(np.int32))

    reach = window - 1 if window < n_tokens else 0  # how many cells before a band have biases
    places = np.arange(-reach, banding.tokens + CELLS)  # of the cells, from the band's first token
    band_lengths = np.array([banding.tokens, n_tokens - (n_bands - 1) * banding.tokens])
    tokens = np.arange(banding.biases) % band_lengths[:, None]
    distances = tokens[:, None, :] - places[:, None]
    is_seen = (distances >= 0) & (distances < window)
    biases = table(np.where(is_seen, np.float32(0), np.float32(-np.inf)))
    return Lists(alias(cells, (cells.ne[0], n_bands, 1, 1), (4, 0, 0, 0)), biases, banding)


@inline
def seen_in_window(a: Attention, band: int) -> Seen:
    n_tokens = a.q.ne[1]
    first_token = band * a.band
    end = at_most(first_token + a.band, n_tokens)
    first_cell: Any = maximum(first_token - a.window + 1, 0)
    slides = a.window < n_tokens
    reach: Any = select(slides, a.window - 1, 0)
    is_last: Any = select(end < n_tokens, 0, 1)
    n_plain: Any = select(slides, 0, first_token)
    return Seen(
        cells=at(a.cells) + 4 * first_cell,
        biases=at(a.biases, first_cell - first_token + reach, is_last),
        n_cells=(end - first_cell + CELLS - 1) // CELLS * CELLS,
        n_plain=n_plain,
    )

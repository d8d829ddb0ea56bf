"""How fast each pair of a rotation turns. Both rope's kernel and its backward rule go by this."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.graph.ops.attention import ROPE_TYPE_IMROPE, ROPE_TYPE_VISION, Rotation


class Speeds(NamedTuple):
    """A pair turns by its frequency times one of the token's positions, and is multiplied by the magnitude."""

    kinds: NDArray[Any]  # for each pair, which position
    frequencies: NDArray[np.float64]
    magnitude: float


def _sections(rotation: Rotation) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each pair, which of a token's positions turns it, and its place in the series of frequencies."""
    pairs = np.arange(rotation.n_pairs)
    sections = np.array(rotation.sections or (rotation.n_pairs,))
    places = pairs % sections.sum()
    ends = sections.cumsum()
    if rotation.mode == ROPE_TYPE_IMROPE:
        return np.where(places < 3 * sections[places % 3], places % 3, 3), pairs
    kinds = ends.searchsorted(places, "right")
    if rotation.mode == ROPE_TYPE_VISION:
        starts = ends - sections
        return kinds, places - starts[kinds]
    return kinds, pairs


def _unscaled_shares(rotation: Rotation) -> NDArray[np.float64]:
    """YaRN: pairs that turn `beta_fast` times in the original context keep their speed, and a ramp follows."""

    def pair_with(n_turns: float) -> float:
        return rotation.n_dims * math.log(rotation.n_ctx_orig / (n_turns * 2 * math.pi), rotation.freq_base) / 2

    fast = pair_with(rotation.beta_fast)
    slow = pair_with(rotation.beta_slow)
    if rotation.truncate:
        fast = math.floor(fast)
        slow = math.ceil(slow)
    low = max(0, fast)
    high = min(rotation.n_dims - 1, slow)
    ramp: NDArray[np.float64] = np.clip((np.arange(rotation.n_pairs) - low) / max(0.001, high - low), 0, 1)
    return rotation.ext_factor * (1 - ramp)


def speeds_of(rotation: Rotation) -> Speeds:
    """Without any frequency factors."""
    kinds, powers = _sections(rotation)
    unscaled = np.zeros(rotation.n_pairs)
    magnitude = rotation.attn_factor
    if rotation.ext_factor:
        unscaled += _unscaled_shares(rotation)
        magnitude *= 1 + 0.1 * math.log(1 / rotation.freq_scale)
    scales = rotation.freq_scale * (1 - unscaled) + unscaled
    frequencies = rotation.freq_base ** (-2.0 * powers / rotation.n_dims) * scales
    return Speeds(kinds, rotation.direction * frequencies, magnitude)

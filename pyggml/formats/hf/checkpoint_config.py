"""The parts of a checkpoint's JSON files that mean the same in every family: rope's scaling, and sampling defaults."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.formats.settings import Settings

Keys = dict[str, Any]  # GGUF keys without the architecture's prefix


def rope_settings(config: Settings) -> Settings:
    """`rope_parameters`, or the older `rope_theta` with `rope_scaling`, in the one spelling."""
    new = config.section("rope_parameters")
    if "full_attention" in new:
        new = new.section("full_attention")
    old = config.section("rope_scaling")  # people add this one by hand, so it wins
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    values = {key: config.values.get(key) for key in outer} | {**new.values, **old.values}
    kinds = (given.values.get(key) for given in (old, new) for key in ("rope_type", "type"))
    values["rope_type"] = next(filter(None, kinds), "default")
    return Settings(values, config.origin)


def rope_keys(rope: Settings, context_length: int) -> Keys:
    """The base, and linear or YaRN scaling."""
    kind = rope.values["rope_type"]
    keys: Keys = {"rope.freq_base": rope.positive("rope_theta")}
    if kind == "linear":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
    if kind != "yarn":
        return keys
    rope.require("extrapolation_factor", 1)
    trained = rope.size("original_max_position_embeddings", context_length)
    factor = rope.positive("factor", context_length / trained)
    keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor, "rope.scaling.original_context_length": trained}
    keys |= {f"rope.scaling.yarn_{key}": rope.positive(key) for key in ("beta_fast", "beta_slow") if key in rope}
    if not rope.get("truncate", bool, True):
        keys["rope.scaling.yarn_truncate"] = False

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    # A config's factor replaces YaRN's own magnitude, whereas GGUF's key multiplies it.
    mscale = rope.get("mscale", float, 0.0)
    all_dim = rope.get("mscale_all_dim", float, 0.0)
    if "attention_factor" in rope or (mscale and all_dim):
        stated = rope.positive("attention_factor", magnitude(mscale) / magnitude(all_dim))
        keys["rope.scaling.attn_factor"] = stated / magnitude(1)
    return keys


def llama3_frequency_factors(rope: Settings, n_dims: int) -> NDArray[np.float32]:
    """What "llama3" scaling divides each frequency by: 1 for short waves, `factor` for long, and a blend between."""
    low = rope.positive("low_freq_factor")
    high = rope.positive("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor should be above low_freq_factor")
    wavelengths = 2 * math.pi * rope.positive("rope_theta") ** (np.arange(0, n_dims, 2) / n_dims)
    n_waves = rope.size("original_max_position_embeddings") / wavelengths  # in the length that was trained
    kept = np.clip((n_waves - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.positive("factor")), np.float32)


def proportional_factors(rope: Settings, n_dims: int) -> NDArray[np.float32]:
    """Proportional rope turns only the first pairs of a head. In GGUF, the others' frequencies are divided away."""
    divisors = np.ones(n_dims // 2, np.float32)
    if rope.values["rope_type"] == "proportional":
        divisors *= rope.positive("factor", 1.0)
        n_turned = int(rope.get("partial_rotary_factor", float, 1.0) * len(divisors))
        divisors[n_turned:] = 1e30
    return divisors


def sampling_defaults(generation: Settings) -> Keys:
    """GGUF's metadata for a generation_config.json."""
    names = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
    keys: Keys = {key: generation.get(name, float) for name, key in names.items() if name in generation}
    if "top_k" in generation:
        keys["top_k"] = 0 if generation.values["top_k"] == -1 else generation.get("top_k", int)  # both mean no limit
    if not generation.get("do_sample", bool, True):
        keys["temp"] = 0.0
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    if suppressed := generation.get("suppress_tokens", list, []):
        if not all(type(id) is int and 0 <= id < 2**31 for id in suppressed):
            raise generation.error("suppress_tokens should hold token ids")
        metadata["tokenizer.ggml.suppress_tokens"] = suppressed
    return metadata

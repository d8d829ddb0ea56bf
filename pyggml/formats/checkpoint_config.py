"""Translate a checkpoint's config.json into GGUF metadata, and refuse settings that pyggml does not implement."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.formats.settings import Settings

Keys = dict[str, Any]  # GGUF keys without the architecture's prefix

_SOFTMAX, _SIGMOID = 1, 2  # GGUF's numbers for an expert gating function


def _llama(config: Settings) -> Keys:
    return {"vocab_size": config.size("vocab_size"), "rope.dimension_count": head_size(config)}


def _mistral(config: Settings) -> Keys:
    keys = _llama(config)
    if 0 < (window := config.get("sliding_window", int, 0)) < config.size("max_position_embeddings"):
        keys["attention.sliding_window"] = window
        if any(kind != "sliding_attention" for kind in config.get("layer_types", list, [])):
            config.require("layer_types")
    return keys


def _qwen(config: Settings) -> Keys:
    config.require("dual_chunk_attention_config")
    if config.get("max_window_layers", int, 28) < config.size("num_hidden_layers"):
        config.require("use_sliding_window", False)
    if any(kind != "full_attention" for kind in config.get("layer_types", list, [])):
        config.require("layer_types")
    return {}


def _gemma(config: Settings, period: int) -> Keys:
    """One layer in each `period` sees everything, and the others have a window."""
    keys: Keys = {
        "attention.sliding_window": config.size("sliding_window"),
        "attention.scale": config.size("query_pre_attn_scalar") ** -0.5,
    }
    if kinds := config.get("layer_types", list, []):
        known = all(kind in ("sliding_attention", "full_attention") for kind in kinds)
        if not known or len(kinds) != config.size("num_hidden_layers"):
            raise config.error("layer_types should hold sliding_attention or full_attention for each layer")
        windowed = [kind == "sliding_attention" for kind in kinds]
        if windowed != [(i + 1) % period != 0 for i in range(len(kinds))]:
            keys["attention.sliding_window_pattern"] = windowed
    elif (stated := config.size("sliding_window_pattern", period)) != period:
        keys["attention.sliding_window_pattern"] = stated
    return keys


def _gemma2(config: Settings) -> Keys:
    caps = {name: config.get(name, float, 0.0) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    return _gemma(config, period=2) | caps


def _gemma3(config: Settings) -> Keys:
    config.require("attn_logit_softcapping")
    local = config.section("rope_parameters").section("sliding_attention")
    local.require("rope_type", "default")
    keys = _gemma(config, period=6)
    keys["rope.freq_base_swa"] = local.get("rope_theta", float, config.get("rope_local_base_freq", float, 1e4))
    if cap := config.get("final_logit_softcapping", float, 0.0):
        keys["final_logit_softcapping"] = cap
    return keys


def _deepseek(config: Settings) -> Keys:
    config.require("rope_interleave", True)
    config.require("moe_layer_freq", 1)
    rank, n_rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    keys: Keys = {
        "vocab_size": config.size("vocab_size"),
        "attention.head_count_kv": 1,  # all heads attend to the one latent
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + n_rope,
        "attention.value_length": rank,
        "attention.key_length_mla": config.size("qk_nope_head_dim") + n_rope,
        "attention.value_length_mla": config.size("v_head_dim"),
        "rope.dimension_count": n_rope,
        "leading_dense_block_count": config.get("first_k_dense_replace", int),
        "expert_count": config.size("n_routed_experts"),
        "expert_used_count": config.size("num_experts_per_tok"),
        "expert_shared_count": config.get("n_shared_experts", int, 0),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_weights_scale": config.get("routed_scaling_factor", float),
        "expert_group_count": config.size("n_group", 1),
        "expert_group_used_count": config.size("topk_group", 1),
    }
    if "q_lora_rank" in config:
        keys["attention.q_lora_rank"] = config.size("q_lora_rank")
    if config.get("norm_topk_prob", bool, False):
        keys["expert_weights_norm"] = True
    if (rope := rope_settings(config)).values["rope_type"] == "yarn":
        rope.require("attention_factor")
        magnitude = rope.get("mscale_all_dim", float)
        if not magnitude or rope.get("mscale", float, 1.0) != magnitude:
            raise rope.error("YaRN is supported only with mscale equal to mscale_all_dim")
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * magnitude
    return keys


def _deepseek_v2(config: Settings) -> Keys:
    config.require("scoring_func", "softmax")
    config.require("topk_method", "greedy", "group_limited_greedy")
    keys = _deepseek(config) | {"expert_gating_func": _SOFTMAX}
    if config.get("topk_method", str, "greedy") == "greedy":
        keys |= {"expert_group_count": 1, "expert_group_used_count": 1}
    return keys


def _deepseek_v3(config: Settings) -> Keys:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return _deepseek(config) | {"expert_gating_func": _SIGMOID}


@dataclass(frozen=True)
class Family:
    """A `model_type`: its GGUF architecture, its own keys, and transformers' values for what a config leaves out."""

    architecture: str
    keys: Callable[[Settings], Keys]
    defaults: dict[str, Any]


_LLAMA: Keys = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
}  # fmt: skip
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
}  # fmt: skip
_QWEN = _LLAMA | {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
}  # fmt: skip
_GEMMA = _LLAMA | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
    "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA2 = _GEMMA | {
    "vocab_size": 256000, "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
}  # fmt: skip
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}
_DEEPSEEK_V2 = _LLAMA | {
    "vocab_size": 102400, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2,
    "moe_intermediate_size": 1407, "routed_scaling_factor": 1,
}  # fmt: skip
_DEEPSEEK_V3 = _DEEPSEEK_V2 | {
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "max_position_embeddings": 4096, "first_k_dense_replace": 3, "n_routed_experts": 256,
    "n_shared_experts": 1, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
    "num_experts_per_tok": 8, "norm_topk_prob": True,
}  # fmt: skip

FAMILIES = {
    "llama": Family("llama", _llama, _LLAMA),
    "mistral": Family("llama", _mistral, _MISTRAL),
    "qwen2": Family("qwen2", _qwen, _QWEN),
    "qwen3": Family("qwen3", _qwen, _QWEN | {"head_dim": 128}),
    "gemma2": Family("gemma2", _gemma2, _GEMMA2),
    "gemma3": Family("gemma3", _gemma3, _GEMMA3),
    "gemma3_text": Family("gemma3", _gemma3, _GEMMA3),
    "deepseek_v2": Family("deepseek2", _deepseek_v2, _DEEPSEEK_V2),
    "deepseek_v3": Family("deepseek2", _deepseek_v3, _DEEPSEEK_V3),
}


def complete(config: Settings) -> tuple[Family, Settings]:
    """The checkpoint's family, and its text model's settings with the defaults filled in."""
    model_type = config.get("model_type", str)
    if (family := FAMILIES.get(model_type)) is None:
        raise config.error(f"model_type {model_type!r:.60} is not supported; these are: {', '.join(FAMILIES)}")
    return family, Settings({**family.defaults, **config.values, **config.section("text_config").values}, config.origin)


def translate(family: Family, config: Settings) -> Keys:
    """GGUF metadata for completed settings."""
    if "quantization_config" in config:
        raise config.error("quantization_config is not supported; use the unquantized checkpoint or a GGUF file")
    if family.architecture.startswith("gemma"):
        config.require("hidden_activation", "gelu_pytorch_tanh")
    else:
        config.require("hidden_act", "silu", "swish")
    config.require("use_bidirectional_attention", False)
    config.require("is_causal", True)
    config.require("rope_interleaved", False)

    n_head = config.size("num_attention_heads")
    keys: Keys = {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": n_head,
        "attention.head_count_kv": config.size("num_key_value_heads", n_head),
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", float),
    }
    keys |= _rope_keys(config, family) | family.keys(config)
    return {"general.architecture": family.architecture} | {
        # Rounded as GGUF stores them, so that a checkpoint and its conversion are the same model.
        f"{family.architecture}.{key}": float(np.float32(value)) if isinstance(value, float) else value
        for key, value in keys.items()
    }


def head_size(config: Settings) -> int:
    """The length of one attention head."""
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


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


def _rope_keys(config: Settings, family: Family) -> Keys:
    rope = rope_settings(config)
    rope.require("rope_type", "default", "linear", "yarn", *(["llama3"] if family.architecture == "llama" else []))
    rope.require("partial_rotary_factor", 1)
    rope.require("mrope_section")
    kind = rope.values["rope_type"]
    keys: Keys = {"rope.freq_base": _positive(rope, "rope_theta")}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": _positive(rope, "factor")}
    if kind == "yarn":
        rope.require("truncate", True)
        rope.require("extrapolation_factor", 1)
        trained = rope.size("original_max_position_embeddings", config.size("max_position_embeddings"))
        keys["rope.scaling.original_context_length"] = trained
        keys |= {f"rope.scaling.yarn_{key}": _positive(rope, key) for key in ("beta_fast", "beta_slow") if key in rope}
        if family.architecture != "deepseek2":
            rope.require("mscale_all_dim", 0)
            if "attention_factor" in rope:  # replaces YaRN's own magnitude, whereas GGUF's key multiplies it
                usual = 1 + 0.1 * math.log(max(keys["rope.scaling.factor"], 1))
                keys["rope.scaling.attn_factor"] = _positive(rope, "attention_factor") / usual
    return keys


def llama3_frequency_factors(config: Settings) -> NDArray[np.float32]:
    """What Llama 3 divides each rope frequency by: 1 for short waves, `factor` for long ones, and a blend between."""
    rope, n = rope_settings(config), head_size(config)
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor should be above low_freq_factor")
    wavelengths = 2 * math.pi * _positive(rope, "rope_theta") ** (np.arange(0, n, 2) / n)
    kept = np.clip((rope.size("original_max_position_embeddings") / wavelengths - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / _positive(rope, "factor")), np.float32)


def sampling_defaults(generation: Settings) -> Keys:
    """GGUF's `general.sampling` keys for a generation_config.json."""
    names = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
    keys: Keys = {key: generation.get(name, float) for name, key in names.items() if name in generation}
    if "top_k" in generation:
        keys["top_k"] = 0 if generation.values["top_k"] == -1 else generation.get("top_k", int)  # both mean no limit
    if not generation.get("do_sample", bool, True):
        keys["temp"] = 0.0
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def _positive(settings: Settings, key: str) -> float:
    if not (value := settings.get(key, float)):
        raise settings.error(f"{key} should be above zero")
    return value

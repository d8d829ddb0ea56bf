"""Gemma 3's text model: Gemma 2 with norms on Q and K in place of the softcap, and a window in five blocks of six."""

from typing import Any

from pyggml import nn

from . import gemma2, llama, register


def window_rope(weights: nn.Weights, n_dims: int) -> nn.Rope:
    """Window blocks rotate with a short, unscaled wave."""
    base = weights.setting("rope.freq_base_swa", float, 1e4)
    if base <= 1:
        raise weights.error(f"rope.freq_base_swa = {base} must be above 1")
    return nn.Rope(n_dims=n_dims, neox=True, base=base)


class Gemma3(gemma2.Gemma2):
    """GGUF's `gemma3`."""

    default_softcap = 0.0
    depth_of_27b = 62

    def block(self, weights: nn.Weights, index: int) -> gemma2.Block:
        weights.ignore("attn_logit_softcapping")  # transformers stores it, and never applies it in Gemma 3
        window = weights.window(index, period=6)
        rope = nn.Rope.read(weights, llama.head_dim(weights), neox=True)
        if window is not None:  # the file's base and scaling are for the blocks that see everything
            rope = window_rope(weights, rope.n_dims)
        scale = self.attention_scale(weights)
        attention = nn.SelfAttention(weights, index, rope=rope, window=window, scale=scale, qk_norm=True)
        return gemma2.Block(weights, index, attention)

    def sees_both_ways(self, window: int | None) -> bool:
        return True


class Checkpoint(gemma2.GemmaCheckpoint):
    """From 4B up, the settings are under `text_config`."""

    defaults = gemma2.GemmaCheckpoint.defaults | dict(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    period = 6

    def is_published_with_tower(self) -> bool:
        return self.settings.size("embedding_length") >= 2560  # the width of 4B

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        config = self.config
        config.require("attn_logit_softcapping")
        local = config.section("rope_parameters").section("sliding_attention")
        local.require("rope_type", "default")
        keys["rope.freq_base_swa"] = local.get("rope_theta", float, config.get("rope_local_base_freq", float, 1e4))
        if cap := config.get("final_logit_softcapping", float, 0.0):
            keys["final_logit_softcapping"] = cap
        return keys


OLLAMAS_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}


def from_ollama(files: nn.ModelFiles) -> nn.ModelFiles:
    """Ollama's converter has its own keys, leaves some out, and keeps the vision tower in the same file."""
    old = files.settings
    text = {name: t for name, t in files.tensors.items() if not name.startswith(("v.", "mm."))}
    has_own_keys = any(key in OLLAMAS_KEYS or key.startswith(("vision.", "mm.")) for key in old.values)
    if "attention.layer_norm_rms_epsilon" in old and not has_own_keys and len(text) == len(files.tensors):
        return files

    keys: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    keys |= {OLLAMAS_KEYS.get(key, key): value for key, value in old.values.items()}
    keys |= dict.fromkeys(OLLAMAS_KEYS)  # None removes them
    depth = old.get("block_count", int, 0)
    length = old.get("context_length", int, 0)
    if 0 < old.get("attention.sliding_window", int, 0) < length or not length:  # Google's models, not derived ones
        is_scaled = depth in (34, 48, 62) or length >= 131072  # 4B and up
        if is_scaled and "rope.scaling.type" not in old and "rope.scaling.factor" not in old:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        if keys.get("final_logit_softcapping") == 30:  # Gemma 2's, which the first converter wrote by default
            keys["final_logit_softcapping"] = None
    return files.changed(keys, text)


register("gemma3", Gemma3, checkpoints={"gemma3": Checkpoint, "gemma3_text": Checkpoint}, upgrade=from_ollama)

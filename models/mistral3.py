"""Ministral 3 and Mistral Small 3.1: Llama, whose queries may grow once the length of its training is passed."""

from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import llama, register


class Attention(nn.SelfAttention):
    """Multiplies Q by `1 + beta * ln(1 + position // period)`, so that attention stays sharp in a long sequence."""

    def __init__(self, weights: nn.Weights, index: int, beta: float) -> None:
        super().__init__(weights, index, rope="adjacent", window=weights.window(index))
        self.beta = beta
        self.period = weights.size("rope.scaling.original_context_length", weights.size("context_length"))

    def temperature(self, positions: Tensor) -> Tensor:
        """What multiplies each token's Q, `[1, 1, n_tokens]`."""
        # The half keeps a whole number of periods from being rounded to just below itself.
        periods = gg.scale_bias(positions.cast(gg.F32), 1 / self.period, 1 + 0.5 / self.period)
        whole_periods = periods.cast(gg.I32).cast(gg.F32)
        return gg.scale_bias(gg.log(whole_periods), self.beta, 1.0).reshape(1, 1, positions.ne[0])

    def __call__(self, h: Tensor, step: nn.Step) -> Tensor:
        i = self.index
        q = self.turned(self.queries(h), step.positions) * self.temperature(step.positions)
        q = step.tap("Qcur", q, i)
        k = step.tap("Kcur", self.turned(self.keys(h), step.positions), i)
        v = step.tap("Vcur", self.values(h), i)
        y = nn.attention(q, k, v, step.cache[i], scale=self.scale, wanted_only=True)
        heads = step.tap("attn_heads", nn.split_heads(y, self.n_head), i)
        return self.attn_output(heads.reshape(*y.ne))


class Mistral3(llama.Llama):
    """GGUF's `mistral3`."""

    def attention(self, weights: nn.Weights, index: int) -> nn.SelfAttention:
        beta = weights.setting("attention.temperature_scale", float, 0.0)
        return Attention(weights, index, beta) if beta else super().attention(weights, index)

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        assumed = super().assumed_by_llama_cpp(keys)
        return {key: value for key, value in assumed.items() if "yarn_beta" not in key}


class MinistralCheckpoint(llama.MistralCheckpoint):
    """Ministral 3's text model by itself."""

    defaults = llama.MistralCheckpoint.defaults | dict(
        vocab_size=131072, num_hidden_layers=34, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5,
        sliding_window=None,
        rope_parameters=dict(
            rope_type="yarn", rope_theta=1e6, factor=16.0, original_max_position_embeddings=16384, mscale=1.0,
            mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
        ),
    )  # fmt: skip

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        super().__init__(architecture, config)
        given = {**config.values, **config.section("text_config").values}
        if given.get("rope_scaling") and not given.get("rope_parameters"):  # the older spelling replaces the default
            self.config = nn.Settings({**self.config.values, "rope_parameters": None}, config.origin)

    def is_published_with_tower(self) -> bool:
        return True

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        if beta := self.rope.get("llama_4_scaling_beta", float, 0.0):
            keys["attention.temperature_scale"] = beta
            keys["rope.scaling.original_context_length"] = self.rope.size("original_max_position_embeddings")
        return keys


class Checkpoint(nn.Checkpoint):
    """A text model beside a tower. Its `text_config` says which: Ministral 3, or in Mistral Small 3.1 plain Mistral."""

    def __new__(cls, architecture: str, config: nn.Settings) -> Any:
        text = config.section("text_config")
        text.require("model_type", "mistral", "ministral3")
        is_ministral = text.get("model_type", str, "mistral") == "ministral3"
        translation = MinistralCheckpoint if is_ministral else llama.MistralCheckpoint
        outer = {"tie_word_embeddings": True, **config.values}
        return translation(architecture, nn.Settings(outer, config.origin))


_OLLAMA_KEYS = {
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}


def from_ollama(files: nn.ModelFiles) -> nn.ModelFiles:
    """Ollama has its own names for some settings, and writes a zero or an empty text for one that is not set."""
    settings = files.settings
    settings.require("rope.scaling.mscale", 1)
    changes: dict[str, Any] = {}
    for own, usual in _OLLAMA_KEYS.items():
        if own in settings:
            changes[own] = None
            changes[usual] = settings.get(own, float) or None
    if settings.get("rope.scaling.type", str, "none") in ("", "default"):
        changes["rope.scaling.type"] = None
    for key in ("attention.key_length", "attention.value_length"):
        if settings.get(key, int, 1) == 0:
            changes[key] = None
    return files.changed(changes)


register(
    "mistral3", Mistral3, checkpoints={"ministral3": MinistralCheckpoint, "mistral3": Checkpoint}, upgrade=from_ollama
)

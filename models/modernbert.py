"""ModernBERT: an encoder with rope, a gated feed-forward layer, and a LayerNorm before each sublayer.

Every third block, from the first on, sees the whole text. The others have a window, and their own base for rope.
"""

from collections.abc import Callable
from typing import Any

from pyggml import Tensor, nn

from . import bert, gemma3, llama, register

PERIOD = 3
BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")  # llama.cpp has none of them
CLASSIFIER_POOLINGS = {1: "mean", 2: "cls"}  # by GGUF's number


class Block:
    """The first one has no norm before its attention, since the embeddings have just had theirs."""

    def __init__(self, weights: nn.Weights, index: int) -> None:
        n_embd = weights.size("embedding_length")
        n_hidden = weights.size("feed_forward_length")
        window = weights.window(index, period=PERIOD, full_first=True)
        rope = nn.Rope.read(weights, llama.head_dim(weights), neox=True)
        if window is not None:
            rope = gemma3.window_rope(weights, rope.n_dims)
        self.attn_norm = nn.LayerNorm(weights, "attn_norm", n_embd) if index else None
        self.attention = nn.SelfAttention(weights, index, rope=rope, window=window)
        self.ffn_norm = nn.LayerNorm(weights, "ffn_norm", n_embd)
        weights.split("ffn_up", ffn_gate=n_hidden, ffn_up=n_hidden)
        self.ffn = nn.FeedForward(weights, n_embd, n_hidden, activation=bert.activation(weights, "hidden_activation"))

    def __call__(self, x: Tensor, texts: nn.Texts) -> Tensor:
        h = self.attn_norm(x) if self.attn_norm else x
        x = x + texts.attend(self.attention, h)
        return x + self.ffn(self.ffn_norm(x))


class ModernBert(nn.Bidirectional):
    """GGUF's `modern-bert`. A cross-encoder has a head: dense, activation, norm, dense."""

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        if weights.setting("attention.causal", bool, False):
            raise weights.error("ModernBERT with causal attention is not supported")
        self.token_embd_norm = nn.LayerNorm(weights, "token_embd_norm", self.n_embd)
        if "cls.output.weight" not in weights:
            return
        pooling = weights.setting("classifier.pooling_type", int, 1)
        if pooling not in CLASSIFIER_POOLINGS:
            raise weights.error(f"classifier.pooling_type = {pooling} is not supported; 1 (mean) and 2 (first) are")
        self.classifier_pooling = CLASSIFIER_POOLINGS[pooling]
        self.n_labels = weights.ne("cls.output.weight")[1]
        self.cls = nn.Linear(weights, "cls", self.n_embd, self.n_embd)
        self.cls_activation = bert.activation(weights, "classifier.activation")
        self.cls_norm = nn.LayerNorm(weights, "cls.norm", self.n_embd)
        self.cls_output = nn.Linear(weights, "cls.output", self.n_embd, self.n_labels)

    def block(self, weights: nn.Weights, index: int) -> Any:
        return Block(weights, index)

    def final_norm(self, weights: nn.Weights) -> Callable[[Tensor], Tensor]:
        return nn.LayerNorm(weights, "output_norm", self.n_embd)

    def encode(self, texts: nn.Texts) -> Tensor:
        x = self.token_embd_norm(self.embed(texts.tokens))
        for block in self.blocks:
            x = block(x, texts)
        return self.output_norm(x)

    def classify(self, x: Tensor) -> Tensor:
        return self.cls_output(self.cls_norm(self.cls_activation(self.cls(x))))

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(BIASES, False)


class Checkpoint(bert.EncoderCheckpoint):
    """Older configs have a period and two bases; newer ones list the layers, and have `rope_parameters`."""

    defaults = dict(
        hidden_size=768, intermediate_size=1152, num_hidden_layers=22, num_attention_heads=12, norm_eps=1e-5,
        max_position_embeddings=8192, hidden_activation="gelu", classifier_activation="gelu", classifier_pooling="cls",
        local_attention=128, global_attn_every_n_layers=PERIOD, global_rope_theta=160000.0, local_rope_theta=10000.0,
    )  # fmt: skip
    names = {
        "embeddings.tok_embeddings": "token_embd",
        "embeddings.norm": "token_embd_norm",
        "attn_norm": "attn_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.Wo": "attn_output",
        "mlp_norm": "ffn_norm",
        "mlp.Wi": "ffn_up",
        "mlp.Wo": "ffn_down",
        "final_norm": "output_norm",
        "head.dense": "cls",
        "head.norm": "cls.norm",
        "classifier": "cls.output",
    }
    skipped = r"^decoder\.|\.inv_freq$"

    def keys(self) -> dict[str, Any]:
        config = self.config
        config.require("hidden_activation", *bert.ACTIVATIONS)
        config.require("is_causal", False)
        keys = super().keys() | self._rope_keys()
        keys |= {
            "hidden_activation": config.get("hidden_activation", str),
            "attention.layer_norm_epsilon": config.get("norm_eps", float),
            "attention.sliding_window": config.size("local_attention"),
            "attention.sliding_window_pattern": self._pattern(),
        }
        keys |= {key: True for key in BIASES if config.get(key, bool, False)}
        if self.classifies:
            config.require("classifier_activation", *bert.ACTIVATIONS)
            config.require("classifier_pooling", "mean", "cls")
            keys["classifier.activation"] = config.get("classifier_activation", str)
            keys["classifier.pooling_type"] = 1 if config.get("classifier_pooling", str) == "mean" else 2
        return keys

    def _pattern(self) -> int | list[bool]:
        """The period, or else which layers have the window."""
        period = self.config.size("global_attn_every_n_layers")
        windowed = self.layers_of("sliding_attention", "full_attention")
        if windowed is None or windowed == [index % period != 0 for index in range(self.n_layer)]:
            return period
        return windowed

    def _rope_keys(self) -> dict[str, float]:
        config = self.config
        local = config.section("rope_parameters").section("sliding_attention")
        for rope in (self.rope, local):
            rope.require("rope_type", "default")
        full = config.section("rope_parameters").section("full_attention")
        base = full.positive("rope_theta", config.positive("global_rope_theta"))
        local_base = local.positive("rope_theta", config.positive("local_rope_theta", base))  # null means the same
        return {"rope.freq_base": base, "rope.freq_base_swa": local_base}


register("modern-bert", ModernBert, checkpoints={"modernbert": Checkpoint})

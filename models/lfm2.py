"""LFM2: most blocks mix tokens by a gated convolution over the last three, and a few by attention."""

from typing import Any

from pyggml import Tensor, nn

from . import register


class ShortConvolution:
    """`out_proj(c * conv(b * x))`, where `in_proj` gives b, c and x. Its state is the last few `b * x`."""

    def __init__(self, weights: nn.Weights, index: int, n_embd: int) -> None:
        self.index = index
        n_taps = weights.size("shortconv.l_cache")
        self.in_proj = nn.Linear(weights, "shortconv.in_proj", n_embd, 3 * n_embd)
        self.kernel = weights.tensor("shortconv.conv.weight", n_taps, n_embd)
        self.bias = weights.optional("shortconv.conv.bias", n_embd)
        self.out_proj = nn.Linear(weights, "shortconv.out_proj", n_embd, n_embd)
        self.layout = nn.StateLayout(sizes=((n_taps - 1) * n_embd,))

    def __call__(self, h: Tensor, step: nn.Step) -> Tensor:
        n = h.ne[0]
        parts = self.in_proj(h)
        b = parts[..., :n]
        c = parts[..., n : 2 * n]
        x = parts[..., 2 * n :]
        y = nn.causal_conv(b * x, self.kernel, step.cache[self.index])
        if self.bias is not None:
            y = y + self.bias
        return self.out_proj(step.tap("conv_out", c * y, self.index))


class Lfm2(nn.Transformer):
    """GGUF's `lfm2`. A block with no key and value heads has a convolution."""

    def block(self, weights: nn.Weights, index: int) -> nn.Block:
        mixer: nn.SelfAttention | ShortConvolution
        if weights.setting("attention.head_count_kv", int):
            mixer = nn.SelfAttention(weights, index, rope="neox", qk_norm=True, window=weights.window(index))
        else:
            mixer = ShortConvolution(weights, index, self.n_embd)
        return nn.Block(weights, index, mixer, self.feed_forward(weights))

    def feed_forward(self, weights: nn.Weights) -> nn.FeedForward | nn.Experts:
        n_hidden = weights.ne("ffn_up.weight")[1]  # some files state the width before it was adjusted
        return nn.FeedForward(weights, self.n_embd, n_hidden)

    def final_norm(self, weights: nn.Weights) -> nn.RMSNorm:
        name = "output_norm" if "output_norm.weight" in weights else "token_embd_norm"  # Ollama's name, or llama.cpp's
        return nn.RMSNorm(weights, name, self.n_embd)


class Checkpoint(nn.Checkpoint):
    """Older configs have names of their own for some settings."""

    defaults = dict(
        vocab_size=65536, hidden_size=2560, intermediate_size=12288, num_hidden_layers=32, num_attention_heads=32,
        num_key_value_heads=8, max_position_embeddings=128000, norm_eps=1e-5, rope_theta=1e6, conv_L_cache=3,
        tie_word_embeddings=True, block_ffn_dim_multiplier=1.0,
    )  # fmt: skip
    names = {
        "conv.in_proj": "shortconv.in_proj",
        "conv.out_proj": "shortconv.out_proj",
        "self_attn.out_proj": "attn_output",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
    }

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        super().__init__(architecture, config)
        usual = dict(norm_eps="rms_norm_eps", tie_embedding="tie_word_embeddings", block_ff_dim="intermediate_size")
        renamed = {name: self.config.values[own] for own, name in usual.items() if own in self.config}
        self.config = nn.Settings({**self.config.values, **renamed}, config.origin)

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        config = self.config
        layers = list(range(self.n_layer))
        listed = config.get("full_attn_idxs", list, layers)
        attends = self.layers_of("full_attention", "conv") or [i in listed for i in layers]
        keys["attention.head_count_kv"] = [keys["attention.head_count_kv"] if flag else 0 for flag in attends]
        if config.get("block_auto_adjust_ff_dim", bool, True):
            n = 2 * keys["feed_forward_length"] // 3
            if "block_ffn_dim_multiplier" in config:
                n = int(config.positive("block_ffn_dim_multiplier") * n)
                unit = config.size("block_multiple_of", 256)
                n += -n % unit  # up to a multiple
            keys["feed_forward_length"] = n
        return keys | {"vocab_size": config.size("vocab_size"), "shortconv.l_cache": config.size("conv_L_cache")}


register("lfm2", Lfm2, checkpoints={"lfm2": Checkpoint, "lfm2_vl": Checkpoint})

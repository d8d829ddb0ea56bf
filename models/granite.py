"""Granite 3 and 4, dense and with experts: Llama with scales on the embeddings, scores, branches and logits."""

from collections.abc import Callable
from typing import Any

from pyggml import Tensor, nn

from . import llama, register

# GGUF's key for each scale, and a config's
SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def scale(weights: nn.Weights, key: str) -> float:
    """In a file, 0 means that there is none."""
    return weights.setting(key, float, 0.0) or 1.0


class Block(nn.Block):
    """Scales what each sublayer adds."""

    residual_scale = 1.0

    def attend(self, x: Tensor, step: nn.Step) -> Tensor:
        return super().attend(x, step) * self.residual_scale

    def feed_forward(self, x: Tensor, step: nn.Step) -> Tensor:
        return super().feed_forward(x, step) * self.residual_scale


class Mixture:
    """Routed experts, and a layer of its own width that all tokens share."""

    def __init__(self, weights: nn.Weights, n_embd: int, n_hidden: int, n_shared: int) -> None:
        self.experts = nn.Experts(weights, n_embd, n_hidden, normalize=True)
        self.shared = nn.FeedForward(weights, n_embd, n_shared, suffix="_shexp")

    def __call__(self, x: Tensor, step: nn.Step) -> Tensor:
        return self.experts(x, step) + self.shared(x, step)


class Granite(nn.Transformer):
    """GGUF's `granite` and `granitemoe`."""

    def __init__(self, weights: nn.Weights) -> None:
        self.embedding_scale = scale(weights, "embedding_scale")
        self.logit_scale = scale(weights, "logit_scale")
        super().__init__(weights)

    def block(self, weights: nn.Weights, index: int) -> Block:
        block = Block(weights, index, self.mixer(weights, index), self.feed_forward(weights))
        block.residual_scale = scale(weights, "residual_scale")
        return block

    def mixer(self, weights: nn.Weights, index: int) -> nn.Layer:
        """Attention. GGUF has no key for whether it has rope, so it borrows one."""
        has_rope = weights.flag("rope.scaling.finetuned", True)
        return nn.SelfAttention(weights, index, rope="adjacent" if has_rope else None)

    def feed_forward(self, weights: nn.Weights) -> Callable[..., Tensor]:
        """A gated layer, a mixture of them, or both."""
        n_hidden = weights.size("feed_forward_length")
        if not weights.setting("expert_count", int, 0):
            return nn.FeedForward(weights, self.n_embd, n_hidden)
        if n_shared := weights.setting("expert_shared_feed_forward_length", int, 0):
            return Mixture(weights, self.n_embd, n_hidden, n_shared)
        return nn.Experts(weights, self.n_embd, n_hidden, normalize=True)

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.embedding_scale

    def logits(self, x: Tensor) -> Tensor:
        return super().logits(x) * (1 / self.logit_scale)


class Checkpoint(llama.Checkpoint):
    """Where there are experts, and in all of Granite 4, one matrix `input_linear` holds the gate and the values."""

    defaults = llama.Checkpoint.defaults | dict.fromkeys(SCALES.values(), 1.0)
    names = {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    }
    cut_up = {f"ffn_gate_up{end}": (f"ffn_gate{end}", f"ffn_up{end}") for end in ("", "_shexp")}

    def keys(self) -> dict[str, Any]:
        return super().keys() | {key: self.config.positive(own) for key, own in SCALES.items()}

    def gguf_name(self, name: str) -> str:
        found = super().gguf_name(name)
        has_experts = self.settings.get("expert_count", int, 0)
        return found if has_experts else found.replace("_shexp", "")  # alone, the shared layer is the plain one

    def modules(self, layers: list[str]) -> list[str]:
        """Granite 3 without experts has Llama's. Only the files of Granite 4 say whether they use rope."""
        has_shared_mlp = "rope.scaling.finetuned" in self.settings or self.settings.get("expert_count", int, 0)
        return [name for name in super().modules(layers) if has_shared_mlp or not name.startswith("shared_mlp.")]

    def convert(self, name: str, tensor: nn.StoredTensor) -> dict[str, nn.StoredTensor]:
        return halves(name, tensor) or super().convert(name, tensor)


class MoeCheckpoint(Checkpoint):
    """Has experts in every block, and may have a shared layer."""

    defaults = Checkpoint.defaults | dict(num_local_experts=8, num_experts_per_tok=2)

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        n_shared = self.config.get("shared_intermediate_size", int, 0)
        if not self.config.get("num_local_experts", int, 0):
            return keys | {"feed_forward_length": self.config.size("shared_intermediate_size")}
        if n_shared:
            keys["expert_shared_feed_forward_length"] = n_shared
        return keys | self.expert_keys("num_local_experts")


def halves(name: str, tensor: nn.StoredTensor) -> dict[str, nn.StoredTensor]:
    """The gate and the values of a matrix that holds both, and nothing for any other weight."""
    if ".ffn_gate_up" not in name or len(tensor.ne) < 2:
        return {}
    n = tensor.ne[1] // 2
    gate = tensor.take(slice(n), 1)
    up = tensor.take(slice(n, None), 1)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def cut_in_halves(files: nn.ModelFiles) -> nn.ModelFiles:
    """An adapter's change to `input_linear` is one matrix, whereas the model has two."""
    tensors: dict[str, nn.StoredTensor] = {}
    for name, tensor in files.tensors.items():
        tensors |= halves(name, tensor) or {name: tensor}
    return files.changed({}, tensors)


register("granite", Granite, checkpoints={"granite": Checkpoint}, upgrade=cut_in_halves)
register(
    "granitemoe",
    Granite,
    checkpoints={"granitemoe": MoeCheckpoint, "granitemoeshared": MoeCheckpoint},
    upgrade=cut_in_halves,
)

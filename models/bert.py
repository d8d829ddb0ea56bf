"""BERT: learned positions and token types, a LayerNorm after each residual, and attention in both directions."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyggml as gg
from pyggml import Tensor, nn

from . import register

ACTIVATIONS = dict(gelu=gg.gelu_erf, gelu_new=gg.gelu, gelu_pytorch_tanh=gg.gelu, relu=gg.relu, silu=gg.silu)


def activation(weights: nn.Weights, key: str) -> Callable[[Tensor], Tensor]:
    """The function that a setting names as transformers does."""
    name = weights.setting(key, str, "gelu")
    if name not in ACTIVATIONS:
        raise weights.error(f"the activation {name!r:.40} is not supported")
    return ACTIVATIONS[name]


class Block:
    """Attention, then a feed-forward layer, each with a norm after its residual."""

    def __init__(self, weights: nn.Weights, attention: nn.SelfAttention, ffn: Callable[[Tensor], Tensor]) -> None:
        n_embd = weights.size("embedding_length")
        self.attention = attention
        self.attn_output_norm = nn.LayerNorm(weights, "attn_output_norm", n_embd)
        self.ffn = ffn
        self.layer_output_norm = nn.LayerNorm(weights, "layer_output_norm", n_embd)

    def __call__(self, x: Tensor, texts: nn.Texts, rope: nn.Rope | None = None) -> Tensor:
        x = self.attn_output_norm(x + texts.attend(self.attention, x, rope))
        return self.layer_output_norm(x + self.ffn(x))


class Bert(nn.Bidirectional):
    """GGUF's `bert`. A cross-encoder has a head: dense, tanh, dense."""

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        if weights.setting("attention.causal", bool, False):
            raise weights.error("BERT with causal attention is not supported")
        self.read_positions(weights)
        self.n_types = weights.ne("token_types.weight")[1]
        self.token_types = weights.tensor("token_types.weight", self.n_embd, self.n_types)
        self.token_embd_norm = nn.LayerNorm(weights, "token_embd_norm", self.n_embd)
        if ("cls.weight" in weights) != ("cls.output.weight" in weights):
            raise weights.error(
                "half of the cross-encoder's head is missing, since llama.cpp's converter drops BERT's pooler; "
                "use the checkpoint, or `pyggml convert` it"
            )
        if "cls.weight" in weights:
            self.n_labels = weights.ne("cls.output.weight")[1]
            self.cls = nn.Linear(weights, "cls", self.n_embd, self.n_embd)
            self.cls_output = nn.Linear(weights, "cls.output", self.n_embd, self.n_labels)

    def read_positions(self, weights: nn.Weights) -> None:
        """A learned row for each."""
        self.max_positions = weights.ne("position_embd.weight")[1]
        self.position_embd = weights.tensor("position_embd.weight", self.n_embd, self.max_positions)

    def block(self, weights: nn.Weights, index: int) -> Any:
        n_hidden = weights.size("feed_forward_length")
        ffn = nn.MLP(weights, self.n_embd, n_hidden, activation=activation(weights, "hidden_activation"))
        return Block(weights, nn.SelfAttention(weights, index, rope=None), ffn)

    def final_norm(self, weights: nn.Weights) -> Callable[[Tensor], Tensor]:
        return lambda x: x  # each block ends in a norm

    def embed_with_types(self, texts: nn.Texts) -> Tensor:
        """Each token's row, plus that of its type."""
        types = gg.get_rows(self.token_types, texts.types) if self.n_types > 1 else self.token_types
        return self.embed(texts.tokens) + types

    def encode(self, texts: nn.Texts) -> Tensor:
        positions = gg.get_rows(self.position_embd, texts.positions)
        x = self.token_embd_norm(self.embed_with_types(texts) + positions)
        for block in self.blocks:
            x = block(x, texts)
        return x

    def classify(self, x: Tensor) -> Tensor:
        return self.cls_output(gg.tanh(self.cls(x)))

    @classmethod
    def assumed_by_llama_cpp(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return {"hidden_activation": "gelu"}


class EncoderCheckpoint(nn.Checkpoint):
    """The bare model, or one with any head. Only a head that classifies whole texts is kept."""

    @property
    def classifies(self) -> bool:
        classes = self.config.get("architectures", list, [])
        return any(str(name).endswith("ForSequenceClassification") for name in classes)

    def keys(self) -> dict[str, Any]:
        config = self.config
        config.require("quantization_config")
        keys: dict[str, Any] = {
            "block_count": self.n_layer,
            "context_length": config.size("max_position_embeddings"),
            "embedding_length": config.size("hidden_size"),
            "feed_forward_length": config.size("intermediate_size"),
            "attention.head_count": config.size("num_attention_heads"),
            "attention.causal": False,
        }
        if self.classifies:
            labels = list(map(str, config.get("id2label", dict, {0: "LABEL_0", 1: "LABEL_1"}).values()))
            keys |= {"pooling_type": 4, "classifier.output_labels": labels}  # 4: rank
        return keys

    def tensors(self, stored: dict[str, nn.StoredTensor]) -> dict[str, nn.StoredTensor]:
        head = re.compile(r"(^|\.)(pooler|head|classifier)\.")
        return super().tensors({name: t for name, t in stored.items() if self.classifies or not head.search(name)})

    def tie_embeddings(self, tensors: dict[str, nn.StoredTensor]) -> None:
        """There is no output layer."""


class Checkpoint(EncoderCheckpoint):
    """Old ones call a norm's weights gamma and beta."""

    defaults = dict(max_position_embeddings=512, type_vocab_size=2, layer_norm_eps=1e-12, hidden_act="gelu")
    names = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
        "pooler.dense": "cls",
        "classifier": "cls.output",
    }
    skipped = r"^(cls|lm_head|qa_outputs)\.|\.(position|token_type)_ids$"

    def keys(self) -> dict[str, Any]:
        self.config.require("position_embedding_type", "absolute")
        self.config.require("is_decoder", False)
        epsilon = self.config.get("layer_norm_eps", float)
        return super().keys() | {"attention.layer_norm_epsilon": epsilon} | self.own_keys()

    def own_keys(self) -> dict[str, Any]:
        """What a model with other blocks does not share."""
        self.config.require("hidden_act", *ACTIVATIONS)
        self.config.require("auto_map")  # its own code, which computes something else
        return {"hidden_activation": self.config.get("hidden_act", str)}

    def gguf_name(self, name: str) -> str:
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return super().gguf_name(re.sub(r"^(bert|roberta|nomic_bert)\.", "", name))

    def read(self, folder: Path, name: str) -> nn.ModelFiles:
        files = super().read(folder, name)
        n_types = {"tokenizer.ggml.token_type_count": self.config.size("type_vocab_size")}  # llama.cpp insists on it
        return dataclasses.replace(files, metadata=files.metadata | n_types)


register("bert", Bert, checkpoints={"bert": Checkpoint})

"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's id. In GGUF they are `bert`."""

from typing import Any

from pyggml import nn

from . import bert, register


class Checkpoint(bert.Checkpoint):
    """The rows of the positions that are never used are cut off, and the head has its own dense layer."""

    defaults = bert.Checkpoint.defaults | dict(pad_token_id=1)
    names = bert.Checkpoint.names | {"classifier.dense": "cls", "classifier.out_proj": "cls.output"}
    skipped = bert.Checkpoint.skipped + r"|(^|\.)pooler\."

    @property
    def first_position(self) -> int:
        return self.config.get("pad_token_id", int) + 1

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        return keys | {"context_length": keys["context_length"] - self.first_position}

    def convert(self, name: str, tensor: nn.StoredTensor) -> dict[str, nn.StoredTensor]:
        if name == "position_embd.weight" and len(tensor.ne) == 2:
            tensor = tensor.take(slice(self.first_position, None), 1)
        return super().convert(name, tensor)


register("bert", bert.Bert, checkpoints=dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Checkpoint))

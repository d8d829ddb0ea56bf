"""EmbeddingGemma: Gemma 3 that attends both ways. Two dense layers follow the mean, as its modules say.

Its checkpoints and Ollama's file call themselves Gemma 3, so this file tells the two apart.
"""

from typing import Any

from pyggml import Tensor, nn

from . import gemma3, register

ARCHITECTURE = "gemma-embedding"

_TASKS = {
    "search result": ("query", "BitextMining", "Reranking", "Retrieval", "Retrieval-query"),
    "sentence similarity": ("STS", "PairClassification"),
    "classification": ("Classification", "MultilabelClassification"),
    "clustering": ("Clustering",),
    "code retrieval": ("InstructionRetrieval",),
    "summarization": ("Summarization",),
}
PROMPTS = {name: f"task: {task} | query: " for task, names in _TASKS.items() for name in names}
PROMPTS |= dict.fromkeys(("document", "Retrieval-document"), "title: none | text: ")


class EmbeddingGemma(gemma3.Gemma3, nn.Bidirectional):
    """GGUF's `gemma-embedding`."""

    blocks: list[Any]
    depth_of_27b = 0  # no size has another scale
    usual_prompts = PROMPTS
    llama_cpp_projects = True

    def __init__(self, weights: nn.Weights) -> None:
        super().__init__(weights)
        weights.ignore("attention.causal")  # the architecture's name decides, as in llama.cpp

    def encode(self, texts: nn.Texts) -> Tensor:
        x = self.embed(texts.tokens)
        for block in self.blocks:
            x = x + block.post_attention_norm(texts.attend(block.attention, block.attn_norm(x)))
            x = x + block.post_ffw_norm(block.ffn(block.ffn_norm(x)))
        return self.output_norm(x)


class Checkpoint(gemma3.Checkpoint):
    """Gemma 3's, which becomes this architecture with `use_bidirectional_attention`."""

    def __init__(self, architecture: str, config: nn.Settings) -> None:
        if config.values.get("use_bidirectional_attention") is True:
            architecture = ARCHITECTURE
            config = nn.Settings({**config.values, "use_bidirectional_attention": None}, config.origin)  # dealt with
        super().__init__(architecture, config)

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        if self.architecture == ARCHITECTURE:
            keys["attention.causal"] = False
        return keys


OLLAMAS_NAMES = {
    "dense.0.weight": "dense_2.weight",
    "dense.1.weight": "dense_3.weight",
    "norm.weight": "output_norm.weight",
}


def from_ollama(files: nn.ModelFiles) -> nn.ModelFiles:
    """Only its dense layers show that one of Ollama's `gemma3` files is this model."""
    files = gemma3.from_ollama(files)
    if "dense.0.weight" not in files.tensors:
        return files
    tensors = {OLLAMAS_NAMES.get(name, name): tensor for name, tensor in files.tensors.items()}
    return files.renamed(ARCHITECTURE).changed({"attention.causal": False}, tensors)


register(ARCHITECTURE, EmbeddingGemma)
register("gemma3", gemma3.Gemma3, checkpoints={"gemma3_text": Checkpoint}, upgrade=from_ollama)

"""The encoders and texts that the tests compare with sentence-transformers. `make_encoders.py` writes its results."""

import json
import shutil
from pathlib import Path

from tests.formats.files import checkpoint_copy, read_weights, write_weights

FOLDER = Path(__file__).parents[1] / "data" / "encoders"
TEXTS = [
    "The quick brown fox.",
    "",
    "  Naïve CAFÉ,\tрусский 中文 😀 [SEP] </s> x²  ",  # noqa: RUF001
    "a",
    "The fox and the dog sat in the sun, and then ran. " * 50,
    "Where is the dog?",
]
QUERIES = ["Where is the fox?", "Who sat in the sun, and where? " * 45]
REAL_EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def write_modules(folder, **pooling):
    """In the layout of sentence-transformers 2 to 5."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **pooling}))


def qwen3_embedder(parent):
    """As Qwen3-Embedding is published: the bare model, an end token after each text, and a prompt for queries."""
    folder = checkpoint_copy(parent, "qwen3", tie_word_embeddings=True, max_position_embeddings=600)
    write_weights(folder, {k.removeprefix("model."): w for k, w in read_weights(folder).items() if "lm_head" not in k})
    tokenizer, end = json.loads((folder / "tokenizer.json").read_bytes()), "<|endoftext|>"
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": end, "type_id": 0}}]
    special = {end: {"id": end, "ids": [3], "tokens": [end]}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": special,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Query: "}}))
    write_modules(folder, pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False)
    return folder


def copy(parent, name):
    return Path(shutil.copytree(FOLDER / name, parent / name))

"""The reference embedders with other settings, and texts that span several bands of a window.

`python -m tests.models.embedders` needs sentence-transformers 6.3, and writes what that gives for each.
"""

import json
import shutil

import numpy as np

from tests.formats.files import REFERENCE, edit_json, read_weights, write_weights

THIRD = REFERENCE.with_name("reference-models-3")
EXPECTED = THIRD.parent / "encoders" / "variants.npz"
FAMILIES = ["embeddinggemma", "modernbert", "nomic-bert"]
PUBLISHED = "nomic-ai/modernbert-embed-base"

_SENTENCE = "Crossings stop when the wind passes force {}, and the ferries wait in the harbour. "
TEXTS = ["".join(map(_SENTENCE.format, range(n))) for n in (1, 27, 0, 3, 5, 2)]
QUERY = "When do the ferries stop?"

_RERANKER = {"architectures": ["ModernBertForSequenceClassification"], "id2label": {"0": "fit"}, "label2id": {"fit": 0}}
VARIANTS = {
    "embeddinggemma": ("embeddinggemma", {}),
    "embeddinggemma-wide": ("embeddinggemma", {"sliding_window": 301, "query_pre_attn_scalar": 48}),
    "embeddinggemma-prompted": ("embeddinggemma", {}),
    "modernbert": ("modernbert", {}),
    "modernbert-older": (
        "modernbert",
        {
            "layer_types": None,
            "rope_parameters": None,
            "global_attn_every_n_layers": 2,
            "global_rope_theta": 80000.0,
            "local_rope_theta": 500.0,
            "local_attention": 128,
            "hidden_activation": "silu",
        },
    ),
    "modernbert-listed": ("modernbert", {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}),
    "modernbert-reranker": ("modernbert", _RERANKER | {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    "modernbert-reranker-cls": ("modernbert", _RERANKER),
    "nomic-bert": ("nomic-bert", {}),
    "nomic-bert-dynamic": (
        "nomic-bert",
        {
            "max_position_embeddings": 120,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1000.0},
        },
    ),
}


def variant(name, parent):
    """Makes its folder."""
    family, config = VARIANTS[name]
    folder = shutil.copytree(THIRD / family, parent / name, ignore=shutil.ignore_patterns("*.gguf"))
    edit_json(folder / "config.json", **config)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=2048)
    if "prompted" in name:
        prompts = {"prompts": {"query": "find: ", "document": "keep: "}, "default_prompt_name": "document"}
        (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
        edit_json(folder / "1_Pooling" / "config.json", include_prompt=False)
    if "reranker" in name:
        _make_a_cross_encoder(folder)
    return folder


def _make_a_cross_encoder(folder):
    (folder / "modules.json").unlink()
    shapes = {
        "head.dense.weight": (64, 64),
        "head.norm.weight": (64,),
        "classifier.weight": (1, 64),
        "classifier.bias": (1,),
    }
    random = np.random.default_rng(0)
    head = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    write_weights(folder, {f"model.{name}": array for name, array in read_weights(folder).items()} | head)

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    del tokenizer["post_processor"]["pair"][3]  # the published one has a single separator
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    edit_json(folder / "tokenizer_config.json", sep_token="</s>")


def _sentence_transformers_results(folder):
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    options = {"model_kwargs": {"dtype": torch.float32}}
    if "reranker" in folder.name:
        model = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), **options)
        return model.predict([(QUERY, text) for text in TEXTS if text])
    # Dynamic rope keeps the base of the longest text so far, so each text gets a new model.
    return np.array([SentenceTransformer(str(folder), **options).encode(text) for text in TEXTS])


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as parent:
        results = {name: _sentence_transformers_results(variant(name, Path(parent))) for name in VARIANTS}
    np.savez(EXPECTED, published=SentenceTransformer(PUBLISHED).encode(TEXTS, batch_size=1), **results)

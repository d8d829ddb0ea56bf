"""Writes tests/data/encoders: tiny random models, and what sentence-transformers gives for them and for real ones.

pip install sentence-transformers; python -m tests.runtime.make_encoders
"""

import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.formats.files import REFERENCE
from tests.runtime.encoders import FOLDER, QUERIES, REAL_EMBEDDERS, REAL_RERANKER, TEXTS, qwen3_embedder

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = ["the", "fox", "dog", "sun", "and", "in", "is", "where", "naive", "cafe"]


def save(name, model_class, **config):
    if "Bert" in model_class.__name__:
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *".,?中", *string.ascii_lowercase]
        pieces += [f"##{letter}" for letter in string.ascii_lowercase]
        tokenizer = transformers.BertTokenizer(vocab={piece: id for id, piece in enumerate(pieces)})
    else:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), *"▁.,?", *string.ascii_letters]
        tokenizer = transformers.XLMRobertaTokenizer(vocab=[(piece, -3.0) for piece in [*pieces, "<mask>"]])
        config |= {"type_vocab_size": 1}
    tokenizer.model_max_length = 48
    model = model_class(
        model_class.config_class(vocab_size=len(tokenizer), max_position_embeddings=50, **SIZES, **config)
    )
    for key, weight in model.named_parameters():  # the usual start has no biases, and hardly any attention
        weight.data = torch.randn_like(weight) * 0.25 + key.endswith("LayerNorm.weight")
    model.save_pretrained(FOLDER / name)
    tokenizer.save_pretrained(FOLDER / name)
    return str(FOLDER / name)


def scores(source):
    model = CrossEncoder(source, activation_fn=torch.nn.Identity())
    return np.array([model.predict([(query, text) for text in TEXTS]) for query in QUERIES])


def main():
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    bert = modules.Transformer(save("bert", transformers.BertModel), max_seq_length=40)
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=False)
    stages = [bert, pooling, modules.Dense(192, 24), modules.Normalize()]
    model = SentenceTransformer(modules=stages, prompts={"note": "the sun: "}, default_prompt_name="note")
    model.save(str(FOLDER / "bert"), create_model_card=False)
    save("xlm-roberta", transformers.XLMRobertaForMaskedLM, hidden_act="relu")

    with tempfile.TemporaryDirectory() as scratch:
        embedders = {name: FOLDER / name for name in ("bert", "xlm-roberta")}
        embedders |= {"qwen3": qwen3_embedder(Path(scratch)), "llama": REFERENCE / "llama"}
        embedders |= {repo.partition("/")[2]: repo for repo in REAL_EMBEDDERS}
        expected = {}
        for name, source in embedders.items():
            model = SentenceTransformer(str(source), model_kwargs={"dtype": torch.float32})
            model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
            texts = [text or "a" for text in TEXTS] if name == "llama" else TEXTS
            expected[name] = model.encode(texts, batch_size=1, prompt_name="query" if name == "qwen3" else None)
    expected["bert-reranker"] = scores(save("bert-reranker", transformers.BertForSequenceClassification, num_labels=1))
    expected["xlm-reranker"] = scores(
        save("xlm-reranker", transformers.XLMRobertaForSequenceClassification, num_labels=3)
    )
    expected[REAL_RERANKER.partition("/")[2]] = scores(REAL_RERANKER)
    np.savez_compressed(FOLDER / "expected.npz", **expected)


if __name__ == "__main__":
    main()

"""Semantic search: an embedder finds candidates quickly, and a cross-encoder puts them in order."""

import sys

import pyggml as gg

DOCUMENTS = [
    "The Eiffel Tower was finished in 1889, for the World's Fair in Paris.",
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "Knead the dough for ten minutes, then bake it in a hot oven.",
    "A cat sleeps for about fifteen hours a day.",
    "Python's garbage collector frees objects that refer to each other.",
    "Hot air is lighter than cold air, which is why balloons go up.",
]
query = " ".join(sys.argv[1:]) or "Why does dough get bigger?"

embedder = gg.Encoder("sentence-transformers/all-MiniLM-L6-v2")
vectors = embedder.embed(DOCUMENTS)  # (n_documents, 384), each of length 1: compute these once and keep them
similarity = vectors @ embedder.embed([query])[0]
candidates = [DOCUMENTS[i] for i in similarity.argsort()[::-1][:3]]

reranker = gg.Encoder("cross-encoder/ms-marco-MiniLM-L6-v2")
scores = reranker.score(query, candidates)  # reads the query and a document together: slower, and more exact
for score, document in sorted(zip(scores, candidates, strict=True), reverse=True):
    print(f"{score:6.2f}  {document}")

"""Texts in, vectors or scores out."""

from __future__ import annotations

import functools
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pyggml.errors import Error, ModelError, ShapeError
from pyggml.formats import ModelFiles, families, open_model
from pyggml.formats.hf.sentence_transformers import PREFIX, has_modules, with_modules
from pyggml.formats.settings import Settings
from pyggml.formats.stores.locate import Source
from pyggml.graph.graph import MAX_THREADS, Graph, default_threads
from pyggml.graph.leaves import tensor
from pyggml.graph.types import Type
from pyggml.nn.bidirectional import Bidirectional
from pyggml.nn.weights import Weights, refuse_leftovers
from pyggml.runtime.arguments import count, token_ids
from pyggml.runtime.embed.hidden_states import BATCH_TOKENS, BothWays, Causal, pack
from pyggml.runtime.embed.pooling import Pooling
from pyggml.runtime.forward.run import Floats
from pyggml.runtime.model import Model
from pyggml.text import Tokenizer
from pyggml.text.tokens.framing import Framer, Tokens

RANK = 4  # GGUF's pooling_type for a cross-encoder


def is_encoder(source: Source | ModelFiles) -> bool:
    """Whether a model is meant for `Encoder`: it cannot generate, or its files say how to pool."""
    files = source if isinstance(source, ModelFiles) else open_model(source)
    pools = has_modules(files.folder) if files.folder else files.settings.get("pooling_type", int, 0)
    if pools or f"{PREFIX}version" in files.metadata:
        return True
    return issubclass(families.architecture_of(files), Bidirectional)


def llama_cpp_embeds_alike(files: ModelFiles) -> bool:
    """Whether llama.cpp has the pooling and the dense stages of these files, which come from `with_modules`."""
    if not files.settings.get("pooling_type", int, 1):
        return False
    dense = sorted(name for name in files.tensors if name.startswith("dense_"))
    if not dense:
        return True
    architecture = families.architecture_of(files)
    if not (issubclass(architecture, Bidirectional) and architecture.llama_cpp_projects):
        return False
    is_linear = set(files.metadata.get(f"{PREFIX}stages", [])) <= {"dense.identity", "normalize"}
    keeps_width = files.settings.get("dense_3_feat_out", int, 0) == files.settings.size("embedding_length")
    return dense == ["dense_2.weight", "dense_3.weight"] and is_linear and keeps_width


class Encoder:
    """Embeds texts, or scores them against a query, with the pooling and the length limit that the model's files state.

    `source` and `quantize` are as for `load`. An embedding has `n_embd` values, and a text up to `max_tokens` tokens.
    `prompts` holds the model's prefixes by name. Threads may share an encoder: they take turns, a batch at a time.
    """

    def __init__(self, source: Source, *, quantize: Type | str | None = None, n_threads: int | None = None) -> None:
        self._n_threads = default_threads() if n_threads is None else count("n_threads", n_threads, 1, MAX_THREADS)
        files = with_modules(open_model(source, quantize=quantize, embeds=True))
        own = {key.removeprefix(PREFIX): value for key, value in files.metadata.items() if key.startswith(PREFIX)}
        settings = Settings(own, files.name)
        architecture = families.architecture_of(files)
        settings.require("version", 1)
        self.name = files.name
        self.paths = files.paths
        self.metadata = files.metadata
        self.tokenizer = Tokenizer(files)
        self.prompts = {key.partition(".")[2]: settings.get(key, str) for key in own if key.startswith("prompt.")}
        self._default_prompt = settings.get("default_prompt", str, "")
        self._pool_prompt = settings.get("include_prompt", bool, True)

        weights = Weights(files)
        both_ways = issubclass(architecture, Bidirectional)
        n_positions = weights.size("context_length")
        self.max_tokens = min(settings.size("max_length", n_positions), n_positions)
        self.is_reranker = _reranks(weights, both_ways)
        network = architecture(weights) if both_ways else None
        if network and "version" not in settings:
            self.prompts |= network.usual_prompts
        stages = settings
        if network and self.is_reranker:
            stages = Settings({"pooling": [network.classifier_pooling], "stages": []}, files.name)
        self._pooling = Pooling(stages, weights, "mean" if both_ways else "lasttoken")
        self._finish = self._pooling.finish
        self.n_embd = self._pooling.n_embd
        self._n_outputs = self.n_embd

        self._states: BothWays | Causal | None
        if network:
            self._load_encoder(network, weights)
        else:
            self._load_decoder(files)
        self._framer = Framer(
            self.tokenizer,
            self.max_tokens,
            lowercase=settings.get("lowercase", bool, False),
            truncate_left=settings.get("truncate_left", bool, False),
        )
        self._lock = threading.Lock()
        self._process = os.getpid()
        absolute = os.path.abspath(source) if os.path.exists(source) else source
        self._reload = functools.partial(Encoder, absolute, quantize=quantize, n_threads=n_threads)

    def _load_encoder(self, network: Bidirectional, weights: Weights) -> None:
        refuse_leftovers(weights)
        self.max_tokens = min(self.max_tokens, network.max_positions or self.max_tokens)
        self._states = BothWays(network, self.max_tokens, self._n_threads)
        self._n_vocab = network.n_vocab
        if self.is_reranker:
            self._finish = network.classify
            self._n_outputs = network.n_labels

    def _load_decoder(self, files: ModelFiles) -> None:
        without_pooling = {name: stored for name, stored in files.tensors.items() if not name.startswith("dense_")}
        model = Model(replace(files, tensors=without_pooling, headless=False))
        self._states = Causal(model, self._n_threads)
        self._n_vocab = model.n_vocab

    def embed(
        self, texts: Iterable[str], truncate: bool = False, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> Floats:
        """`(n_texts, n_embd)`. A text that is too long is an error that gives its index, unless `truncate` cuts it.

        `prompt`, or the one of `prompts` that `prompt_name` names, goes before each text in place of the default.
        """
        if self.is_reranker:
            raise ModelError(f"{self.name} is a cross-encoder, which gives no embeddings; use score(query, documents)")
        return self.run(self.tokenize(texts, truncate=truncate, prompt=prompt, prompt_name=prompt_name))

    def score(self, query: str, documents: Iterable[str], truncate: bool = False) -> Floats:
        """A cross-encoder's logit for each document, `(n_documents,)`; or with several labels, a row of them."""
        if not self.is_reranker:
            raise ModelError(f"{self.name} is not a cross-encoder; compare the vectors from embed(texts) instead")
        _check_text("the query", query)
        logits = self.run(self.tokenize(documents, query=query, truncate=truncate))
        return logits[:, 0] if self._n_outputs == 1 else logits

    def tokenize(
        self,
        texts: Iterable[str] | Iterable[Sequence[int]],
        *,
        query: str | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Tokens]:
        """What `run` takes, for texts, or for documents with a `query`. Lists of token ids are taken as they are."""
        if isinstance(texts, str | bytes):
            raise TypeError("give a list of texts, such as [text]")
        items: list[Any] = list(texts)
        if query is None and items and isinstance(items[0], list | np.ndarray | array):
            return [self._given_ids(index, ids, truncate) for index, ids in enumerate(items)]
        if prompt_name is not None and (prompt is not None or prompt_name not in self.prompts):
            names = ", ".join(self.prompts) or "none, so put the prefix that its card asks for before each text"
            raise ValueError(f"give a prompt or else the name of one; this model has: {names}")
        if prompt is None:
            prompt = self.prompts.get(prompt_name or "", self._default_prompt)
        for index, text in enumerate(items):
            _check_text(f"text {index}", text)
        if query is None:
            framed = self._framer.texts(items, prompt, truncate=truncate, pool_prompt=self._pool_prompt)
        else:
            framed = self._framer.pairs(prompt + query, items, truncate=truncate)
        for index, tokens in enumerate(framed):
            last_id = max(tokens.ids, default=0)
            if last_id >= self._n_vocab:  # as EmbeddingGemma's tokenizer has for pictures
                token = self.tokenizer.vocabulary.tokens[last_id]
                raise ValueError(f"text {index} has {token!r:.60}, a token that the model has no row for; remove it")
        return framed

    def run(self, texts: Sequence[Tokens], progress: Callable[[int], object] = lambda n_texts: None) -> Floats:
        """A row for each result of `tokenize`: its embedding, or its logits. `progress` is told each batch's size."""
        states = self._states
        if states is None:
            raise Error(f"the encoder {self.name!r} is closed; load it again")
        if self._process != os.getpid() and self._lock.locked():  # by a thread that this process does not have
            raise Error("this encoder was in use by another thread when the process forked; load it again")
        self._process = os.getpid()
        pooled = np.empty((len(texts), self._pooling.n_pooled), np.float32)
        for batch in pack([len(text.ids) for text in texts], states.batch_tokens, states.max_texts):
            with self._lock:
                rows = states([texts[index] for index in batch])
                end = 0
                for index in batch:
                    start = end
                    end = start + len(texts[index].ids)
                    pooled[index] = self._pooling.pool(rows[start:end], texts[index].n_skipped)
            progress(len(batch))
        return self._finished(pooled)

    def _finished(self, pooled: Floats) -> Floats:
        """The pooled rows after the later stages, or after a cross-encoder's head."""
        results = np.empty((len(pooled), self._n_outputs), np.float32)
        for start in range(0, len(pooled), BATCH_TOKENS):
            out = self._finish(tensor(pooled[start : start + BATCH_TOKENS]))
            rows = Graph(out).compute(n_threads=self._n_threads)[out].reshape(out.ne[1], -1)
            results[start : start + BATCH_TOKENS] = rows[:, : self._n_outputs]
        return results

    def _given_ids(self, index: int, given: Sequence[int], truncate: bool) -> Tokens:
        try:
            ids = token_ids(given, self._n_vocab)
        except (TypeError, ShapeError) as error:
            raise type(error)(f"text {index}: {error}") from None
        if len(ids) > self.max_tokens and not truncate:
            raise self._framer.too_long(f"text {index}", len(ids))
        return Tokens(ids[: self.max_tokens], self.max_tokens)

    def close(self) -> None:
        """Lets the weights go."""
        self._states = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reload, ()

    def __repr__(self) -> str:
        gives = "scores" if self.is_reranker else f"{self.n_embd} values"
        return f"<Encoder {self.name!r}: up to {self.max_tokens:,} tokens to {gives}>"


def _reranks(weights: Weights, both_ways: bool) -> bool:
    """Whether the model is a cross-encoder. One that says so and cannot be run as one is refused."""
    usual = RANK if "cls.weight" in weights else 0
    if weights.setting("pooling_type", int, usual) != RANK:
        return False
    has_head = "cls.weight" in weights or "cls.output.weight" in weights
    if not (both_ways and has_head):
        raise weights.error("only an encoder with its head can rerank; decoders such as Qwen3-Reranker cannot")
    return True


def _check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{what} should be a str, not {type(text).__name__}")

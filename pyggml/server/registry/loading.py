"""Make a model with the server's options, and warm it up."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pyggml.errors import Error, ModelError
from pyggml.formats.mixes import as_mix
from pyggml.graph.types import ENCODABLE, as_type
from pyggml.runtime import LLM
from pyggml.runtime.context import decoder_of
from pyggml.runtime.embed.encoder import Encoder, is_encoder
from pyggml.runtime.model import SNAPSHOT_BYTES, Model, load
from pyggml.text.chat.prompt import prepare_chat
from pyggml.text.constrain import constraint

Engine = LLM | Encoder

_BYTES_PER_WORD = 1500  # of a vocabulary: the header's lists, the tokenizer and llguidance's table
_MAX_GRAPH_BYTES = 256 << 20  # the values inside a pass
_MASK_BYTES = 6  # for a token and a cell


@dataclass(frozen=True)
class Loader:
    """The keywords of `load`, a chat template in place of the model's, and in `llm` the keywords of `LLM`."""

    quantize: str | None = None
    repack: bool | None = None
    lora: str | None = None
    mmproj: str | Literal[False] | None = None
    chat_template: str | None = None
    llm: Mapping[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        """Refuses now what no model could be loaded with."""
        if self.quantize:
            as_mix(self.quantize)
        for name in ("type_k", "type_v"):
            as_type(self.llm.get(name, "f16"), ENCODABLE)

    def load_alone(self, source: str) -> Engine:
        """The model of a server that has no other, downloaded and ready."""
        engine: Engine
        if is_encoder(source):
            engine = self.open_encoder(source)
        else:
            engine = self.open_llm(source)
            fetch_tower(engine.model)
            _study_calls(engine)
        warm_up(engine)
        prepare_grammars(engine)
        return engine

    def open_encoder(self, source: str) -> Encoder:
        """No weight is read yet."""
        if self.lora:
            raise ValueError("--lora is not supported for an encoder")
        if self.mmproj:
            raise ValueError("--mmproj is not supported for an encoder")
        return Encoder(source, quantize=self.quantize, n_threads=self.llm.get("n_threads"))

    def open_llm(self, source: str, *, cache_budget: int | None = None) -> LLM:
        """No weight is read yet. `cache_budget` is for the cache and the snapshots together."""
        model = load(source, quantize=self.quantize, repack=self.repack, lora=self.lora, mmproj=self.mmproj)
        if self.chat_template:
            model.tokenizer.chat_template = self.chat_template
        options = dict(self.llm)
        if cache_budget is not None:
            options["cache_budget"] = cache_budget
            options["snapshot_bytes"] = min(SNAPSHOT_BYTES, cache_budget // 2)
        return LLM(model, **options)


def fetch_tower(model: Model) -> None:
    """Downloads the vision tower now, since no request may. Without it, the model still serves text."""
    try:
        if model.sees:
            _ = model.tower
    except ModelError as error:
        logging.getLogger("pyggml.server").warning("pictures will be refused: %s", error)


def warm_up(engine: Engine) -> None:
    """Compiles and packs now, so that no step of a request has to."""
    if isinstance(engine, Encoder):
        query = "Hello" if engine.is_reranker else None
        engine.run(engine.tokenize(["Hello"], query=query, truncate=True))
        return
    engine.generate("Hello" if engine.tokenizer.available else [0], max_tokens=2)
    engine.forget()


def _study_calls(llm: LLM) -> None:
    """Warns if tools get the generic format. For a model that comes and goes, a request with tools does that."""
    with contextlib.suppress(Error, ValueError):
        prepare_chat(llm.tokenizer, [{"role": "user", "content": "Hello"}], tools=[{"name": "greet"}])


def prepare_grammars(engine: Engine) -> None:
    """Holds the GIL for long, so no stream should be waiting. Otherwise the first request with a grammar does it."""
    if isinstance(engine, LLM):
        with contextlib.suppress(Error):
            constraint.engine(engine.tokenizer)


def most_bytes(engine: Engine, weight_bytes: int) -> int:
    """About what the model takes once its cache is full."""
    total = weight_bytes + min(weight_bytes // 2, _MAX_GRAPH_BYTES)
    if isinstance(engine, Encoder):
        return total + _BYTES_PER_WORD * len(engine.tokenizer.vocabulary.tokens)
    total += _BYTES_PER_WORD * engine.model.n_vocab
    total += engine.context.cache.k_bytes + engine.context.cache.v_bytes
    store = decoder_of(engine.context).store
    total += store.size.n_ctx * store.size.n_ubatch * _MASK_BYTES
    if store.states:
        total += store.states.most_bytes(store.size.n_seq_max)
    return total

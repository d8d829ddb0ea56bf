"""A loaded model: its weights, its architecture and its tokenizer. All that changes while it runs is in a `Context`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pyggml.errors import Error, ModelError
from pyggml.formats import ModelFiles, open_model
from pyggml.formats.settings import Settings
from pyggml.graph.graph import MAX_THREADS, default_threads
from pyggml.graph.leaves import tensor
from pyggml.graph.types import ENCODABLE, Type, as_type
from pyggml.kv.layouts import CacheSize
from pyggml.kv.store import MAX_POSITION, Store
from pyggml.nn.step import Hook
from pyggml.nn.transformer import Transformer
from pyggml.nn.weights import Weights, refuse_leftovers
from pyggml.runtime.arguments import count, token_ids
from pyggml.runtime.context import Context
from pyggml.runtime.decoder import Decoder
from pyggml.runtime.graphs import Floats

if TYPE_CHECKING:
    from models import ARCHITECTURES  # mypy knows the package by its folder's name
    from pyggml.text import Tokenizer
else:
    from pyggml_models import ARCHITECTURES

_TABLE_BYTES_PER_CELL = 24


def load(source: str | os.PathLike[str], *, quantize: Type | str | None = None, repack: bool = True) -> Model:
    """The model in a GGUF file, a checkpoint's folder or a hub repository. Weights are read when first used.

    `quantize` converts the matrices, for example to "q8_0" or "q4_0". Without `repack` they are used where they lie
    in the mapped file: slower, but the system can page them in and out, so a model near the size of memory still runs.
    """
    model = Model(open_model(source, quantize=quantize), repack=repack)
    absolute = os.path.abspath(source) if os.path.exists(source) else source
    model._reload = functools.partial(load, absolute, quantize=quantize, repack=repack)
    return model


class Model:
    """Weights that any number of contexts and threads may share. Make one with `load`.

    `metadata` has the model's settings under GGUF's keys. Pickling sends only where to load it from.
    """

    def __init__(self, files: ModelFiles, *, repack: bool = True) -> None:
        if not isinstance(files, ModelFiles):
            raise TypeError("get a model with pyggml.load(source)")
        name = Settings(files.metadata, files.name).get("general.architecture", str)
        if name not in ARCHITECTURES:
            raise ModelError(
                f"{files.name}: the architecture {name!r:.60} is not supported; these are: {', '.join(ARCHITECTURES)}. "
                "pyggml_models.register adds your own"
            )
        weights = Weights(files, repack=repack)
        network = ARCHITECTURES[name](weights)
        refuse_leftovers(weights)

        self.name, self.metadata = files.name, files.metadata
        self.n_vocab, self.n_embd, self.n_layer = network.n_vocab, network.n_embd, len(network.blocks)
        self._layouts = [block.layout for block in network.blocks]
        self.paths = files.paths
        self.bytes_per_token = _bytes_per_token(files, weights)
        self._loaded: tuple[ModelFiles, Transformer] | None = files, network
        self._reload: functools.partial[Model] | None = None

    def _open(self) -> tuple[ModelFiles, Transformer]:
        if (loaded := self._loaded) is None:
            raise Error(f"the model {self.name!r} is closed; load it again")
        return loaded

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, built when it is first used."""
        from pyggml.text import Tokenizer

        return Tokenizer(self._open()[0])

    def embed(self, ids: Iterable[int]) -> Floats:
        """The tokens' embeddings as the first layer receives them, `(n, n_embd)`."""
        tokens = np.array(token_ids(ids, self.n_vocab), np.int32)
        return self._open()[1].embed(tensor(tokens)).numpy().reshape(len(tokens), self.n_embd)

    def context(
        self,
        *,
        n_ctx: int = 4096,
        n_ubatch: int = 512,
        n_seq_max: int = 4,
        n_threads: int | None = None,
        flash_attn: bool = True,
        type_k: Type | str = "f16",
        type_v: Type | str = "f16",
        n_pad: int | None = None,
        swa_full: bool = False,
        hooks: Mapping[str, Hook] | None = None,
        snapshot_bytes: int = 1 << 30,
    ) -> Context:
        """A new, empty context with `n_ctx` cells for all its sequences, which computes `n_ubatch` tokens at a time.

        Window layers have cells for `n_seq_max` whole windows and a micro-batch, or all `n_ctx` with `swa_full`.
        K and V are f32, f16, bf16, q8_0 or q4_0. `n_kv` grows in steps of `n_pad`: 256, or 32 without `flash_attn`.
        Recurrent layers keep up to `snapshot_bytes` of earlier states, from which an `LLM` can resume a prefix.
        """
        import psutil

        size = _cache_size(n_ctx, n_ubatch, n_seq_max, type_k, type_v, swa_full)
        size = dataclasses.replace(size, snapshot_bytes=count("snapshot_bytes", snapshot_bytes, 0, 1 << 60))
        n_pad = (256 if flash_attn else 32) if n_pad is None else count("n_pad", n_pad)
        n_threads = default_threads() if n_threads is None else count("n_threads", n_threads, 1, MAX_THREADS)
        needed = sum(size.bytes(self._layouts)) + size.n_ctx * _TABLE_BYTES_PER_CELL
        if needed > (memory := psutil.virtual_memory().total):
            raise MemoryError(
                f"a cache of {size.n_ctx:,} cells takes {needed / 2**30:,.1f} GiB, but this machine has "
                f"{memory / 2**30:,.1f}; use a smaller n_ctx, or q8_0 for type_k and type_v"
            )
        network, flash_attn = self._open()[1].for_context(size.n_ctx), bool(flash_attn)
        store = Store([block.layout for block in network.blocks], size, n_pad=n_pad, flash_attn=flash_attn)
        decoder = Decoder(network, store, n_threads=n_threads, flash_attn=flash_attn, n_trained=self._n_trained())
        context = Context(self, decoder)
        if hooks:
            context.set_hooks(hooks)
        return context

    def _n_trained(self) -> int:
        """The longest sequence that the model was trained on, or that its rope was stretched to."""
        settings, name = Settings(self.metadata, self.name), self.metadata["general.architecture"]
        stretched = settings.get(f"{name}.rope.scaling.original_context_length", int, 0)
        stretched = int(stretched * settings.get(f"{name}.rope.scaling.factor", float, 1.0))
        return max(settings.get(f"{name}.context_length", int, 0) or MAX_POSITION, stretched)

    def cache_bytes(
        self,
        *,
        n_ctx: int = 4096,
        n_ubatch: int = 512,
        n_seq_max: int = 4,
        type_k: Type | str = "f16",
        type_v: Type | str = "f16",
        swa_full: bool = False,
    ) -> tuple[int, int]:
        """The bytes of K and of V that a context with these options would take."""
        return _cache_size(n_ctx, n_ubatch, n_seq_max, type_k, type_v, swa_full).bytes(self._layouts)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells models apart for saved states, by their settings and by samples from every weight."""
        files = self._open()[0]
        prefix = f"{files.metadata['general.architecture']}."
        settings = [
            (key, np.asarray(value).tolist()) for key, value in files.metadata.items() if key.startswith(prefix)
        ]
        digest = hashlib.sha256(repr(sorted(settings)).encode())
        for name, stored in sorted(files.tensors.items()):
            data = stored.read()
            digest.update(f"{name} {stored.type} {list(stored.ne)}".encode())
            for start in range(0, len(data), max(256, len(data) // 16)):
                digest.update(data[start : start + 256].data)
        return digest.hexdigest()

    def close(self) -> None:
        """Lets the weights go. Contexts that exist keep them, and can still decode."""
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reload is None:
            raise TypeError("only a model from pyggml.load can be pickled")
        return self._reload, ()

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.metadata['general.architecture']}, {self.n_layer} layers of {self.n_embd}>"


def _bytes_per_token(files: ModelFiles, weights: Weights) -> tuple[int, int]:
    """The weights that a step reads once for all its tokens, and the experts' that each token reads for itself."""
    output = "output.weight" if "output.weight" in files.tensors else "token_embd.weight"
    read = {name: t.nbytes for name, t in files.tensors.items() if "token_embd" not in name or name == output}
    experts = sum(size for name, size in read.items() if "_exps." in name)
    n_used, n_expert = (weights.setting(key, int, 0) for key in ("expert_used_count", "expert_count"))
    return sum(read.values()) - experts, experts * n_used // max(n_expert, 1)


def _cache_size(
    n_ctx: int, n_ubatch: int, n_seq_max: int, type_k: Type | str, type_v: Type | str, swa_full: bool
) -> CacheSize:
    n_ctx = count("n_ctx", n_ctx, 1, MAX_POSITION - 1)
    return CacheSize(
        n_ctx=n_ctx,
        n_ubatch=min(count("n_ubatch", n_ubatch), n_ctx),
        n_seq_max=count("n_seq_max", n_seq_max),
        type_k=as_type(type_k, ENCODABLE),
        type_v=as_type(type_v, ENCODABLE),
        swa_full=bool(swa_full),
    )

"""Loading a model, and making contexts for it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pyggml.formats import ModelFiles, open_model
from pyggml.formats.mixes import as_mix
from pyggml.formats.towers import TowerSource
from pyggml.graph.graph import MAX_THREADS
from pyggml.graph.types import ENCODABLE, Type, as_type
from pyggml.kv.layouts import NO_LIMIT, CacheLayout, CacheSize, Layout, StateLayout
from pyggml.kv.store import MAX_POSITION, Store
from pyggml.nn.draft_head import DraftHead
from pyggml.nn.step import Hook
from pyggml.runtime.arguments import count, real
from pyggml.runtime.context import Context
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.head_runner import layouts_of
from pyggml.runtime.inspect.interventions import Interventions
from pyggml.runtime.lengths import MEMORY_SHARE, Lengths, default_lengths, given_lengths
from pyggml.runtime.loaded import LoadedModel
from pyggml.system.cores import available_memory, default_threads

SNAPSHOT_BYTES = 1 << 30
_TABLE_BYTES_PER_CELL = 24
_USUAL_WHOLE_PICTURE = 280  # tokens: Gemma 4's by default, and more than Gemma 3's
_MASK_BYTES = 6  # for a token and a cell, in F32 and in F16


class ContextOptions(TypedDict, total=False):
    """The keywords of `Model.context`, which `LLM` passes on."""

    n_ctx: int | None
    n_ubatch: int
    n_seq_max: int
    n_threads: int | None
    flash_attn: bool
    type_k: Type | str
    type_v: Type | str
    n_pad: int | None
    swa_full: bool
    hooks: Mapping[str, Hook] | None
    snapshot_bytes: int
    memory_share: float
    cache_budget: int | None
    draft_head: bool | DraftHead


def load(
    source: str | os.PathLike[str],
    *,
    quantize: Type | str | None = None,
    repack: bool | None = None,
    lora: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | Literal[False] | None = None,
) -> Model:
    """The model in a GGUF file, a checkpoint's folder or a hub repository. Weights are read when first used.

    `quantize` converts the matrices, for example to "q8_0" or "q4_0". `lora` is an adapter: a PEFT folder, a hub id or
    a GGUF file. With `repack=False` weights are used where they lie in the mapped file: slower, but the system can page
    them in and out. That is the default for a model that does not fit the free memory.
    `mmproj` is the GGUF file of a vision tower, or False for none. By default one is looked for at the first picture.
    """
    files = open_model(source, quantize=quantize, lora=lora)
    tower = TowerSource(files, mmproj, mix=None if quantize is None else as_mix(quantize), lora=lora)
    if repack is None and quantize:  # converted weights cannot be paged
        repack = True
    model = Model(files, repack=repack, tower=tower)
    model._reload = functools.partial(
        load, _absolute(source), quantize=quantize, repack=repack, lora=_absolute(lora), mmproj=_absolute(mmproj)
    )
    return model


def _absolute(name: Any) -> Any:
    """The same source, for a process in another folder."""
    return os.path.abspath(name) if name and os.path.exists(name) else name


class Model(LoadedModel):
    """Weights that any number of contexts and threads may share. Make one with `load`.

    `metadata` has the model's settings under GGUF's keys, and `tokenizer` reads its vocabulary when it is first used.
    Pickling sends only where to load it from.
    """

    def __init__(self, files: ModelFiles, *, repack: bool | None = None, tower: TowerSource | None = None) -> None:
        super().__init__(files, repack=repack, tower=tower)
        self._layouts = [block.layout for block in self.network.blocks]
        self._max_positions = self.network.max_positions
        windows = {layout.window for layout in self._layouts if isinstance(layout, CacheLayout)}
        self._has_whole_pictures = any(map(self.network.sees_both_ways, windows)) and self.sees
        self._reload: functools.partial[Model] | None = None

    def context(
        self,
        *,
        n_ctx: int | None = None,
        n_ubatch: int = 512,
        n_seq_max: int = 4,
        n_threads: int | None = None,
        flash_attn: bool = True,
        type_k: Type | str = "f16",
        type_v: Type | str = "f16",
        n_pad: int | None = None,
        swa_full: bool = False,
        hooks: Mapping[str, Hook] | None = None,
        snapshot_bytes: int = SNAPSHOT_BYTES,
        memory_share: float = MEMORY_SHARE,
        cache_budget: int | None = None,
        draft_head: bool | DraftHead = True,
    ) -> Context:
        """A new, empty context with `n_ctx` cells for all its sequences, which computes `n_ubatch` tokens at a time.

        Without `n_ctx`, or with 0, a sequence may have the model's trained length, lowered until the cache fits in
        `memory_share` of the memory that the weights leave free, or in `cache_budget` bytes if those are given.
        Window layers have cells for `n_seq_max` whole windows and a micro-batch, or all `n_ctx` with `swa_full`.
        K and V are f32, f16, bf16, q8_0 or q4_0. `n_kv` grows in steps of `n_pad`: 256, or 32 without `flash_attn`.
        Recurrent layers keep up to `snapshot_bytes` of earlier states, from which an `LLM` can resume a prefix.
        The model's own `draft_head`, if it has one, follows every token, so that it can draft or be traced.
        """
        head = self._head_for(draft_head)
        layouts = self._layouts + layouts_of(head)
        options = _cache_options(n_ubatch, n_seq_max, type_k, type_v, swa_full, snapshot_bytes)
        if cache_budget is not None:
            cache_budget = count("cache_budget", cache_budget, 0, 1 << 60)
        lengths = self._lengths(n_ctx, layouts, options, real("memory_share", memory_share, 0, 1), cache_budget)
        size = dataclasses.replace(self._sized(options, lengths.n_ctx), short_length=self._short_length(n_ctx))
        n_threads = default_threads() if n_threads is None else count("n_threads", n_threads, 1, MAX_THREADS)
        flash_attn = bool(flash_attn)
        if n_pad is None:
            n_pad = 256 if flash_attn else 32
        n_pad = count("n_pad", n_pad)
        _check_memory(size, layouts)

        network = self.network
        long_layouts = [block.layout for block in network.long.blocks] if network.long else []
        store = Store(
            layouts,
            size,
            n_pad=n_pad,
            flash_attn=flash_attn,
            long_layouts=long_layouts,
            n_head_layer=len(layouts) - self.n_layer,
        )
        interventions = Interventions(store)
        decoder = Decoder(
            network,
            store,
            interventions,
            self,
            n_threads=n_threads,
            flash_attn=flash_attn,
            n_trained=self._n_trained or MAX_POSITION,
            rounded=self._is_quantized,  # which round activations to 8 bits, so attention in 16 loses nothing
            head=head,
        )
        context = Context(self, decoder, interventions, lengths)
        if hooks:
            context.set_hooks(hooks)
        return context

    def cache_bytes(
        self,
        *,
        n_ctx: int | None = None,
        n_ubatch: int = 512,
        n_seq_max: int = 4,
        type_k: Type | str = "f16",
        type_v: Type | str = "f16",
        swa_full: bool = False,
        draft_head: bool | DraftHead = True,
    ) -> tuple[int, int]:
        """The bytes of K and of V that a context with these options would take."""
        options = _cache_options(n_ubatch, n_seq_max, type_k, type_v, swa_full, SNAPSHOT_BYTES)
        layouts = self._layouts + layouts_of(self._head_for(draft_head))
        return self._sized(options, self._lengths(n_ctx, layouts, options, MEMORY_SHARE).n_ctx).bytes(layouts)

    def _head_for(self, draft_head: bool | DraftHead) -> DraftHead | None:
        if isinstance(draft_head, DraftHead):
            return draft_head
        if not isinstance(draft_head, bool):
            raise TypeError(f"draft_head must be True or False, not {draft_head!r:.40}; give a file as an LLM's draft=")
        return self.draft_head if draft_head else None

    def _lengths(
        self,
        n_ctx: int | None,
        layouts: Sequence[Layout],
        options: CacheSize,
        memory_share: float,
        cache_budget: int | None = None,
    ) -> Lengths:
        n_ctx = 0 if n_ctx is None else count("n_ctx", n_ctx, 0, MAX_POSITION - 1)
        if n_ctx:
            return given_lengths(n_ctx, self._max_positions)

        def bytes_of(n_cells: int) -> int:
            size = self._sized(options, n_cells)
            per_cell = _TABLE_BYTES_PER_CELL + size.n_ubatch * _MASK_BYTES
            return sum(size.bytes(layouts)) + n_cells * per_cell

        free_bytes = min(self._bytes_left_by_weights, available_memory())
        if cache_budget is not None:
            free_bytes = cache_budget
            memory_share = 1
        if any(isinstance(layout, StateLayout) for layout in self._layouts):
            free_bytes -= options.snapshot_bytes
        return default_lengths(self._max_positions or self._n_trained, bytes_of, memory_share * free_bytes)

    def _sized(self, options: CacheSize, n_ctx: int) -> CacheSize:
        n_ubatch = min(options.n_ubatch, n_ctx)
        n_together = _USUAL_WHOLE_PICTURE if self._has_whole_pictures else 0
        return dataclasses.replace(options, n_ctx=n_ctx, n_ubatch=n_ubatch, n_together=n_together)

    def _short_length(self, n_ctx: int | None) -> int:
        """Up to which length a sequence runs on the ordinary network. As in llama.cpp, an `n_ctx` decides for all."""
        network = self.network
        if network.long is None:
            return NO_LIMIT
        if not n_ctx:
            return network.short_length
        return 0 if n_ctx > network.short_length else NO_LIMIT

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reload is None:
            raise TypeError("only a model from pyggml.load can be pickled")
        return self._reload, ()


def _check_memory(size: CacheSize, layouts: Sequence[Layout]) -> None:
    import psutil

    needed = sum(size.bytes(layouts)) + size.n_ctx * _TABLE_BYTES_PER_CELL
    memory = psutil.virtual_memory().total
    if needed > memory:
        raise MemoryError(
            f"a cache of {size.n_ctx:,} cells takes {needed / 2**30:,.1f} GiB, but this machine has "
            f"{memory / 2**30:,.1f}; use a smaller n_ctx, or q8_0 for type_k and type_v"
        )


def _cache_options(
    n_ubatch: int, n_seq_max: int, type_k: Type | str, type_v: Type | str, swa_full: bool, snapshot_bytes: int
) -> CacheSize:
    """The checked options, for a cache that has no cells yet."""
    return CacheSize(
        n_ctx=0,
        n_ubatch=count("n_ubatch", n_ubatch),
        n_seq_max=count("n_seq_max", n_seq_max),
        type_k=as_type(type_k, ENCODABLE),
        type_v=as_type(type_v, ENCODABLE),
        swa_full=bool(swa_full),
        snapshot_bytes=count("snapshot_bytes", snapshot_bytes, 0, 1 << 60),
    )

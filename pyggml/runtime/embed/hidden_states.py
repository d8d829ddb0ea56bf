"""The last hidden states of whole texts, which are packed end to end into batches, with no padding."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pyggml.graph.graph import Graph
from pyggml.graph.leaves import tensor
from pyggml.graph.storage import Arena
from pyggml.graph.tensor import Tensor
from pyggml.nn.bidirectional import BAND, Bidirectional, Texts
from pyggml.runtime.context import Context, decoder_of
from pyggml.runtime.forward.graphs import Outputs
from pyggml.runtime.forward.run import Floats, Run
from pyggml.runtime.model import Model
from pyggml.text.tokens.framing import Tokens

BATCH_TOKENS = 512
MAX_GRAPHS = 64
MAX_SEQUENCES = 16  # in a decoder's batch, since each may hold a recurrent state

_HIDDEN = Outputs(logits=False, hidden=True)


def pack(lengths: Sequence[int], size: int, max_texts: int) -> Iterator[list[int]]:
    """Batches of indices. Each takes the longest text that still fits, so nearly all have exactly `size` tokens."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(lengths))):
        waiting[lengths[index]].append(index)
    sizes = sorted(waiting)
    while sizes:
        batch: list[int] = []
        room = max(size, sizes[-1])  # a longer text goes alone
        while len(batch) < max_texts:
            n_fitting = bisect.bisect_right(sizes, room)
            if not n_fitting:
                break
            length = sizes[n_fitting - 1]
            batch.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                del sizes[n_fitting - 1]
        yield batch


class BandMasks:
    """The masks of window layers, by reach. Each has only the keys near a band's queries, so it grows as the text."""

    def __init__(self, max_tokens: int) -> None:
        self._max_bands = -(-max_tokens // BAND)
        self._masks: dict[int, NDArray[np.float16]] = {}  # (bands, 1, queries, keys)

    def leaf(self, n_tokens: int, reach: int) -> Tensor:
        """The input that `fill` sets."""
        if reach not in self._masks:
            self._masks[reach] = np.zeros((self._max_bands, 1, BAND, reach + BAND + reach), np.float16)
        return tensor(self._masks[reach][: -(-n_tokens // BAND)])

    def fill(self, positions: NDArray[np.int32]) -> None:
        """Lets each token see those of its own text that are within reach."""
        n_tokens = len(positions)
        n_spare = -n_tokens % BAND
        texts = np.cumsum(positions == 0, dtype=np.int32)  # numbered from 1, since padding is 0
        query_texts = np.pad(texts, (0, n_spare)).reshape(-1, BAND, 1)
        for reach, mask in self._masks.items():
            if reach >= n_tokens - 1:
                continue  # such a window hides nothing, and its mask is not read
            n_keys = mask.shape[-1]
            key_texts = sliding_window_view(np.pad(texts, (reach, n_spare + reach)), n_keys)[::BAND, None]
            distances = np.arange(n_keys) - reach - np.arange(BAND)[:, None]
            is_seen = (query_texts == key_texts) & (abs(distances) <= reach)
            mask[: len(is_seen), 0] = np.where(is_seen, np.float16(0), np.float16(-np.inf))


class BothWays:
    """Runs an encoder. Where its texts begin is an input, so batches of one size share a planned graph."""

    max_texts = BATCH_TOKENS

    def __init__(self, network: Bidirectional, max_tokens: int, n_threads: int) -> None:
        self.batch_tokens = min(BATCH_TOKENS, network.short_length or BATCH_TOKENS)
        self._network = network
        self._n_threads = n_threads
        self._arena = Arena()
        self._inputs = np.zeros((3, max(max_tokens, BATCH_TOKENS)), np.int32)  # tokens, positions, types
        self._mask = np.zeros((BATCH_TOKENS, BATCH_TOKENS), np.float16)
        self._band_masks = BandMasks(max(max_tokens, BATCH_TOKENS))
        self._graphs: dict[tuple[int, bool], tuple[Graph, Tensor]] = {}  # least recently used first

    def __call__(self, batch: Sequence[Tokens]) -> Floats:
        """`(n_tokens, n_embd)`, which lasts until the next call."""
        n_tokens = sum(len(text.ids) for text in batch)
        graph, hidden = self._graph(n_tokens, is_masked=len(batch) > 1)
        self._fill_inputs(batch, n_tokens)
        graph.compute(n_threads=self._n_threads)
        return graph.memory(hidden).view(np.float32).reshape(n_tokens, -1)

    def _fill_inputs(self, batch: Sequence[Tokens], n_tokens: int) -> None:
        tokens, positions, types = self._inputs
        self._mask[:n_tokens, :n_tokens] = -np.inf
        start = 0
        for text in batch:
            own = slice(start, start + len(text.ids))
            tokens[own] = text.ids
            positions[own] = np.arange(len(text.ids))
            types[own] = positions[own] >= text.n_first
            self._mask[own, own] = 0
            start = own.stop
        self._band_masks.fill(positions[:n_tokens])

    def _graph(self, n_tokens: int, *, is_masked: bool) -> tuple[Graph, Tensor]:
        """The graph for batches of this size, and its output."""
        key = (n_tokens, is_masked)
        if key in self._graphs:
            self._graphs[key] = self._graphs.pop(key)  # now the most recently used
            return self._graphs[key]
        if len(self._graphs) >= MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        tokens, positions, types = (tensor(row[:n_tokens]) for row in self._inputs)
        mask = tensor(self._mask[:n_tokens, :n_tokens]) if is_masked else None
        band_masks = functools.cache(functools.partial(self._band_masks.leaf, n_tokens))  # the layers share each
        hidden = self._network.encode(Texts(tokens, positions, types, mask, band_masks))
        self._graphs[key] = Graph(hidden, _arena=self._arena), hidden
        return self._graphs[key]


class Causal:
    """Runs a decoder, with a sequence for each text, in a cache that grows to fit the longest."""

    batch_tokens = BATCH_TOKENS
    max_texts = MAX_SEQUENCES

    def __init__(self, model: Model, n_threads: int) -> None:
        self._model = model
        self._n_threads = n_threads
        self._n_ctx = 0
        self._context: Context | None = None

    def __call__(self, batch: Sequence[Tokens]) -> Floats:
        """`(n_tokens, n_embd)`."""
        n_tokens = sum(len(text.ids) for text in batch)
        if self._context is None or n_tokens > self._n_ctx:
            self._context = None
            self._n_ctx = n_tokens + -n_tokens % BATCH_TOKENS  # whole batches
            self._context = self._model.context(n_ctx=self._n_ctx, n_seq_max=MAX_SEQUENCES, n_threads=self._n_threads)
        runs = [Run(seq, text.ids, len(text.ids)) for seq, text in enumerate(batch)]
        parts: list[Floats] = []
        try:
            decoder_of(self._context).decode(runs, _HIDDEN, lambda graph, _: parts.append(graph.hidden()))
        finally:
            for run in runs:
                self._context.cache.seq_rm(run.seq)
        return np.concatenate(parts)

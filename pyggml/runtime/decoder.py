"""Runs tokens through a network: cuts them into micro-batches, fills the inputs, and reuses planned graphs."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.graph import ops
from pyggml.graph.graph import Graph
from pyggml.graph.leaves import new_tensor
from pyggml.graph.storage import Arena
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F16, F32, I32, I64, Type
from pyggml.kv.store import Store
from pyggml.nn.step import Hook, LayerCache, Step, Taps
from pyggml.nn.transformer import Transformer

MAX_PLANS = 12

Floats = NDArray[np.float32]


class Run(NamedTuple):
    """Tokens to append to one sequence. The logits of the last `n_logits` are wanted."""

    seq: int
    tokens: array[int]
    n_logits: int
    embeddings: Floats | None = None  # if given, they take the place of the tokens in every run of the batch


class Outputs(NamedTuple):
    """What a graph computes besides the cache's new rows."""

    logits: bool = True
    n_best: int = 0  # the ids of this many largest logits of each row
    traced: tuple[str, ...] = ()


class Plan:
    """The graph for one shape of micro-batch. Its results last until the next one runs."""

    def __init__(self, graph: Graph, logits: Tensor, best: Tensor | None, taps: Taps, masks: list[Floats]) -> None:
        self.graph, self.traced, self.masks = graph, taps.tensors, masks
        self._logits, self._best = logits, best

    def logits(self) -> Floats:
        """`(n_logits, n_vocab)`, in place."""
        return self.graph.memory(self._logits).view(np.float32).reshape(self._logits.ne[1], -1)

    def best(self, row: int) -> tuple[list[float], list[float]]:
        """The ids and the logits of a row's best tokens, best first."""
        assert self._best is not None
        n = self._best.ne[0] // 2
        values: list[Any] = self.graph.memory(self._best).data.cast("f")[2 * n * row : 2 * n * (row + 1)].tolist()
        return values[:n], values[n:]


Collector = Callable[[Plan, Sequence[Run]], None]


class _Input:
    """A leaf that every plan views the start of, and a quick way to write to it."""

    def __init__(self, type: Type, n: int, name: str) -> None:
        self.leaf = new_tensor(type, n, name=name)
        self.array: NDArray[Any] = self.leaf.memory.view(type.dtype)
        self.items = self.leaf.memory.data.cast("q" if type is I64 else "i")


class Decoder:
    """The machinery behind a `Context`. It trusts its arguments, and expects the caller to hold the store's lock."""

    def __init__(self, network: Transformer, store: Store, *, n_threads: int, flash_attn: bool) -> None:
        self.network, self.store = network, store
        self.n_ubatch, self._n_threads, self._flash_attn = store.size.n_ubatch, n_threads, flash_attn
        self._hooks: Mapping[str, Sequence[Hook]] = {}
        self._arena = Arena()
        self._plans: dict[object, Plan] = {}  # least recently used first

        n = self.n_ubatch
        self._tokens, self._positions = _Input(I32, n, "inp_tokens"), _Input(I32, n, "inp_pos")
        self._wanted = _Input(I32, n, "inp_out_ids")
        self._embeddings = _Input(F32, n * network.n_embd, "inp_embeddings")
        self._tables = list(store.tables.values())
        self._cells = [_Input(I64, n, "inp_cells") for _ in self._tables]
        self._masks = [_Input(F32, n * table.size, "kq_mask") for table in self._tables]  # pages cost only when used

    def set_hooks(self, hooks: Mapping[str, Sequence[Hook]]) -> None:
        """Replaces the hooks, if a graph can be built with them."""
        self.sample_graph(hooks)
        self._hooks = hooks
        self._plans.clear()
        self.store.forget()

    def sample_graph(self, hooks: Mapping[str, Sequence[Hook]]) -> dict[str, Tensor]:
        """Every named tensor of a graph for two tokens, which is built but not run."""
        taps, n_kv = Taps(hooks, ()), [table.n_kv(self.store.n_pad) for table in self._tables]
        cells, masks = [new_tensor(I64, 2) for _ in n_kv], [new_tensor(F16, n, 2) for n in n_kv]
        step = Step(new_tensor(I32, 2), self._layer_caches(cells, masks, False, taps, []), None, taps)
        self.network(new_tensor(F32, self.network.n_embd, 2), step)
        return taps.tensors

    def decode(self, runs: Sequence[Run], outputs: Outputs, collect: Collector | None = None) -> Plan:
        """Appends the runs, wholly or not at all. Calls `collect` after each micro-batch; gives the last plan."""
        store = self.store
        n_tokens, starts = 0, {}
        for run in runs:
            n_tokens += len(run.tokens)
            starts[run.seq] = store.full.next_position(run.seq)
        batches = [runs] if n_tokens <= self.n_ubatch else list(_micro_batches(runs, self.n_ubatch))
        if store.recycling or store.full.n_used + n_tokens > store.full.size:
            store.reserve([{run.seq: len(run.tokens) for run in batch} for batch in batches], n_tokens)
        try:
            for batch in batches:
                plan = self._compute(batch, outputs)
                if collect:
                    collect(plan, batch)
        except BaseException:
            store.roll_back(starts)
            raise
        return plan

    def _compute(self, runs: Sequence[Run], outputs: Outputs) -> Plan:
        store, tables = self.store, self._tables
        for table in store.recycling:
            table.recycle(sum(len(run.tokens) for run in runs), store.next_positions())

        start = n_logits = 0
        for seq, tokens, n_wanted, embeddings in runs:
            end, position = start + len(tokens), store.full.next_position(seq)
            for table, cells in zip(tables, self._cells, strict=True):
                cells.items[start:end] = table.append(seq, position, tokens)
            self._tokens.items[start:end] = tokens
            for row in range(start, end):
                self._positions.items[row] = position + row - start
            for row in range(end - n_wanted, end):
                self._wanted.items[n_logits] = row
                n_logits += 1
            if embeddings is not None:
                self._embeddings.array.reshape(self.n_ubatch, -1)[start:end] = embeddings
            start = end

        key: tuple[Any, ...] = (
            start,
            n_logits,
            embeddings is None,
            outputs,
            *[table.n_kv(store.n_pad) for table in tables],
        )
        plan = self._plans.pop(key, None) or self._build(*key)
        self._plans[key] = plan
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]

        start = 0
        for run in runs:
            end = start + len(run.tokens)
            for table, mask in zip(tables, plan.masks, strict=True):
                table.fill_mask(mask[start:end], run.seq)
            start = end
        plan.graph.compute(self._n_threads)
        return plan

    def _build(self, n_tokens: int, n_logits: int, from_tokens: bool, outputs: Outputs, *n_kv: int) -> Plan:
        network, taps = self.network, Taps(self._hooks, outputs.traced)
        writes: list[Tensor] = []
        cells = [cells.leaf.view_1d(n_tokens) for cells in self._cells]
        masks = [
            mask.leaf.view_1d(n * n_tokens).reshape(n, n_tokens).cast(F16)
            for mask, n in zip(self._masks, n_kv, strict=True)
        ]
        wanted = self._wanted.leaf.view_1d(n_logits) if 0 < n_logits < n_tokens else None
        caches = self._layer_caches(cells, masks, self._flash_attn, taps, writes)
        if from_tokens:
            x = network.embed(self._tokens.leaf.view_1d(n_tokens))
        else:
            x = self._embeddings.leaf.view_1d(network.n_embd * n_tokens).reshape(network.n_embd, n_tokens)
        logits = network(x, Step(self._positions.leaf.view_1d(n_tokens), caches, wanted, taps))

        # Without logits, the graph ends at the last block's writes.
        results = [logits] if n_logits and outputs.logits else []
        best = _shortlist(logits, outputs.n_best) if results and outputs.n_best else None
        results += [] if best is None else [best]
        graph = Graph(*results, *(taps.tensors[name] for name in outputs.traced), *writes, arena=self._arena)
        rows = [mask.array[: n * n_tokens].reshape(n_tokens, n) for mask, n in zip(self._masks, n_kv, strict=True)]
        return Plan(graph, logits, best, taps, rows)

    def _layer_caches(
        self, cells: list[Tensor], masks: list[Tensor], flash: bool, taps: Taps, writes: list[Tensor]
    ) -> list[LayerCache]:
        """Layers with the same window share their cell indices and their mask."""
        inputs = dict(zip(self.store.tables, zip(cells, masks, strict=True), strict=True))
        return [
            LayerCache(index, layer, *inputs[layer.layout.window], flash, taps, writes)
            for index, layer in enumerate(self.store.layers)
        ]


def _shortlist(logits: Tensor, n: int) -> Tensor:
    """For each row, the ids of the `n` largest logits and then those logits, all as F32, which holds any id exactly."""
    ids = ops.top_k(logits, n)
    return ops.concat(ids.cast(F32), ops.get_rows(logits.reshape(1, *logits.ne[:2]), ids).reshape(*ids.ne))


def _micro_batches(runs: Sequence[Run], size: int) -> Iterator[list[Run]]:
    batch: list[Run] = []
    room = size
    for seq, tokens, n_logits, embeddings in runs:
        start = 0
        while start < len(tokens):
            end = min(start + room, len(tokens))
            n_wanted = max(0, end - max(start, len(tokens) - n_logits))
            batch.append(Run(seq, tokens[start:end], n_wanted, None if embeddings is None else embeddings[start:end]))
            room, start = room - (end - start), end
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch

"""Runs tokens through a network: cuts them into micro-batches, fills the inputs, and reuses planned graphs.

A pass over the weights empties the CPU's caches, so each line here that runs at every step costs about a microsecond,
and a NumPy call or a comprehension several. Hence the plain loops and the memoryviews.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from pyggml.nn.step import Hook, Pass, Step
from pyggml.nn.transformer import Transformer

MAX_PLANS = 32

Floats = NDArray[np.float32]


@dataclass(slots=True)
class Run:
    """Tokens to append to one sequence. The logits of the last `n_logits` are wanted."""

    seq: int
    tokens: array[int]
    n_logits: int
    embeddings: Floats | None = None  # if given, they take the place of the tokens in every run of the batch


class Outputs(NamedTuple):
    """What a graph computes besides the cache's new rows."""

    logits: bool = True
    n_best: int = 0  # this many of each row's largest logits, and their ids
    traced: tuple[str, ...] = ()


class _Buffer:
    """A flat leaf, and its `items` in place."""

    def __init__(self, type: Type, n: int, name: str) -> None:
        self.leaf = new_tensor(type, n, name=name)
        self.array: NDArray[Any] = self.leaf.memory.view(type.dtype)
        self.items: Any = self.leaf.memory.data.cast("q" if type is I64 else "i" if type is I32 else "f")

    def first(self, n: int, n_rows: int = 1) -> Tensor:
        """Its start, as `[n, n_rows]`."""
        return self.leaf.view_2d(n, n_rows, n * self.leaf.nb[0])


class Plan:
    """The graph for one shape of micro-batch. Its results last until the next one runs."""

    def __init__(self, logits: Tensor, outputs: Outputs, shared: Pass, arena: Arena) -> None:
        self.graph, self.traced = Graph(_arena=arena), shared.tensors
        self._logits, self._n_best = logits, outputs.n_best
        if outputs.logits:
            self.graph.expand(logits)
        if outputs.logits and outputs.n_best:
            n_vocab, n_rows = logits.ne[:2]
            ids = ops.top_k(logits, outputs.n_best)
            values = ops.get_rows(logits.reshape(1, n_vocab, n_rows), ids)
            self._ids, self._values = _Buffer(I32, ids.nelements, "best_ids"), _Buffer(F32, ids.nelements, "best")
            self.graph.expand(ops.cpy(ids, self._ids.leaf), ops.cpy(values, self._values.leaf))
        # With neither logits nor traces, the graph ends at the last block's writes to the cache.
        self.graph.expand(*(shared.tensors[name] for name in outputs.traced), *shared.writes)

    def logits(self) -> Floats:
        """`(n_logits, n_vocab)`, in place."""
        return self.graph.memory(self._logits).view(np.float32).reshape(self._logits.ne[1], -1)

    def best(self, row: int) -> tuple[Sequence[int], Sequence[float]]:
        """The ids and the logits of a row's best tokens, best first, in place."""
        span = slice(row * self._n_best, (row + 1) * self._n_best)
        return self._ids.items[span], self._values.items[span]


Collector = Callable[[Plan, Sequence[Run]], None]


class Decoder:
    """The machinery behind a `Context`. It trusts its arguments, and expects the caller to hold the store's lock."""

    def __init__(self, network: Transformer, store: Store, *, n_threads: int, flash_attn: bool) -> None:
        self.network, self.store = network, store
        self.n_ubatch, self._n_threads, self._flash_attn = store.size.n_ubatch, n_threads, flash_attn
        self.hooks: Mapping[str, Sequence[Hook]] = {}
        self._arena = Arena()
        self._plans: dict[object, Plan] = {}  # least recently used first

        # Every plan views the start of the same inputs. They take memory only as far as they are written.
        n = self.n_ubatch
        self._tokens, self._positions = _Buffer(I32, n, "inp_tokens"), _Buffer(I32, n, "inp_pos")
        self._wanted = _Buffer(I32, n, "inp_out_ids")
        self._embeddings = _Buffer(F32, n * network.n_embd, "inp_embeddings")
        self._tables = [
            (table, _Buffer(I64, n, "inp_cells"), _Buffer(F32, n * table.size, "kq_mask"))
            for table in store.tables.values()
        ]

    def set_hooks(self, hooks: Mapping[str, Sequence[Hook]]) -> None:
        """Replaces the hooks, if a graph can be built with them."""
        self.sample_graph(hooks)
        self._plans.clear()
        self.hooks = hooks
        self.store.forget()

    def sample_graph(self, hooks: Mapping[str, Sequence[Hook]]) -> dict[str, Tensor]:
        """Every named tensor of a graph for two tokens, which is built but not run."""
        store, shared = self.store, Pass(hooks, (), flash=False)
        inputs = {w: (new_tensor(I64, 2), new_tensor(F16, t.n_kv(store.n_pad), 2)) for w, t in store.tables.items()}
        step = Step(shared, store.layers, new_tensor(I32, 2), inputs, None)
        self.network(new_tensor(F32, self.network.n_embd, 2), step)
        return shared.tensors

    def decode(self, runs: Sequence[Run], outputs: Outputs, collect: Collector | None = None) -> Plan:
        """Appends the runs, wholly or not at all. Calls `collect` after each micro-batch; gives the last plan."""
        store, n_tokens, starts = self.store, 0, {}
        for run in runs:
            n_tokens += len(run.tokens)
            starts[run.seq] = store.full.next_position(run.seq)
        batches = (runs,) if n_tokens <= self.n_ubatch else tuple(_micro_batches(runs, self.n_ubatch))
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
        store = self.store
        for table in store.recycling:
            table.recycle(sum(len(run.tokens) for run in runs), store.next_positions())

        row = n_logits = 0
        for run in runs:
            position, end = store.full.next_position(run.seq), row + len(run.tokens)
            if run.embeddings is not None:
                self._embeddings.array.reshape(self.n_ubatch, -1)[row:end] = run.embeddings
            for token in run.tokens:
                self._tokens.items[row], self._positions.items[row] = token, position
                for table, cells, _ in self._tables:
                    cells.items[row] = table.append(run.seq, position, token)
                if row >= end - run.n_logits:
                    self._wanted.items[n_logits] = row
                    n_logits += 1
                row, position = row + 1, position + 1

        key: tuple[Any, ...] = (row, n_logits, run.embeddings is None, outputs)
        for table, _, mask in self._tables:
            n_kv, start = table.n_kv(store.n_pad), 0
            key += (n_kv,)
            for run in runs:
                end = start + len(run.tokens) * n_kv
                table.fill_mask(mask.items[start:end], run.seq, n_kv)
                start = end

        plan = self._plans.pop(key, None) or self._build(*key)
        self._plans[key] = plan
        plan.graph.compute(n_threads=self._n_threads)
        return plan

    def _build(self, n_tokens: int, n_logits: int, from_tokens: bool, outputs: Outputs, *n_kv: int) -> Plan:
        if len(self._plans) >= MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        if not self._plans and not n_logits:
            # A weight is in memory twice while it is repacked, so the largest must not be left to the last micro-batch.
            Graph(self.network.logits(new_tensor(F32, self.network.n_embd))).compute(n_threads=self._n_threads)
        network, shared = self.network, Pass(self.hooks, outputs.traced, flash=self._flash_attn)
        inputs = {  # layers with the same window share their cell indices and their mask
            table.window: (cells.first(n_tokens), mask.first(n, n_tokens).cast(F16))
            for (table, cells, mask), n in zip(self._tables, n_kv, strict=True)
        }
        wanted = self._wanted.first(n_logits) if 0 < n_logits < n_tokens else None
        if from_tokens:
            x = network.embed(self._tokens.first(n_tokens))
        else:
            x = self._embeddings.first(network.n_embd, n_tokens)
        logits = network(x, Step(shared, self.store.layers, self._positions.first(n_tokens), inputs, wanted))
        return Plan(logits, outputs if n_logits else outputs._replace(logits=False), shared, self._arena)


def _micro_batches(runs: Sequence[Run], size: int) -> Iterator[list[Run]]:
    batch: list[Run] = []
    room = size
    for run in runs:
        start, n = 0, len(run.tokens)
        while start < n:
            end = min(start + room, n)
            embeddings = None if run.embeddings is None else run.embeddings[start:end]
            batch.append(Run(run.seq, run.tokens[start:end], max(0, end - max(start, n - run.n_logits)), embeddings))
            room, start = room - (end - start), end
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch

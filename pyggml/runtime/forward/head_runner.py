"""Runs a draft head on its model's cache.

A token's cell also holds the model's final state after it, and the head's own keys, if it has any. Both follow from the
tokens so far, so they are shared, saved and taken back with the cell, and nothing else has to know of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from pyggml.graph import ops
from pyggml.graph.graph import Graph
from pyggml.graph.storage import Arena
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F16, F32, I32, I64
from pyggml.kv import room
from pyggml.kv.cells import MASKED, Integers
from pyggml.kv.layouts import CacheLayout, Layout, SharedLayout
from pyggml.kv.store import Store
from pyggml.nn.draft_head import DraftHead
from pyggml.nn.layers import Linear
from pyggml.nn.step import HIDDEN, Inputs, Pass, Step
from pyggml.runtime.forward.graphs import Outputs, PassGraph
from pyggml.runtime.forward.inputs import Buffer, InputBuffers
from pyggml.runtime.forward.run import Run

DRAFT_OUTPUT = "draft_output"  # the name of the head's logits
MAX_GRAPHS = 8


def layouts_of(head: DraftHead | None) -> list[Layout]:
    """What a head adds to the cache: its blocks' layers, and one whose keys are the model's final states."""
    if head is None:
        return []
    n_embd = head.network.n_embd
    states = CacheLayout(n_head_kv=1, k_dim=n_embd, v_dim=n_embd, v_in_k=True, shift=lambda states, _: states)
    return [*(block.layout for block in head.blocks), states]


class HeadRunner:
    """Follows a decoder's passes, and guesses between them, when it borrows their `inputs`."""

    def __init__(self, head: DraftHead, store: Store, inputs: InputBuffers, *, n_threads: int, flash: bool) -> None:
        self.head = head
        self.has_cache = head.has_cache
        self._store = store
        self._inputs = inputs
        self._n_threads = n_threads
        self._flash = flash
        self._states = store.layers[max(store.layers)]
        self._cells_before = Buffer(I32, inputs.n_rows, "inp_cells_before")
        self._wanted_cells = Buffer(I64, inputs.n_rows, "inp_wanted_cells")
        self._masks = [Buffer(F32, inputs.n_rows * table.size, "draft_mask") for table in store.tables.values()]
        self._arena = Arena()
        self._graphs: dict[object, PassGraph] = {}

    # In the model's passes

    def place(self, runs: Sequence[Run]) -> None:
        """Fills its inputs for a micro-batch that has its cells. A sequence's first token stands before itself."""
        row = 0
        n_wanted = 0
        for run in runs:
            cells = self._store.full.sequences[run.seq]
            if not self.has_cache:  # only wanted rows get a state, and another text's must not be saved with this one
                self._states.rows()["k"][cells[len(cells) - len(run.tokens) :]] = 0
            for index in range(len(cells) - len(run.tokens), len(cells)):
                self._cells_before.items[row] = cells[max(index - 1, 0)]
                row += 1
                if index >= len(cells) - run.n_logits:
                    self._wanted_cells.items[n_wanted] = cells[index]
                    n_wanted += 1

    def fill_masks(self, n_tokens: int, n_kv: Sequence[int]) -> None:
        """The model's masks, without the cell that the head does not see. Only its logits need them."""
        for (table, cells, seen), mask, n in zip(self._inputs.tables, self._masks, n_kv, strict=True):
            rows = mask.array[: n_tokens * n].reshape(n_tokens, n)
            rows[:] = seen.array[: n_tokens * n].reshape(n_tokens, n)
            if self.has_cache:
                rows[:, table.positions[:n] == 0] = MASKED
            else:
                rows[np.arange(n_tokens), cells.array[:n_tokens]] = MASKED

    def follow(self, shared: Pass, embedded: Tensor) -> None:
        """Adds to a pass that the model has built. Without `all_rows`, it just keeps the states to guess from."""
        states = shared.tensors[HIDDEN]
        inputs = shared.inputs
        if not (shared.all_rows or shared.has_logits):
            return
        is_whole = states.ne[1] == inputs.positions.ne[0]
        stored = self._store_states(states, inputs.cells[None] if is_whole else self._wanted_cells.first(states.ne[1]))
        shared.writes.append(stored)
        if shared.all_rows:
            own = self._own_pass(inputs)
            own.views = dict(shared.views)
            result, _ = self._run_head(Step(own).with_pictures(embedded), stored, own)
            shared.writes += own.writes
            shared.tap(DRAFT_OUTPUT, self.head.output(result))

    def _store_states(self, states: Tensor, cells: Tensor) -> Tensor:
        return ops.set_rows(self._states.k, self._states.rotate_k(states), cells)

    def _own_pass(self, inputs: Inputs) -> Pass:
        """One in which the head's blocks have their own masks, and names that nobody sees."""
        masks = {
            window: own.first(*mask.ne[:2]).cast(F16)
            for (window, mask), own in zip(inputs.masks.items(), self._masks, strict=True)
        }
        return Pass(self._store, inputs._replace(masks=masks, wanted=None), {}, (), flash=self._flash, all_rows=True)

    def _run_head(self, embedded: Tensor, stored: Tensor, own: Pass) -> tuple[Tensor, Tensor]:
        before = self._states.rotate_k(ops.get_rows(stored, self._cells_before.first(embedded.ne[1])))
        return self.head(embedded, before, Step(own))

    # Between them

    def guesses(
        self, seq: int, token: int, n: int, output: Linear, ids: Sequence[int], outputs: Outputs
    ) -> Iterator[PassGraph]:
        """Up to `n` passes that go on from the sequence and `token`. `output` scores `ids`, whose best comes next.

        They write to cells that are free and stay free, so there is nothing to take back.
        """
        full = self._store.full
        room.reserve_cells(self._store, n)
        free = full.free_cells(n)
        graph = self._guess_graph(output, outputs, self._show_sequence(seq, free))
        before = full.sequences[seq][-1]
        position = full.next_position(seq) - int(full.lags[before])
        for cell in free.tolist():
            self._inputs.tokens.items[0] = token
            self._inputs.positions.items[0] = position
            self._inputs.tables[0].cells.items[0] = cell
            self._cells_before.items[0] = before
            if self.has_cache:
                self._masks[0].items[cell] = 0.0
                position += 1
            graph.graph.compute(n_threads=self._n_threads)
            yield graph
            indices, _ = graph.best(0)
            token = ids[indices[0]]
            before = cell

    def _show_sequence(self, seq: int, free: Integers) -> tuple[int, ...]:
        """Writes each table's mask for the token that follows the sequence. Gives their lengths."""
        store = self._store
        position = store.full.next_position(seq)
        lengths = []
        for table, mask in zip(store.tables.values(), self._masks, strict=True):
            end = max(table.end, int(free[-1]) + 1) if table is store.full else table.end
            n_kv = min(store.n_pad << ((end - 1) // store.n_pad).bit_length(), table.size)
            oldest = position - table.window + 1 if table.window else int(self.has_cache)
            mask.array[:n_kv] = MASKED
            mask.array[table.split(seq, oldest, position)[0]] = 0
            lengths.append(n_kv)
        return tuple(lengths)

    def _guess_graph(self, output: Linear, outputs: Outputs, n_kv: tuple[int, ...]) -> PassGraph:
        key = output, outputs, n_kv
        if key not in self._graphs:
            if len(self._graphs) >= MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            logits, own = self.guess_logits(output, n_kv)
            self._graphs[key] = PassGraph(Graph(_arena=self._arena), logits, outputs, own)
        return self._graphs[key]

    def guess_logits(self, output: Linear, n_kv: Sequence[int] = ()) -> tuple[Tensor, Pass]:
        """One guess as lazy tensors: the scores that `output` gives, and the pass with its writes."""
        own = self._own_pass(self._inputs.views(1, 1, True, n_kv or [1] * len(self._masks)))
        assert own.inputs.tokens is not None
        for block in self.head.blocks:
            if isinstance(block.layout, SharedLayout):
                source = self._store.sources[block.layout.source]
                buffers = self._store.layers[source]
                own.views[source] = buffers.views(own.inputs.masks[buffers.layout.window].ne[0])
        result, state = self._run_head(self.head.embed(own.inputs.tokens), self._states.k, own)
        own.writes.append(self._store_states(state, own.inputs.cells[None]))
        return output(result), own

"""Runs tokens through a network: cuts them into micro-batches, fills the inputs, and reuses planned graphs."""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from pyggml.errors import ContextFullError, Error, ShapeError
from pyggml.graph.graph import Graph
from pyggml.graph.leaves import new_tensor
from pyggml.graph.repeats import NotRepeatableError, Repeat
from pyggml.graph.storage import Arena
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32
from pyggml.kv import reuse
from pyggml.kv.appending import Appending
from pyggml.kv.cells import CellTable
from pyggml.kv.sequence import CachedSequence
from pyggml.kv.store import MAX_POSITION, Store
from pyggml.nn.attention import WEIGHTS
from pyggml.nn.draft_head import DraftHead
from pyggml.nn.recurrent import STATES
from pyggml.nn.step import Hook, Inputs, Pass, Step
from pyggml.nn.transformer import Transformer
from pyggml.runtime.forward.folding import fold, survey
from pyggml.runtime.forward.graphs import Outputs, PassGraph
from pyggml.runtime.forward.head_runner import DRAFT_OUTPUT, HeadRunner
from pyggml.runtime.forward.inputs import InputBuffers
from pyggml.runtime.forward.picture_inputs import PictureInputs, open_mask
from pyggml.runtime.forward.run import Run, micro_batches
from pyggml.runtime.forward.sight import Seeing, Sight, Slices
from pyggml.runtime.forward.tower_runner import TOWER_PREFIX
from pyggml.vision.tiles import Tile

MAX_GRAPHS = 48
MAX_WHOLE_PICTURE = 2048  # tokens that fit a pass whatever `n_ubatch` is; rows that are not used take no memory
SHORT_STEP = 64  # up to this many tokens, planning a graph costs more than a wider mask does

Collector = Callable[[PassGraph, Sequence[Run]], None]


class Watcher(Protocol):
    """Looks at the tensors with these `names` in the middle of each pass, and may change them."""

    names: tuple[str, ...]

    def expect(self, runs: Sequence[Run], positions: NDArray[Any]) -> None:
        """Is told whose rows the next pass has."""

    def hook(self, name: str, shape: tuple[int, ...]) -> Hook:
        """What puts it into a graph."""


class Decoder:
    """The machinery behind a `Context`. It trusts its arguments, and expects the caller to hold the store's lock.

    A sequence that grows past `n_trained` positions gives a warning, once. `rounded` is as in `flash_attn_ext`.
    """

    def __init__(
        self,
        network: Transformer,
        store: Store,
        interventions: Watcher,
        model: Seeing,
        *,
        n_threads: int,
        flash_attn: bool,
        n_trained: int,
        rounded: bool,
        head: DraftHead | None = None,
    ) -> None:
        self.network = network
        self.store = store
        self.interventions = interventions
        self.hooks: Mapping[str, Sequence[Hook]] = {}
        self.sight = Sight(model, n_threads)
        self.n_ubatch = store.size.n_ubatch
        self.n_threads = n_threads
        self.n_trained = n_trained
        self.max_positions = network.max_positions or 2 * MAX_POSITION
        self._flash_attn = flash_attn
        self._rounded = rounded
        self._usual_length = min(n_trained, self.max_positions)
        self.needs_whole_pictures = any(map(network.sees_both_ways, store.tables))
        n_rows = max(self.n_ubatch, 2, MAX_WHOLE_PICTURE if self.needs_whole_pictures else 0)
        self._inputs = InputBuffers(store, n_rows, network.n_embd)
        self._picture_inputs = PictureInputs(self._inputs, store.full, has_grid=network.has_grid_positions)
        self.head = HeadRunner(head, store, self._inputs, n_threads=n_threads, flash=flash_attn) if head else None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._arena = Arena()
        self._graphs: dict[object, PassGraph] = {}  # least recently used first
        self._surveys: dict[object, list[Repeat]] = {}
        self._n_slots = 0  # of the state buffers that those graphs use

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name of every tensor that can be watched, with its shape in a graph for two tokens."""
        if not self._shapes:
            self._shapes = {name: tensor.shape for name, tensor in self._sample_graph({}).items()}
        return self._shapes

    def tower_patches(self) -> tuple[dict[str, list[Hook]], list[str]]:
        """The hooks that are on the tower's tensors now, and the names of those that have interventions."""
        hooks = {name: list(own) for name, own in self.hooks.items() if name.startswith(TOWER_PREFIX)}
        return hooks, [name for name in self.interventions.names if name.startswith(TOWER_PREFIX)]

    def look_at(self, tile: Tile, traced: Collection[str] = ()) -> Slices:
        """Runs the tower on a tile, with whatever hooks and interventions are on its tensors."""
        hooks, intervened = self.tower_patches()
        for name in intervened:
            hooks.setdefault(name, []).append(self.interventions.hook(name, self.sight.shapes[name]))
        return self.sight.runner.run(tile, hooks, traced)

    def with_network(self, network: Transformer) -> Decoder:
        """A decoder on the same cache, for a network that stores the same in it."""
        twin = copy.copy(self)
        twin.network = network
        twin._graphs = {}
        return twin

    def network_for(self, length: int) -> Transformer:
        """The one that computes a sequence of this length, which is checked."""
        if length > self._usual_length:
            self._check_length(length)
        is_long = length > self.store.size.short_length
        return self.network.long if is_long and self.network.long else self.network

    def new_sequence(self) -> CachedSequence:
        """An empty sequence in its cache."""
        return CachedSequence(self.store)

    def set_hooks(self, hooks: Mapping[str, Sequence[Hook]]) -> None:
        """Replaces the hooks, if a graph can be built with them."""
        self._sample_graph(hooks)
        self._graphs.clear()
        self.hooks = hooks
        reuse.forget(self.store)

    def decode(self, runs: Sequence[Run], outputs: Outputs, collect: Collector | None = None) -> PassGraph:
        """Appends the runs, wholly or not at all. Calls `collect` after each micro-batch; gives the last graph."""
        store = self.store
        if store.is_decoding:
            raise Error("a context cannot decode from inside its own hooks or interventions; use another context")
        n_tokens = 0
        starts = {}
        for run in runs:
            start = starts[run.seq] = store.full.next_position(run.seq)
            n_tokens += len(run.tokens)
            if start + len(run.tokens) > self._usual_length:
                self._check_length(start + len(run.tokens))
            if self.network.long:
                self._choose_network(run, start)

        batches = self._micro_batches(runs, n_tokens, outputs)
        appending = Appending(store, starts, batches, n_tokens)
        try:
            store.is_decoding = True
            for batch in batches:
                graph = self.run_pass(batch, outputs, appending)
                if collect:
                    collect(graph, batch)
            store.is_decoding = False  # not in a `finally`, which an interruption could cut short
        except BaseException:
            store.is_decoding = False
            appending.roll_back()
            raise
        return graph

    def run_pass(self, runs: Sequence[Run], outputs: Outputs, appending: Appending) -> PassGraph:
        """One micro-batch goes through the weights. This is the seam at which tests count and interrupt passes."""
        inputs = self._inputs
        intervened = self.interventions.names
        appending.recycle(runs)
        n_tokens, n_logits = inputs.place(runs, reusable=not intervened)
        if states := self.store.states:
            appending.route_states(runs, inputs.reads.items, inputs.writes.items)
            if self._n_slots != states.capacity:  # the buffers have moved
                self._graphs = {}
                self._surveys = {}
                self._n_slots = states.capacity
        if intervened:
            self.interventions.expect(runs, inputs.positions.array[:n_tokens])
        picture_width = self._picture_inputs.place(runs, n_tokens, reusable=not intervened)

        from_tokens = runs[0].embeddings is None
        is_long = runs[0].seq in self.store.long
        shape: tuple[Any, ...] = (n_tokens, n_logits, from_tokens, picture_width, is_long, outputs, intervened)
        for table_inputs in inputs.tables:
            n_kv = self._n_kv(table_inputs.table, n_tokens, outputs)
            table_inputs.fill_mask(runs, n_kv)
            if picture_width and self.network.sees_both_ways(table_inputs.table.window):
                open_mask(table_inputs, runs, n_kv)
            shape += (n_kv,)
        if self.head:
            self.head.place(runs)
            if self._watches(DRAFT_OUTPUT, outputs):
                self.head.fill_masks(n_tokens, shape[-len(inputs.tables) :])

        graph = self._graphs.pop(shape, None) or self._build(*shape)
        self._graphs[shape] = graph
        graph.graph.compute(n_threads=self.n_threads)
        return graph

    def _micro_batches(self, runs: Sequence[Run], n_tokens: int, outputs: Outputs) -> Sequence[Sequence[Run]]:
        """The runs in their order. A pass has at most `n_ubatch` tokens, and one network."""
        size = self.n_ubatch
        if self.store.states and self._watches(STATES, outputs):  # a pass shows only its last state
            size = 1
        long = self.store.long
        if n_tokens <= size and not long:
            return (runs,)
        groups = itertools.groupby(runs, lambda run: run.seq in long)
        whole = self.needs_whole_pictures
        batches = [batch for _, alike in groups for batch in micro_batches(alike, size, whole_pictures=whole)]
        if (longest := max(len(batch[0].tokens) for batch in batches)) > self._inputs.n_rows:
            raise ShapeError(
                f"a picture's {longest:,} tokens must share a pass; use a larger n_ubatch, or fewer image_max_tokens"
            )
        return batches

    def _choose_network(self, run: Run, start: int) -> None:
        """A sequence whose length now calls for the other network is computed again, as in transformers."""
        store = self.store
        length = max(start + len(run.tokens), run.length)
        should_be_long = length > store.size.short_length
        if not start:
            store.set_long(run.seq, should_be_long)
        if should_be_long == (run.seq in store.long):
            return
        tokens = array("i", reuse.tokens_of(store, run.seq).tolist())
        if not tokens or self.interventions.names:
            if not should_be_long:
                return  # the long factors can serve any length
            raise ContextFullError(
                f"past {store.size.short_length:,} tokens, this model computes a sequence again with other rope "
                f"factors, but sequence {run.seq} does not follow from its tokens alone; "
                "give a larger n_ctx than that, which uses those factors from the start"
            )
        again = self.new_sequence()
        try:
            self.decode([Run(again.number, tokens, 0, length=length)], Outputs())
            store.replace(run.seq, again.number)
        finally:
            again.discard()

    def _check_length(self, length: int) -> None:
        if length > self.max_positions:
            raise ContextFullError(
                f"a sequence would have {length:,} tokens, but this model has only {self.max_positions:,} positions; "
                "shorten it"
            )
        warnings.warn(
            f"a sequence is growing past the {self.n_trained:,} tokens that this model was trained on, "
            "where its answers get worse; shorten it, or use a model with a longer context",
            stacklevel=5,
        )
        self._usual_length = self.max_positions

    def _watches(self, kinds: str | tuple[str, ...], outputs: Outputs) -> bool:
        """Whether a hook, an intervention or a trace is on a tensor whose name starts like this."""
        if not (self.hooks or self.interventions.names or outputs.traced):
            return False
        return any(name.startswith(kinds) for name in (*self.hooks, *self.interventions.names, *outputs.traced))

    def _n_kv(self, table: CellTable, n_tokens: int, outputs: Outputs) -> int:
        """Flash attention skips hidden cells, so for short steps, which come in many sizes, `n_kv` just doubles."""
        n_pad = self.store.n_pad
        if self._flash_attn and n_tokens <= SHORT_STEP and not self._watches(WEIGHTS, outputs):
            n_doublings = ((table.end - 1) // n_pad).bit_length()
            n_pad <<= n_doublings
        return table.n_kv(n_pad)

    def _build(
        self,
        n_tokens: int,
        n_logits: int,
        from_tokens: bool,
        picture_width: int,
        is_long: bool,
        outputs: Outputs,
        intervened: tuple[str, ...],
        *n_kv: int,
    ) -> PassGraph:
        if len(self._graphs) >= MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        if not self._graphs and not n_logits:
            # A weight is in memory twice while it is repacked, so the largest must not be left to the last micro-batch.
            Graph(self.network.logits(new_tensor(F32, self.network.n_embd))).compute(n_threads=self.n_threads)

        hooks = dict(self.hooks)
        intervened = tuple(name for name in intervened if not name.startswith(TOWER_PREFIX))
        for name in intervened:
            hooks[name] = [*hooks.get(name, ()), self.interventions.hook(name, self.shapes[name])]
        traced = outputs.traced + intervened
        outputs = outputs._replace(traced=traced)
        if not n_logits:
            outputs = Outputs(logits=False, traced=traced, every_node=outputs.every_node)
        network = self.network.long if is_long and self.network.long else self.network
        inputs = self._inputs.views(n_tokens, n_logits, from_tokens, n_kv)
        inputs = self._picture_inputs.added_to(inputs, picture_width)
        if not (hooks or traced or outputs.every_node):
            with contextlib.suppress(NotRepeatableError):
                return self._build_folded(network, inputs, outputs)
        shared = self._pass(inputs, outputs, hooks, all_rows=bool(intervened))
        return PassGraph(Graph(_arena=self._arena), self._run_network(network, shared), outputs, shared)

    def _build_folded(self, network: Transformer, inputs: Inputs, outputs: Outputs) -> PassGraph:
        """The graph with one block of each kind, planned."""
        repeats = self._survey(network, inputs)
        if inputs.wanted is not None or not (outputs.logits or outputs.hidden):
            repeats = repeats[:-1]  # the last block drops rows, or ends at its writes to the cache
        if not repeats:
            raise NotRepeatableError("no two blocks are alike")
        shared = self._pass(inputs, outputs, {})
        folded = fold(network, shared, self._run_network, repeats)
        graph = Graph(*folded.roots, _arena=self._arena)
        pass_graph = PassGraph(graph, folded.logits, outputs, shared)
        graph._plan_with(folded.chain, self.n_threads)
        return pass_graph

    def _survey(self, network: Transformer, like: Inputs) -> list[Repeat]:
        from_tokens = like.tokens is not None
        picture_width = 0 if like.pictures is None else like.pictures.ne[0]
        key = network, from_tokens, picture_width
        if key not in self._surveys:
            inputs = self._sample_inputs(from_tokens=from_tokens)
            shared = self._pass(self._picture_inputs.added_to(inputs, picture_width), Outputs(), {})
            self._surveys[key] = survey(network, shared, self._run_network)
        return self._surveys[key]

    def _pass(
        self, inputs: Inputs, outputs: Outputs, hooks: Mapping[str, Sequence[Hook]], *, all_rows: bool = False
    ) -> Pass:
        if self.head:
            all_rows = all_rows or self.head.has_cache or DRAFT_OUTPUT in (*hooks, *outputs.traced)
        return Pass(
            self.store,
            inputs,
            hooks,
            outputs.traced,
            flash=self._flash_attn,
            all_rows=all_rows,
            rounded=self._rounded,
            has_logits=outputs.logits or outputs.hidden or bool(outputs.traced),
        )

    def _sample_inputs(self, *, from_tokens: bool) -> Inputs:
        n_kv = [inputs.table.n_kv(self.store.n_pad) for inputs in self._inputs.tables]
        return self._inputs.views(2, 2, from_tokens, n_kv)

    def _sample_graph(self, hooks: Mapping[str, Sequence[Hook]]) -> dict[str, Tensor]:
        """Every named tensor of a graph for two tokens, which is built but not run."""
        shared = Pass(self.store, self._sample_inputs(from_tokens=True), hooks, (), flash=False, all_rows=True)
        self._run_network(self.network, shared)
        return shared.tensors

    def _run_network(self, network: Transformer, shared: Pass) -> Tensor:
        with self._inputs.stale():
            logits = network(self._embedded(network.embed, shared.inputs), Step(shared))
            if self.head:
                self.head.follow(shared, self._embedded(self.head.head.embed, shared.inputs))
        return logits

    def _embedded(self, embed: Callable[[Tensor], Tensor], inputs: Inputs) -> Tensor:
        if inputs.tokens is None:
            return self._inputs.embeddings.first(self.network.n_embd, inputs.positions.ne[0])
        return embed(inputs.tokens)

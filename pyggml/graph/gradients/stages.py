"""A long graph, differentiated a stage at a time, so that only one stage's intermediates exist at once.

    x ──stage 0──> a ──stage 1──> b ──stage 2──> output

Going forward, each stage saves what later ones read: here `a` and `b`. Going back, it computes its intermediates again
from those. As far as a budget allows, it saves its products' results as well, and computes only the cheap ops again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pyggml.graph import ops
from pyggml.graph.gradients.backward import backward
from pyggml.graph.gradients.rules import RULES, Rule
from pyggml.graph.graph import Graph
from pyggml.graph.ops.recurrent import RECURRENT_OPS
from pyggml.graph.ops.views import VIEW_OPS
from pyggml.graph.order import depth_first
from pyggml.graph.rewriting import rebuilt
from pyggml.graph.storage import ALIGNMENT, Arena, Bytes, Storage, allocate
from pyggml.graph.tensor import Four, Tensor, raw_tensor
from pyggml.graph.types import F32, Type

_PRODUCTS = {"mul_mat", "mul_mat_id"}
_COSTLY = {*_PRODUCTS, "flash_attn_ext", *RECURRENT_OPS}


class Workspace:
    """The memory on which several `Stages` take turns: an arena, and `size` bytes for what they save."""

    def __init__(self, size: int = 1 << 30) -> None:
        self.arena = Arena()
        self._size = size
        self._blocks: list[Bytes] = []  # which take memory only as far as they are written
        self.rewind()

    def rewind(self) -> None:
        """The next leaves take the places of all earlier ones."""
        self._index = 0
        self._used = 0

    def leaf(self, type: Type, ne: Four) -> Tensor:
        """One that holds anything."""
        leaf = raw_tensor(type, ne)
        while self._index < len(self._blocks) and self._used + leaf.nbytes > self._blocks[self._index].size:
            self._index += 1
            self._used = 0
        if self._index == len(self._blocks):
            self._blocks.append(allocate(max(self._size, leaf.nbytes), huge_pages=True, sparse=True))
        memory = self._blocks[self._index][self._used : self._used + leaf.nbytes]
        leaf.storage = Storage(lambda: memory, memory.size)
        self._used += -(-leaf.nbytes // ALIGNMENT) * ALIGNMENT
        return leaf


class _Stage(NamedTuple):
    inputs: list[Tensor]  # from earlier stages
    outputs: list[Tensor]  # for later ones
    nodes: list[Tensor]


class Stages:
    """Computes `output` in stages that end at the `cuts`. `sums` has an F32 leaf for each tensor that is wanted.

    `forward` leaves the output in `result`. Given its gradient in `seed`, `backward` adds the tensors' to their sums.
    """

    def __init__(
        self,
        output: Tensor,
        cuts: Sequence[Tensor],
        sums: Mapping[Tensor, Tensor],
        workspace: Workspace,
        *,
        budget: int,
        rules: Mapping[str, Rule] = RULES,
    ) -> None:
        output = ops.cont(output) if output.base or not output.src else output
        stages = _cut_up([*cuts, output])
        workspace.rewind()
        self._workspace = workspace
        self._sums = sums
        self._rules = rules
        self._budget = budget
        self._on_a_path = _depending_on(sums, output)
        self._saved = {tensor: workspace.leaf(tensor.type, tensor.ne) for stage in stages for tensor in stage.outputs}
        self.result = self._saved[output]
        self.seed = workspace.leaf(F32, output.ne)
        self._gradients = {output: self.seed}  # of the saved tensors that later stages have dealt with
        self._spare: dict[Four, list[Tensor]] = defaultdict(list)  # the leaves of gradients that are done with

        graphs = [self._graphs_of(stage) for stage in reversed(stages)]
        self._forward = [forward for forward, _ in reversed(graphs)]
        self._backward = [back for _, back in graphs if back.outputs]

    def forward(self, n_threads: int | None) -> None:
        """Runs on the leaves' present values."""
        for graph in self._forward:
            graph.compute(n_threads=n_threads)

    def backward(self, n_threads: int | None) -> None:
        """No other stages may have run on the workspace since `forward`."""
        for graph in self._backward:
            graph.compute(n_threads=n_threads)

    def _graphs_of(self, stage: _Stage) -> tuple[Graph, Graph]:
        """Its forward and its backward graph. Those of all later stages have been made."""
        wanted = [node for node in stage.nodes if node in self._sums]
        upstream = [tensor for tensor in stage.inputs if tensor in self._on_a_path]
        entries = {tensor: self._saved[tensor] for tensor in stage.inputs}
        originals = [*stage.outputs, *wanted, *upstream]
        own = dict(zip(originals, rebuilt(originals, entries), strict=True))

        seeds = {own[tensor]: self._gradients.pop(tensor) for tensor in stage.outputs if tensor in self._gradients}
        found = backward(seeds, [own[tensor] for tensor in (*wanted, *upstream)], self._rules)
        writes = []
        for index, (tensor, gradient) in enumerate(zip((*wanted, *upstream), found, strict=True)):
            if gradient is not None and index < len(wanted):
                writes.append(_added(gradient, self._sums[tensor]))
            elif gradient is not None:
                writes.append(self._passed_back(gradient, tensor))
        for leaf in seeds.values():
            if leaf is not self.seed:
                self._spare[leaf.ne].append(leaf)

        results = {own[tensor]: self._saved[tensor] for tensor in stage.outputs}
        results |= self._worth_saving(writes, results)
        forward = Graph(*(ops.cpy(tensor, leaf) for tensor, leaf in results.items()), _arena=self._workspace.arena)
        return forward, Graph(*rebuilt(writes, results), _arena=self._workspace.arena)

    def _passed_back(self, gradient: Tensor, tensor: Tensor) -> Tensor:
        """The write that hands a gradient to an earlier stage."""
        if tensor in self._gradients:
            return _added(gradient, self._gradients[tensor])
        spare = self._spare[tensor.ne]
        self._gradients[tensor] = spare.pop() if spare else self._workspace.leaf(F32, tensor.ne)
        return ops.cpy(gradient, self._gradients[tensor])

    def _worth_saving(self, writes: Sequence[Tensor], results: Collection[Tensor]) -> dict[Tensor, Tensor]:
        """A leaf for each costly node behind the `results` that the writes need, if all of those fit the budget."""
        forward = depth_first(results, set())
        costly = {node for node in forward if _is_costly(node) and node not in results}
        readers = depth_first(writes, {*costly, *results})
        read = {source for node in readers for source in node.src}
        needed = [node for node in forward if node in costly and node in read]
        size = sum(node.nbytes for node in needed)
        if size > self._budget:
            return {}
        self._budget -= size
        return {node: self._workspace.leaf(node.type, node.ne) for node in needed}


def _is_costly(node: Tensor) -> bool:
    """A product that is added to something is saved as that sum."""
    return node.op in _COSTLY or (node.op == "add" and any(source.op in _PRODUCTS for source in node.src))


def _added(gradient: Tensor, leaf: Tensor) -> Tensor:
    return ops.cpy(ops.add(leaf, gradient), leaf)


def _behind_views(tensor: Tensor) -> Tensor:
    while tensor.op in VIEW_OPS:
        tensor = tensor.src[0]
    return tensor


def _cut_up(ends: Iterable[Tensor]) -> list[_Stage]:
    """Each stage has the nodes behind its end that no earlier one has. Leaves and views belong to all that use them."""
    stages: list[_Stage] = []
    owners: dict[Tensor, _Stage] = {}
    for end in map(_behind_views, ends):
        if end in owners or not end.src:
            continue
        nodes = depth_first([end], set(owners))
        inputs = list(dict.fromkeys(source for node in nodes for source in node.src if source in owners))
        for tensor in inputs:
            if tensor not in owners[tensor].outputs:
                owners[tensor].outputs.append(tensor)
        stages.append(_Stage(inputs, [end], nodes))
        owners |= {node: stages[-1] for node in nodes if node.src and node.op not in VIEW_OPS}
    return stages


def _depending_on(tensors: Iterable[Tensor], output: Tensor) -> set[Tensor]:
    """These tensors, and the nodes behind `output` that are computed from any of them."""
    found = set(tensors)
    for node in depth_first([output], set()):
        if not found.isdisjoint(node.src):
            found.add(node)
    return found

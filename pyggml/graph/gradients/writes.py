"""Rewrites a graph that writes into existing memory as one that does not, so that every dependency is an edge.

    set_rows(cache, k, cells); mul_mat(cache[:n], q)    becomes    mul_mat(after_set_rows(cache, k, cells)[:n], q)

Each write gives a new version of the whole memory, and whatever reads that memory later reads this version.
"""

from __future__ import annotations

from collections.abc import Sequence

from pyggml.errors import Error
from pyggml.graph import ops
from pyggml.graph.effects import aliases_among, arranged, overwritten_by
from pyggml.graph.gradients import recurrent
from pyggml.graph.ops.copies import WRITE_OPS, contiguous_as
from pyggml.graph.ops.operators import is_zero
from pyggml.graph.ops.recurrent import RECURRENT_OPS
from pyggml.graph.ops.views import VIEW_OPS
from pyggml.graph.ops.windows import Window, after_cpy, after_set_rows, through, view_back
from pyggml.graph.order import depth_first
from pyggml.graph.rewriting import with_sources
from pyggml.graph.tensor import Tensor, describe, overlaps_itself, raw_tensor


class PureGraph:
    """The nodes behind some results, without writes. Only those that a write affects are copied."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._latest: dict[Tensor, Tensor] = {}  # the version of each base that has been written
        self._versions: dict[Tensor, Tensor] = {}  # and the one that each write made
        nodes = arranged(depth_first(results, set()))
        for node in nodes:
            if destinations := overwritten_by(node):
                self._write(node, destinations[0])
            elif self._latest and node.base not in self._latest:
                sources = tuple(map(self._read, node.src))
                if sources != node.src:
                    self._copies[node] = with_sources(node, sources)
        if self._latest:
            self._refuse_shared_memory(nodes)
        self.results = [self._read(result) for result in results]
        self.writes = frozenset(self._versions)

    def counterpart(self, tensor: Tensor) -> Tensor:
        """What stands for a tensor here. Memory is as it was at first, unless the tensor is from a write's result."""
        base = tensor.base or tensor
        root = tensor
        while root.op in VIEW_OPS:
            root = root.src[0]
        if root in self._versions and root.op in WRITE_OPS:
            return _laid_over(self._versions[root], tensor)
        if root.op in WRITE_OPS:  # which is not behind the results
            return raw_tensor(tensor.type, tensor.ne)
        if tensor is base or (base not in self._latest and (tensor in self._copies or base not in self._copies)):
            return self._copies.get(tensor, tensor)
        return _laid_over(self._copies.get(base, base), tensor)

    def _read(self, tensor: Tensor) -> Tensor:
        version = self._latest.get(tensor.base or tensor)
        return _laid_over(version, tensor) if version else self._copies.get(tensor, tensor)

    def _write(self, node: Tensor, destination: Tensor) -> None:
        base = destination.base or destination
        memory = self._latest.get(base) or _whole(self._copies.get(base, base))
        window = Window.of(destination)
        sources = tuple(map(self._read, node.src))
        if node.op == "cpy":
            memory = after_cpy(memory, window, sources[0])
        elif node.op == "set_rows":
            memory = after_set_rows(memory, window, sources[0], sources[1])
        elif node.op in RECURRENT_OPS:
            self._copies[node], states = recurrent.pure(with_sources(node, sources), self._read(destination))
            memory = after_cpy(memory, window, states)
        else:
            raise Error(f"grad: the loss is computed from the result of {node.op}; run that in a graph of its own")
        self._latest[base] = self._versions[node] = memory

    def _refuse_shared_memory(self, nodes: Sequence[Tensor]) -> None:
        """A write into one leaf would also change another over the same array."""
        for leaf, others in aliases_among(nodes).items():
            if leaf in self._latest:
                raise Error(
                    f"grad: {describe(leaf)} and {describe(others[0])} are two leaves over the same memory, which "
                    "the loss writes into; make one leaf, and views of it"
                )


def _whole(base: Tensor) -> Tensor:
    """Its memory as a contiguous tensor, with any gaps."""
    return base if base.is_contiguous else through(base, Window.whole((Window.of(base).end, 1, 1, 1)))


def _laid_over(memory: Tensor, tensor: Tensor) -> Tensor:
    """The view of `memory` that the tensor has of its base."""
    offset = memory.offset + tensor.offset
    base = memory.base or memory
    return raw_tensor(tensor.type, tensor.ne, "view", (memory,), (tensor.offset,), tensor.nb, base, offset)


def _written_part(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The memory's gradient without gaps, and its view through the window that the node wrote into."""
    g = contiguous_as(g, *g.ne)
    part = through(g, *node.params)
    if overlaps_itself(part):
        op = node.op.removeprefix("after_")
        raise Error(f"grad: the loss depends on a {op} into a view that overlaps itself; write each element once")
    return g, part


def _after_cpy(node: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    (window,) = node.params
    g, part = _written_part(node, g)
    return contiguous_as(part, *node.src[0].ne), after_cpy(g, window, view_back(part.ne))


def _after_set_rows(node: Tensor, g: Tensor) -> tuple[Tensor, None, Tensor]:
    (window,) = node.params
    rows, indices, _ = node.src
    g, part = _written_part(node, g)
    every_index = ops.repeat_4d(indices, *rows.ne[1:])

    # Of rows with one index only the last counts. Writing the rows' numbers in the same way shows which that is.
    numbers = ops.repeat_4d(ops.arange(0, rows.ne[1]).transpose(), 1, *rows.ne[1:])
    column = (1, *part.ne[1:])
    winners = after_set_rows(view_back(column), Window.whole(column), numbers, indices)
    stays = is_zero(ops.get_rows(winners, every_index) - numbers)
    return ops.get_rows(part, every_index) * stays, None, after_set_rows(g, window, view_back(rows.ne), indices)


RULES = {"after_cpy": _after_cpy, "after_set_rows": _after_set_rows}

"""Where a graph's time goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pyggml.graph.printing import columns, shown_name, type_and_sizes, value_bytes
from pyggml.graph.tensor import Tensor

N_SLOWEST = 15  # nodes that are printed


@dataclass(frozen=True)
class Timing:
    """The cost of one node, of all the nodes with one op, or of a part of the graph."""

    op: str  # a product's also names the type of its weights; a part has the name of its last tensor
    nodes: tuple[Tensor, ...]
    seconds: float
    bytes: int  # the operands and the result, each counted once
    operations: int  # multiplications and additions of a product or of unmasked attention; else one for each element

    @property
    def gb_per_second(self) -> float:
        """`bytes`, in billions a second."""
        return self.operations_per_second * self.bytes / self.operations / 1e9

    @property
    def operations_per_second(self) -> float:
        """`operations` a second, or 0 if the clock was too coarse to tell."""
        return self.operations / self.seconds if self.seconds > 0 else 0.0


class Profile:
    """What `Graph.profile` measured: `by_node` in the order of the run, `by_op` slowest first, and all the `seconds`.

    In a model's graph, `by_layer[i]` is what leads from layer i's input to `l_out-i`.
    Views cost nothing and are left out. A fused pair of nodes counts as one.
    """

    def __init__(self, measured: Iterable[tuple[Tensor, float]], numbers: dict[Tensor, int]) -> None:
        self.by_node = [Timing(_label(node), (_original(node, numbers),), t, *_work(node)) for node, t in measured]
        self.seconds = sum(timing.seconds for timing in self.by_node)
        groups = defaultdict(list)
        for timing in self.by_node:
            groups[timing.op].append(timing)
        self.by_op = sorted(map(_total, groups, groups.values()), key=lambda timing: -timing.seconds)
        self._numbers = numbers
        self._model_parts = self.parts("inp_embd", "l_out-*")
        self.by_layer = [part for part in self._model_parts if part.op.startswith("l_out-")]

    def parts(self, *patterns: str) -> list[Timing]:
        """The graph cut after each tensor whose name fits a shell pattern. What follows the last is "the rest"."""
        ends = [node for node in self._numbers if node.name and any(fnmatchcase(node.name, p) for p in patterns)]
        part_of: dict[Tensor, int] = {}
        n_passed = 0

        def part_after(source: Tensor) -> int:
            part = part_of[source]
            is_its_end = part < len(ends) and source is ends[part]
            return part + 1 if is_its_end else part

        for node in self._numbers:
            if n_passed < len(ends):
                part_of[node] = n_passed
                if node is ends[n_passed]:
                    n_passed += 1
            else:  # a write that no output depends on comes late, but belongs with its sources
                part_of[node] = max(map(part_after, node.src), default=0)
        names = [*(end.name for end in ends), "the rest"]
        groups: dict[str, list[Timing]] = {name: [] for name in names}
        for timing in self.by_node:
            groups[names[part_of[timing.nodes[0]]]].append(timing)
        return [_total(name, timings) for name, timings in groups.items() if timings]

    def __repr__(self) -> str:
        figures = ["ms", "%", "GB/s", "Gop/s"]
        ops = [[timing.op, len(timing.nodes), *self._figures(timing)] for timing in self.by_op]
        nodes = []
        for timing in sorted(self.by_node, key=lambda timing: -timing.seconds)[:N_SLOWEST]:
            (node,) = timing.nodes
            about = [f"#{self._numbers[node]}", timing.op, shown_name(node), type_and_sizes(node)]
            nodes.append(about + self._figures(timing))
        tables = [
            columns("<>>>>>", [["op", "nodes", *figures], *ops]),
            columns("><<<>>>>", [["node", "op", "name", "result", *figures], *nodes]),
            f"{1e3 * self.seconds:.3f} ms in {len(self.by_node)} nodes, of which the slowest {len(nodes)} are shown",
        ]
        if self.by_layer:
            parts = [[repr(part.op)[1:-1], len(part.nodes), *self._figures(part)] for part in self._model_parts]
            tables.insert(1, columns("<>>>>>", [["up to", "nodes", *figures], *parts]))
        return "\n\n".join(tables)

    def _figures(self, timing: Timing) -> list[str]:
        rates = timing.gb_per_second, timing.operations_per_second / 1e9
        percent = 100 * timing.seconds / (self.seconds or 1)
        return [f"{1e3 * timing.seconds:.3f}", *(f"{figure:.1f}" for figure in (percent, *rates))]


def _original(node: Tensor, numbers: dict[Tensor, int]) -> Tensor:
    """The graph's own node. The planner's stand-in for a fused pair is a view of the later of the two."""
    return node if node in numbers else node.base or node


def _label(node: Tensor) -> str:
    return f"{node.op} {node.src[0].type}" if node.op in ("mul_mat", "mul_mat_id") else node.op


def _total(op: str, timings: list[Timing]) -> Timing:
    nodes = tuple(timing.nodes[0] for timing in timings)
    seconds = sum(timing.seconds for timing in timings)
    return Timing(op, nodes, seconds, sum(t.bytes for t in timings), sum(t.operations for t in timings))


def _work(node: Tensor) -> tuple[int, int]:
    """The bytes and operations of a node. Ops that pick rows or experts are charged only for those."""
    sizes = [value_bytes(tensor) for tensor in (*node.src, node)]
    operations = max(tensor.nelements for tensor in (*node.src[:1], node))
    match node.op, node.src:
        case "mul_mat", (weights, *_):
            operations = 2 * weights.ne[0] * node.nelements
        case "mul_mat_id", (experts, _, ids):
            operations = 2 * experts.ne[0] * node.nelements
            sizes[0] = min(sizes[0], sizes[0] * ids.nelements // experts.ne[2])
        case "mul_mat_back" | "mul_mat_id_back", (weights, *_):
            operations = 2 * weights.ne[1] * node.nelements
        case "flash_attn_ext", (q, k, v, *_):
            operations = 2 * (k.ne[0] + v.ne[0]) * k.ne[1] * q.nelements // q.ne[0]
        case "flash_attn_ext_back", (_, _, q, k, v, *_):
            operations = 2 * (3 * k.ne[0] + 2 * v.ne[0]) * k.ne[1] * q.nelements // q.ne[0]
        case "get_rows", (rows, _):
            operations = node.nelements
            sizes[0] = sizes[0] * node.ne[1] // rows.ne[1]
        case "set_rows", (rows, _, _):
            operations = rows.nelements
            sizes[2:] = [sizes[2] * rows.ne[1] // node.ne[1]]
        case "causal_conv" | "delta_rule" | "selective_scan", (*_, states, _, _):
            sizes[-4] = 2 * states.ne[0] * states.type.type_size  # as for one sequence: a slot read, and one written
        case "cpy", _:
            del sizes[1]
    return sum(sizes), operations or 1

"""Reverse-mode differentiation: each node, from the last to the first, hands its gradient on to its sources."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import overload

from pyggml.errors import Error, InternalError
from pyggml.graph import ops
from pyggml.graph.effects import Origin
from pyggml.graph.gradients import views
from pyggml.graph.gradients.rules import RULES, Rule
from pyggml.graph.gradients.writes import PureGraph
from pyggml.graph.leaves import tensor as leaf
from pyggml.graph.ops.windows import view_back
from pyggml.graph.order import depth_first
from pyggml.graph.tensor import Tensor, check_types, describe, mismatch, overlaps_itself, raw_tensor
from pyggml.graph.types import F32, FLOATS, INTEGERS, TYPES


@overload
def grad(loss: Tensor, tensors: Tensor) -> Tensor: ...
@overload
def grad(loss: Tensor, tensors: Iterable[Tensor]) -> list[Tensor]: ...
def grad(loss: Tensor, tensors: Tensor | Iterable[Tensor]) -> Tensor | list[Tensor]:
    """The gradient of `loss`, which has one element, with respect to a tensor, or a list of those of several.

    Each is a lazy, contiguous F32 tensor in the shape of its tensor, and is zero if the loss does not depend on that.
    The tensors may be leaves, views or the results of ops, in F32, F16 or BF16.
    """
    if isinstance(tensors, Tensor):
        return grad(loss, [tensors])[0]
    wanted = list(tensors) if isinstance(tensors, Iterable) else [tensors]
    check_types("grad", TYPES, loss, *wanted)
    if loss.nelements != 1:
        raise mismatch("grad", "the loss must have one element, so take its sum or mean first", loss)
    for tensor in (loss, *wanted):
        if tensor.type not in FLOATS:
            raise mismatch(
                "grad", "only F32, F16 and BF16 tensors have gradients, so compute from a cast to F32", tensor
            )
    pure = PureGraph([loss])
    found = _backward(pure, [leaf(1.0)], wanted, RULES)
    return [
        raw_tensor(F32, tensor.ne, "gradient", (gradient or view_back(tensor.ne),), Origin(loss, pure.writes, tensor))
        for tensor, gradient in zip(wanted, found, strict=True)
    ]


def backward(
    seeds: Mapping[Tensor, Tensor], tensors: Sequence[Tensor], rules: Mapping[str, Rule] = RULES
) -> list[Tensor | None]:
    """Given the F32 gradients of some results, those of `tensors`. None means that no result depends on one.

    They write nothing. Unlike those of `grad`, they run where a graph's order puts them, even after a write.
    """
    return _backward(PureGraph(list(seeds)), seeds.values(), tensors, rules)


def _backward(
    pure: PureGraph, seeds: Iterable[Tensor], wanted: Sequence[Tensor], rules: Mapping[str, Rule]
) -> list[Tensor | None]:
    tensors = [pure.counterpart(tensor) for tensor in wanted]
    nodes = depth_first(pure.results, set())
    variables = _variables(nodes, tensors)
    sums = _Sums()
    for result, seed in zip(pure.results, seeds, strict=True):
        sums.parts[result].append(seed)

    varying = _varying(nodes, variables)
    gradients: dict[Tensor, Tensor] = {}
    for node in reversed(nodes):
        g = sums.total(node) if node in varying else None
        if g is None:
            continue
        gradients[node] = g
        if varying.isdisjoint(node.src):
            continue
        if node.op == "view":
            sums.add_view(node, g)
        else:
            for source, part in zip(node.src, _parts(node, g, rules), strict=True):
                if part is not None:
                    sums.parts[source].append(part)

    found: list[Tensor | None] = []
    for tensor, variable in zip(tensors, variables, strict=True):
        g = gradients.get(variable)
        found.append(g if g is None or variable is tensor else views.seen_through(tensor, g))
    return found


class _Sums:
    """The parts of each tensor's gradient. A thousand slices of one tensor cost their own sizes, and its size once."""

    def __init__(self) -> None:
        self.parts: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        self._placed: defaultdict[Tensor, list[views.Placed]] = defaultdict(list)

    def add_view(self, view: Tensor, g: Tensor) -> None:
        holder, window = views.holder_of(view)
        if window:
            self._placed[holder].append((g, window))
        else:
            self.parts[holder].append(views.across_gaps(holder, view, g))

    def total(self, tensor: Tensor) -> Tensor | None:
        parts = self.parts.pop(tensor, [])
        if tensor in self._placed:
            parts.append(views.gathered(tensor, self._placed.pop(tensor)))
        return functools.reduce(ops.add, parts) if parts else None


def _variables(nodes: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor itself, or its base if it is a view that stands for memory, however the graph gets there."""
    bases = {tensor.base for tensor in tensors}
    direct = set(nodes)
    for node in nodes:
        if node.op == "view" and node.base in bases and node.nelements:
            holder, _ = views.holder_of(node)
            passed = node.src[0]
            while passed is not holder:  # the view reaches past this one
                direct.discard(passed)
                passed = passed.src[0]

    def variable(tensor: Tensor) -> Tensor:
        base = tensor.base or tensor
        is_settable = base.op == "leaf" and not overlaps_itself(tensor)
        return tensor if tensor in direct and not is_settable else base

    return [variable(tensor) for tensor in tensors]


def _varying(nodes: Sequence[Tensor], variables: Sequence[Tensor]) -> set[Tensor]:
    """The nodes that change with the variables. Integers change only in jumps, and so pass no gradient on."""
    varying = {variable for variable in variables if variable.nelements}
    for node in nodes:
        if not varying.isdisjoint(node.src) and node.type not in INTEGERS and node.nelements:
            varying.add(node)
    return varying


def _parts(node: Tensor, g: Tensor, rules: Mapping[str, Rule]) -> Sequence[Tensor | None]:
    if node.op not in rules:
        raise Error(
            f"grad: the loss depends on {describe(node)}, and the op {node.op} has no backward rule; "
            "build that step from other ops, or as a custom op with `backward=`"
        )
    parts = rules[node.op](node, g)
    for source, part in zip(node.src, parts, strict=True):
        if part is not None and (part.type is not F32 or part.ne != source.ne):
            raise InternalError(f"the backward rule of {node.op} gave {describe(part)} for {describe(source)}")
    return parts

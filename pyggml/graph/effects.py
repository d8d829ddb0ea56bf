"""Writes into existing memory, and where gradients run among them.

A gradient reads the values that its loss reads, so it must run before anything overwrites them. In
`Graph(cpy(w - dw, w), cpy(b - db, b), loss)`, `db` and `loss` therefore run with `dw`, before `w` changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyggml.errors import Error
from pyggml.graph.ops.copies import WRITE_OPS
from pyggml.graph.ops.recurrent import RECURRENT_OPS
from pyggml.graph.ops.views import VIEW_OPS
from pyggml.graph.order import depth_first
from pyggml.graph.storage import address
from pyggml.graph.tensor import Tensor, describe


class Origin(NamedTuple):
    """The parameters of a "gradient" node, which is a result of `grad`."""

    loss: Tensor
    writes: frozenset[Tensor]  # those behind the loss
    variable: Tensor


def overwritten_by(node: Tensor) -> tuple[Tensor, ...]:
    """The existing memory that a node changes."""
    if node.op == "opt_step_adamw":
        parameter, _gradient, means, squares, _settings = node.src
        return parameter, means, squares
    if node.op in WRITE_OPS:
        return (node,)
    if node.op in RECURRENT_OPS:
        *_, states, _reads, _writes = node.src
        return (states,)
    return ()


def aliases_among(nodes: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each leaf whose bytes reach into those of other leaves, those others."""
    leaves = [node for node in nodes if node.storage and not node.storage.constant and node.nbytes]
    starts = {leaf: address(leaf.memory) for leaf in leaves}
    aliases: dict[Tensor, list[Tensor]] = defaultdict(list)
    reaching: list[Tensor] = []  # the earlier leaves that have not ended
    for leaf in sorted(leaves, key=starts.__getitem__):
        reaching = [other for other in reaching if starts[other] + other.nbytes > starts[leaf]]
        for other in reaching:
            aliases[leaf].append(other)
            aliases[other].append(leaf)
        reaching.append(leaf)
    return dict(aliases)


def arranged(nodes: Sequence[Tensor]) -> list[Tensor]:
    """The nodes, with each loss's gradients moved up to the first of them, of the loss, or of the writes behind it."""
    gradients: dict[Tensor, list[Tensor]] = defaultdict(list)  # by loss
    for node in nodes:
        if node.op == "gradient":
            gradients[Origin(*node.params).loss].append(node)
    if not gradients or not any(map(overwritten_by, nodes)):
        return list(nodes)

    due_at: dict[Tensor, list[Tensor]] = defaultdict(list)  # the losses whose gradients run before a node
    for loss, group in gradients.items():
        for node in (loss, *group, *Origin(*group[0].params).writes):
            due_at[node].append(loss)
    present = set(nodes)
    waiting = dict(gradients)
    placed: dict[Tensor, None] = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending[-1]
        due = next((loss for loss in due_at.get(node, ()) if loss in waiting), None)
        if due is None:
            placed[pending.pop()] = None
            continue
        with_loss = [due] if due in present and not overwritten_by(node) else []
        pending += reversed(depth_first([*waiting.pop(due), *with_loss], set(placed)))

    order = list(placed)
    aliases = aliases_among(order)
    for group in gradients.values():
        _check_other_writes(order, group, aliases)
    return order


def _check_other_writes(
    order: Sequence[Tensor], gradients: Sequence[Tensor], aliases: Mapping[Tensor, Sequence[Tensor]]
) -> None:
    """`grad` knew only of the writes behind the loss. Others must not change what the gradients should be."""
    origins = [Origin(*gradient.params) for gradient in gradients]
    loss, own_writes, _ = origins[0]
    ours = set(depth_first([loss, *gradients], set()))
    variables = {_memory(origin.variable) for origin in origins}
    varying = set(variables)  # the memory whose values come from them
    used: set[Tensor] = set()
    spoilt: dict[Tensor, Tensor] = {}  # memory, and the write after which our nodes must not read it
    for node in order:
        if not node.src or node.op in VIEW_OPS:
            continue
        if node in ours:
            for memory in map(_memory, (node, *node.src)):
                if memory in spoilt:
                    raise Error(_spoilt_message(loss, spoilt[memory], memory))
                used.add(memory)
        is_varying = node.op != "gradient" and not varying.isdisjoint(map(_memory, node.src))
        written = [_memory(destination) for destination in overwritten_by(node)]
        written += [alias for memory in written for alias in aliases.get(memory, ())]
        if is_varying:
            varying.update([_memory(node), *written])
        for memory in () if node in own_writes else written:
            is_hidden_path = is_varying and memory not in variables
            if memory in used or is_hidden_path:
                spoilt[memory] = node


def _memory(tensor: Tensor) -> Tensor:
    return tensor.base or tensor


def _spoilt_message(loss: Tensor, write: Tensor, memory: Tensor) -> str:
    return (
        f"the gradient of {describe(loss)} would be wrong: this graph's {write.op} changes {describe(memory)}, which "
        "the loss reads, and grad does not see that write; compute the loss from its result, or run it in another graph"
    )

"""From a graph's nodes to a program that is ready to run."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

from pyggml.cpu.kernels.panels import pack
from pyggml.cpu.lowering import lower
from pyggml.cpu.plan import Plan
from pyggml.cpu.program import Program
from pyggml.graph.storage import ALIGNMENT, HUGE_PAGE, Arena, Bytes, Storage, allocate
from pyggml.graph.tensor import Tensor, raw_tensor

_packing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_packing._at_fork_reinit)  # type: ignore[attr-defined]


def compile_graph(nodes: Sequence[Tensor], outputs: Sequence[Tensor], arena: Arena, n_threads: int) -> Program:
    """Plans the nodes, and packs the constant weights that no earlier plan has packed."""
    plan = lower(nodes, outputs, n_threads)
    if plan.to_pack:
        with _packing:
            _pack_weights(plan)
    return Program(plan, outputs, arena)


def _pack_weights(plan: Plan) -> None:
    """Lays the panels out in the order of their use, in one block, so that decoding streams through huge pages."""
    starts: dict[Storage, int] = {}
    size = 0
    for storage, (_, panels) in plan.to_pack.items():
        if storage.packed is None:
            starts[storage] = size
            size += -(-panels.nbytes // ALIGNMENT) * ALIGNMENT
    block = allocate(size, huge_pages=size >= HUGE_PAGE)
    # Largest first: a weight is in memory twice while it is packed, which matters least while the block is empty.
    for storage in sorted(plan.to_pack, key=lambda storage: -storage.size):
        weights, panels = plan.to_pack[storage]
        if storage.packed is None:
            panels.storage = _holding(block[starts[storage] : starts[storage] + panels.nbytes])
            source = raw_tensor(weights.type, weights.ne)
            source.storage = _holding(storage.read())
            packing = Plan((), plan.n_threads)
            packing.node = weights
            pack(packing, source, panels)
            Program(packing, (), Arena()).run()
            storage.packed = panels.storage
        else:
            panels.storage = storage.packed


def _holding(memory: Bytes) -> Storage:
    return Storage(lambda: memory, memory.size, constant=True)

"""From a graph's nodes to a program that is ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pyggml.cpu.interpreter import interpreter
from pyggml.cpu.kernel_cache import noting_missing
from pyggml.cpu.kernels.panels import pack
from pyggml.cpu.lowering import lower
from pyggml.cpu.plan import Plan
from pyggml.cpu.precompile import precompile
from pyggml.cpu.program import Program
from pyggml.graph.repeats import Chain, NotRepeatableError
from pyggml.graph.storage import ALIGNMENT, HUGE_PAGE, Arena, Bytes, Storage, allocate
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.system.forking import forkable_lock
from pyggml.system.progress import byte_progress

PACKING_BATCHES = 32  # a batch is in memory twice, so loading takes about 3% more than the weights

_packing = forkable_lock()


def compile_graph(
    nodes: Sequence[Tensor], outputs: Sequence[Tensor], arena: Arena, n_threads: int, chain: Chain | None = None
) -> Program:
    """Plans the nodes, and packs the constant weights that no earlier plan has packed."""
    with noting_missing() as missing:
        plan = lower(nodes, outputs, n_threads)
        if chain and not all(storage.packed for storage in plan.to_pack):
            raise NotRepeatableError("only the whole graph shows in which order to pack the weights")
        if missing:  # then so may be the other kernels that the first run needs
            interpreter()
            for weights, panels in plan.to_pack.values():
                pack(plan, weights, panels)
    if missing:
        precompile(missing, n_threads)
        plan = lower(nodes, outputs, n_threads)
    if all(storage.packed for storage in plan.to_pack):  # then another model's packing need not hold this plan up
        _pack_weights(plan)
    else:
        with _packing:
            _pack_weights(plan)
    return Program(plan, outputs, arena, chain)


def _pack_weights(plan: Plan) -> None:
    """Lays the panels out in the order of their use, in one block, so that decoding streams through huge pages."""
    starts: dict[Storage, int] = {}
    size = 0
    for storage, (_, panels) in plan.to_pack.items():
        if storage.packed is None:
            starts[storage] = size
            size += -(-panels.nbytes // ALIGNMENT) * ALIGNMENT
        else:
            panels.storage = storage.packed
    if not starts:
        return
    block = allocate(size, huge_pages=size >= HUGE_PAGE or None)
    for storage, start in starts.items():
        panels = plan.to_pack[storage][1]
        panels.storage = _holding(block[start : start + panels.nbytes])
    total = sum(storage.size for storage in starts)
    with byte_progress("loading weights", total) as advance:
        for batch in _batches(starts, total // PACKING_BATCHES):
            _pack_together({storage: plan.to_pack[storage] for storage in batch}, plan.n_threads)
            advance(sum(storage.size for storage in batch))


def _batches(storages: Iterable[Storage], limit: int) -> Iterator[list[Storage]]:
    """Largest first: a weight is in memory twice while it is packed, which matters least while the block is empty."""
    batch: list[Storage] = []
    size = 0
    for storage in sorted(storages, key=lambda storage: -storage.size):
        if batch and size + storage.size > limit:
            yield batch
            batch = []
            size = 0
        batch.append(storage)
        size += storage.size
    yield batch


def _pack_together(batch: dict[Storage, tuple[Tensor, Tensor]], n_threads: int) -> None:
    """The weights are independent, so all threads work on all of them in one level."""
    packing = Plan((), n_threads)
    for storage, (weights, panels) in batch.items():
        source = raw_tensor(weights.type, weights.ne)
        source.storage = _holding(storage.read())
        packing.node = weights
        pack(packing, source, panels)
    Program(packing, (), Arena()).run()
    for storage, (_, panels) in batch.items():
        storage.packed = panels.storage


def _holding(memory: Bytes) -> Storage:
    return Storage(lambda: memory, memory.size, constant=True)

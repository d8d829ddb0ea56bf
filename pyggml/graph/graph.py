"""A graph: the nodes behind some outputs, planned once and run many times."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import Error
from pyggml.graph import effects, printing
from pyggml.graph.order import depth_first
from pyggml.graph.profile import Profile
from pyggml.graph.storage import Arena, Bytes, Storage
from pyggml.graph.tensor import Tensor, check_types, describe, elements, raw_tensor
from pyggml.graph.types import BF16, F32, TYPES, Type
from pyggml.system.cores import default_threads
from pyggml.system.forking import at_fork, is_abandoned, no_fork
from pyggml.system.memory import uncollected

if TYPE_CHECKING:
    from pyggml.cpu.program import Program
    from pyggml.graph.repeats import Chain

__all__ = ["MAX_THREADS", "Arena", "Graph", "default_threads", "is_in_a_graph", "product_times"]

MAX_THREADS = 1024

_alive: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_graphs_with: weakref.WeakKeyDictionary[Tensor, weakref.WeakSet[Graph]] = weakref.WeakKeyDictionary()
_TAKE_SINKS = ("soft_max", "flash_attn_ext")  # the only nodes that can change once they are made


def _free_abandoned_graphs() -> None:
    """A graph that another thread was running at a fork has no results in the child, but can run again."""
    for graph in _alive.values():
        if is_abandoned(graph._lock):
            graph._lock = threading.RLock()


at_fork(after_in_child=_free_abandoned_graphs)


@functools.cache
def _compiler() -> Callable[..., Program]:
    with no_fork, uncollected():
        from pyggml.cpu.compile import compile_graph
    return compile_graph


def product_times(n_weights: Mapping[Type, int], n_threads: int) -> tuple[float, float]:
    """About how many nanoseconds it takes to read so many weights of each type, and to multiply them by one token."""
    with no_fork:
        from pyggml.cpu.rates import multiplying_ns, reading_ns
    n_bytes = sum(n * type.type_size / type.block_size for type, n in n_weights.items())
    multiplying = sum(multiplying_ns(type, n, n_threads) for type, n in n_weights.items())
    return reading_ns(n_bytes, n_threads), multiplying


def is_in_a_graph(tensor: Tensor) -> bool:
    """Whether a graph that still exists has this node, which is of an op that can take sinks."""
    return bool(_graphs_with.get(tensor))


class Graph:
    """The work behind some outputs. The result is as if its `nodes` ran one by one, in that order.

    Planning moves the results of `grad` up, ahead of any write that would change what they read.
    """

    def __init__(self, *outputs: Tensor, _arena: Arena | None = None) -> None:
        self.nodes: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._seen: set[Tensor] = set()
        self._outputs: set[Tensor] = set()
        self._arena = _arena or Arena()  # a context's graphs take turns on one
        self._chain: Chain | None = None
        self._program: Program | None = None
        self._last_run: Program | None = None  # that one, or a copy with probes in it
        self._lock = threading.RLock()
        _alive[id(self)] = self
        self.expand(*outputs)

    def expand(self, *outputs: Tensor) -> Graph:
        """Adds outputs, and whatever they need that the graph lacks, after the nodes that it has."""
        check_types("Graph", TYPES, *outputs)
        with self._lock:
            new = depth_first(outputs, self._seen)
            for node in new:
                if node.op in _TAKE_SINKS:
                    _graphs_with.setdefault(node, weakref.WeakSet()).add(self)
            self.nodes += new
            self.outputs += outputs
            self._outputs.update(outputs)
            self._program = self._last_run = None
        return self

    def compute(self, *, n_threads: int | None = None, check_nan: bool = False) -> Graph:
        """Runs the nodes on the leaves' present values, by default on one thread for each core that we may use.

        `check_nan` runs them slowly, one by one, and raises an `Error` that names the first whose result holds NaN.
        """
        with self._lock:
            if check_nan:
                from pyggml.cpu.watch import checking

                self.nodes[:] = effects.arranged(self.nodes)
                self._last_run = checking(self.nodes, self.outputs, self._arena, _thread_count(n_threads))
            else:
                self._last_run = self._planned(n_threads)
            self._last_run.run()
        return self

    def profile(self, *, n_threads: int | None = None, n_runs: int = 5) -> Profile:
        """Computes `n_runs` times, a node at a time, and gives the median times by node and by op. Print them."""
        from pyggml.cpu.watch import timed

        if n_runs < 1:
            raise ValueError(f"n_runs must be positive, not {n_runs}")
        with self._lock:
            self._last_run, measured = timed(self._planned(n_threads), self.outputs, self._arena, n_runs)
            return Profile(measured, {node: number for number, node in enumerate(self.nodes)})

    def to_dot(self) -> str:
        """The graph in Graphviz's language. A notebook shows it as a picture."""
        return printing.dot(self.nodes, self.outputs)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes; print it to see them>"

    def __str__(self) -> str:
        """A table of the nodes, and the arena's size, for which the graph is planned."""
        with self._lock:
            return printing.graph_text(self.nodes, self.outputs, (self._program or self._planned(None)).arena_size)

    def _plan_with(self, chain: Chain, n_threads: int) -> None:
        """Plans nodes that stand for the repeats of a chain. They can be computed, but not probed or expanded."""
        self._chain = chain
        self._planned(n_threads)

    def _planned(self, n_threads: int | None) -> Program:
        n_threads = _thread_count(n_threads)
        if self._program is None or self._program.plan.n_threads != n_threads:
            self.nodes[:] = effects.arranged(self.nodes)
            self._program = _compiler()(self.nodes, self.outputs, self._arena, n_threads, self._chain)
        return self._program

    def memory(self, output: Tensor) -> Bytes:
        """The bytes of an output's last result, in place: the next run on this arena overwrites them."""
        check_types("Graph", TYPES, output)
        if output not in self._outputs:
            raise KeyError(f"{describe(output)} is not an output of this graph; add it with expand")
        if self._last_run is None or not self._last_run.has_results:
            raise Error(f"{describe(output)} has no result at present; call compute first")
        return self._last_run.memory(output)

    def __getitem__(self, output: Tensor) -> NDArray[Any]:
        """An output's last result, as a new array. BF16 and block formats come as float32."""
        with self._lock:
            memory = self.memory(output)
            if output.type.is_quantized:
                blocks = raw_tensor(output.type, output.ne, nb=output.nb)
                blocks.storage = Storage(lambda: memory, memory.size)
                return blocks.cast(F32).numpy()
            values = elements(output, memory)
            values = values.astype(np.float32, order="C") if output.type is BF16 else values.copy()
            return values.reshape(output.shape)


def _thread_count(n_threads: int | None) -> int:
    n_threads = default_threads() if n_threads is None else operator.index(n_threads)
    if not 1 <= n_threads <= MAX_THREADS:
        raise ValueError(f"n_threads must be 1 to {MAX_THREADS}, not {n_threads}")
    return n_threads

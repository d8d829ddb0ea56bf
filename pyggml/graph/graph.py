"""A graph: the nodes behind some outputs, planned once and run many times."""

from __future__ import annotations

import operator
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import Error
from pyggml.graph.cores import default_threads
from pyggml.graph.order import depth_first
from pyggml.graph.storage import Arena, Bytes, Storage
from pyggml.graph.tensor import Tensor, check_types, describe, elements
from pyggml.graph.types import BF16, F32, TYPES

if TYPE_CHECKING:
    from pyggml.cpu.program import Program

__all__ = ["MAX_THREADS", "Arena", "Graph", "default_threads"]

MAX_THREADS = 1024


class Graph:
    """The work behind some outputs. The result is as if its `nodes` ran one by one, in the order that they were added.

    Graphs that are given the same `arena` keep their intermediates in the same memory.
    """

    def __init__(self, *outputs: Tensor, arena: Arena | None = None) -> None:
        self.nodes: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._seen: set[Tensor] = set()
        self._arena = arena or Arena()
        self._program: Program | None = None
        self._lock = threading.RLock()
        self.expand(*outputs)

    def expand(self, *outputs: Tensor) -> Graph:
        """Adds outputs, and whatever they need that the graph lacks, after the nodes that it has."""
        check_types("Graph", TYPES, *outputs)
        with self._lock:
            self.nodes += depth_first(outputs, self._seen)
            self.outputs += outputs
            self._program = None
        return self

    def compute(self, n_threads: int | None = None) -> Graph:
        """Runs the nodes on the leaves' present values, by default on one thread for each core that we may use."""
        with self._lock:
            self._planned(n_threads).run()
        return self

    def _planned(self, n_threads: int | None) -> Program:
        n_threads = default_threads() if n_threads is None else operator.index(n_threads)
        if self._program is None or self._program.plan.n_threads != n_threads:
            if not 1 <= n_threads <= MAX_THREADS:
                raise ValueError(f"n_threads must be 1 to {MAX_THREADS}, not {n_threads}")
            from pyggml.cpu.compile import compile_graph

            self._program = compile_graph(self.nodes, self.outputs, self._arena, n_threads)
        return self._program

    def memory(self, output: Tensor) -> Bytes:
        """The bytes of an output's last result, in place: the next run on this arena overwrites them."""
        check_types("Graph", TYPES, output)
        if output not in self.outputs:
            raise KeyError(f"{describe(output)} is not an output of this graph; add it with expand")
        if self._program is None or not self._program.has_results:
            raise Error(f"{describe(output)} has no result at present; call compute first")
        return self._program.memory(output)

    def __getitem__(self, output: Tensor) -> NDArray[Any]:
        """An output's last result, as a new array. BF16 and block formats come as float32."""
        with self._lock:
            memory = self.memory(output)
            if output.type.is_quantized:
                blocks = Tensor(output.type, output.ne, nb=output.nb)
                blocks.storage = Storage(lambda: memory, memory.size)
                return blocks.cast(F32).numpy()
            values = elements(output, memory)
            return (values.astype(np.float32, order="C") if output.type is BF16 else values.copy()).reshape(
                output.shape
            )

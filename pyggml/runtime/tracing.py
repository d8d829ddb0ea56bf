"""Finds a model's named tensors by pattern, and gathers their values over the micro-batches of a call."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pyggml.graph.tensor import Tensor
from pyggml.kv.store import Store
from pyggml.nn.attention import WEIGHTS
from pyggml.runtime.decoder import Floats, Plan, Run


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that fit a shell pattern, in their order. There must be one."""
    if not isinstance(pattern, str):
        raise TypeError(f"a tensor is named by a string such as 'l_out-*', not by {pattern!r:.40}")
    if found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    kinds = dict.fromkeys(re.sub(r"-\d+$", "-N", name) for name in names)
    last = sum(name.startswith("l_out-") for name in names) - 1
    raise ValueError(f"no tensor is named {pattern!r:.80}; there are {', '.join(kinds)}, where N is 0 to {last}")


class Trace:
    """Collects `samples`' tensors for one run. A sample is the same tensor in a graph for two tokens."""

    def __init__(self, store: Store, samples: Mapping[str, Tensor], run: Run) -> None:
        self._store, self._done = store, 0
        self.arrays: dict[str, Floats] = {}
        self._samples, self._n_tokens = samples, len(run.tokens)
        self._n_positions = len(store.full.cells(run.seq)) + len(run.tokens)

    def collect(self, plan: Plan, runs: Sequence[Run]) -> None:
        """Takes the values of a micro-batch that has just run."""
        (run,), store = runs, self._store
        n = len(run.tokens)
        rows = slice(self._done, self._done + n)
        for name, sample in self._samples.items():
            values = plan.graph[plan.traced[name]]
            if name.startswith(f"{WEIGHTS}-"):  # its columns are cells, which later micro-batches may recycle
                n_head, table = sample.ne[2], store.tables[store.layers[int(name.split("-")[1])].layout.window]
                cells = table.cells(run.seq)
                columns = np.searchsorted(store.full.positions[store.full.cells(run.seq)], table.positions[cells])
                whole = self._array(name, (n_head, self._n_tokens, self._n_positions), values)
                whole[:, rows, columns] = values.reshape(n_head, n, -1)[:, :, cells]
            else:
                whole = self._array(name, (self._n_tokens, *sample.shape[1:]), values)
                whole[rows] = values.reshape(n, *sample.shape[1:])
        self._done += n

    def _array(self, name: str, shape: tuple[int, ...], like: Floats) -> Floats:
        if name not in self.arrays:
            self.arrays[name] = np.zeros(shape, like.dtype)
        return self.arrays[name]

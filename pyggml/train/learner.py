"""A row's loss and its gradient: the blocks in stages, and the output layer a few tokens at a time."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyggml.graph.gradients.backward import backward
from pyggml.graph.gradients.products import ROUNDED_RULES
from pyggml.graph.gradients.rules import RULES
from pyggml.graph.gradients.stages import Stages, Workspace
from pyggml.graph.graph import Graph
from pyggml.graph.leaves import new_tensor, tensor
from pyggml.graph.ops.training import token_losses
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, I32
from pyggml.nn.step import HIDDEN
from pyggml.runtime.forward.uncached import block_results, uncached_pass
from pyggml.train.adapter import Adapter

SAVED_BYTES = 384 << 20  # of products that are kept for the way back; the others are computed again
LOGITS_BYTES = 64 << 20  # that exist at a time
MAX_SIZES = 12  # to which rows are padded. Each has a plan, of about 0.7 MB a block.

Floats = NDArray[np.float32]


class _Body(NamedTuple):
    """The blocks, for rows of one padded length."""

    tokens: NDArray[np.int32]
    stages: Stages


class _Output(NamedTuple):
    """The output layer and the loss, for so many tokens. The arrays are the graph's inputs."""

    states: Floats
    targets: NDArray[np.int32]
    weights: Floats
    graph: Graph  # gives the losses, and maybe the gradient of their weighted sum at the states


class Learner:
    """Differentiates an adapter's network. `gradients` is laid out as `adapter.values`, and is only ever added to.

    `lengths` are those of the rows that are expected.
    """

    def __init__(self, adapter: Adapter, n_threads: int | None = None, lengths: Iterable[int] = ()) -> None:
        self.gradients = np.zeros_like(adapter.values)
        self._network = adapter.network
        self._n_threads = n_threads
        self._rules = RULES | ROUNDED_RULES
        self._workspace = Workspace()
        self._sums = {
            leaf: tensor(self.gradients[adapter.slices[name]].reshape(leaf.ne[::-1]))
            for name, leaf in adapter.parameters.items()
        }
        self._max_rows = int(np.clip(LOGITS_BYTES // (4 * self._network.n_vocab) // 32 * 32, 32, 256))
        self._sizes = sizes_for(length - 1 for length in lengths)  # a row's last token is only predicted
        self._body = functools.lru_cache(2 * MAX_SIZES)(self._new_body)
        self._output = functools.cache(self._new_output)

    def loss(self, ids: Sequence[int], counted: Sequence[bool]) -> float:
        """The sum of `-log p(ids[i] | ids[:i])` over the tokens that are `counted`. The first never is."""
        return self._run(ids, counted, None)

    def add_gradients(self, ids: Sequence[int], counted: Sequence[bool], weight: float) -> float:
        """Gives `loss`, and adds `weight` times its gradient to `gradients`."""
        return self._run(ids, counted, weight)

    def _run(self, ids: Sequence[int], counted: Sequence[bool], weight: float | None) -> float:
        tokens = np.asarray(ids, np.int32)
        positions = np.flatnonzero(np.asarray(counted)[1:])  # of the states that predict a counted token
        if not len(positions):
            return 0.0
        length = int(positions[-1]) + 1
        is_long = self._network.long is not None and len(tokens) > self._network.short_length
        size = next((size for size in self._sizes if size >= length), _padded(length))
        body = self._body(min(size, self._network.max_positions or 1 << 30), is_long)
        body.tokens[:length] = tokens[:length]
        body.tokens[length:] = 0  # no earlier token sees these, and their gradients are zero
        body.stages.forward(self._n_threads)

        states = _rows(body.stages.result)
        seed = _rows(body.stages.seed)
        seed[:] = 0
        total = 0.0
        for chunk in np.array_split(positions, -(-len(positions) // self._max_rows)):
            n = len(chunk)
            output = self._output(_padded(n), weight is not None)
            output.states[:n] = states[chunk]
            output.states[n:] = 0
            output.targets[:n] = tokens[chunk + 1]
            output.weights[:n] = weight or 0
            output.graph.compute(n_threads=self._n_threads)
            losses, *gradient = (output.graph[result] for result in output.graph.outputs)
            total += float(losses.reshape(-1)[:n].sum(dtype=np.float64))
            if gradient:
                seed[chunk] = gradient[0][:n]
        if weight is not None:
            body.stages.backward(self._n_threads)
        return total

    def _new_body(self, length: int, is_long: bool) -> _Body:
        tokens = new_tensor(I32, length)
        network = self._network.long if is_long and self._network.long else self._network
        _, shared = uncached_pass(network, tokens, {}, ())
        hidden = shared.tensors[HIDDEN]
        cuts = block_results(shared)[:-1]  # the final norm goes with the last block
        stages = Stages(hidden, cuts, self._sums, self._workspace, budget=SAVED_BYTES, rules=self._rules)
        return _Body(tokens.memory.view(np.int32), stages)

    def _new_output(self, n: int, with_gradient: bool) -> _Output:
        states = new_tensor(F32, self._network.n_embd, n)
        targets = new_tensor(I32, n)
        losses = token_losses(self._network.logits(states), targets)
        weights = new_tensor(F32, *losses.ne)
        gradients = backward({losses: weights}, [states], self._rules) if with_gradient else []
        graph = Graph(losses, *filter(None, gradients), _arena=self._workspace.arena)
        return _Output(_rows(states), targets.memory.view(np.int32), weights.memory.view(np.float32), graph)


def sizes_for(lengths: Iterable[int]) -> list[int]:
    """Up to `MAX_SIZES`, in order. While there are more, the one goes whose rows lose least by taking the next."""
    counts = Counter(map(_padded, lengths))
    while len(counts) > MAX_SIZES:
        pairs = itertools.pairwise(sorted(counts))
        size, larger = min(pairs, key=lambda pair: counts[pair[0]] * (pair[1] - pair[0]))
        counts[larger] += counts.pop(size)
    return sorted(counts)


def _padded(n: int) -> int:
    """A multiple of 16, and one of sixteen between a power of two and the next."""
    unit = max(16, 1 << (n - 1).bit_length() >> 5)
    return -(-n // unit) * unit


def _rows(leaf: Tensor) -> Floats:
    """An F32 matrix, in place."""
    return leaf.memory.view(np.float32).reshape(leaf.ne[1], leaf.ne[0])

"""The gradient of a function of a model's logits, at its named tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.gradients.stages import Stages, Workspace
from pyggml.graph.leaves import new_tensor
from pyggml.graph.order import depth_first
from pyggml.graph.tensor import Tensor, describe
from pyggml.graph.types import F32, FLOATS
from pyggml.nn.attention import WEIGHTS
from pyggml.nn.step import Hook
from pyggml.nn.transformer import Transformer
from pyggml.runtime.forward.run import Floats
from pyggml.runtime.forward.uncached import block_results, uncached_pass

SAVED_BYTES = 256 << 20  # of products that are kept for the way back; the others are computed again

Objective = Callable[[Tensor], Tensor]


def gradients_at(
    network: Transformer,
    tokens: Tensor,
    shapes: Mapping[str, tuple[int, ...]],
    of: Objective,
    hooks: Mapping[str, Sequence[Hook]],
    n_threads: int,
) -> dict[str, Floats]:
    """For the tensors that `shapes` names, with their shapes in a graph for two tokens. Integers are left out."""
    # A copy is a tensor of its own, even where a model gives one tensor two names.
    hooks = {**hooks, **{name: [*hooks.get(name, ()), ops.cont] for name in shapes}}
    logits, shared = uncached_pass(network, tokens, hooks, shapes)
    objective = _checked(of(_by_token(logits)), logits)
    named = {name: shared.tensors[name] for name in shapes if name in shared.tensors}
    sums = {tensor: new_tensor(F32, *tensor.ne) for tensor in named.values() if tensor.type in FLOATS}
    stages = Stages(objective, block_results(shared), sums, Workspace(), budget=SAVED_BYTES)
    stages.forward(n_threads)
    stages.seed.set(1.0)
    stages.backward(n_threads)

    n_tokens = logits.ne[1]
    arrays = {}
    for name, shape in shapes.items():
        if name not in named:  # a draft head's, on which the model's logits do not depend
            arrays[name] = np.zeros((n_tokens, *shape[1:]), np.float32)
        elif named[name] in sums:
            in_trace = (-1, n_tokens, n_tokens) if name.startswith(WEIGHTS) else (n_tokens, *shape[1:])
            arrays[name] = sums[named[name]].memory.view(np.float32).reshape(in_trace)
    return arrays


class _Rows(Tensor):
    """A matrix even if it has one row, or else `logits[-1]` of a single token would be the last logit."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ne[1], self.ne[0]


def _by_token(logits: Tensor) -> Tensor:
    rows = logits[...]
    object.__setattr__(rows, "__class__", _Rows)
    return rows


def _checked(objective: object, logits: Tensor) -> Tensor:
    if not isinstance(objective, Tensor):
        raise TypeError(
            f"`of` must return a Tensor, not {type(objective).__name__}; it gets lazy logits, so use indexing, "
            "operators and pyggml's ops on them, and neither NumPy's functions nor float()"
        )
    if objective.nelements != 1 or objective.type not in FLOATS:
        raise ShapeError(f"`of` must return one float, not {describe(objective)}; index it, or add it up with sum")
    if logits not in depth_first([objective], set()):
        raise ValueError(
            "what `of` returns is not computed from the lazy logits; do not take their values with numpy()"
        )
    return objective

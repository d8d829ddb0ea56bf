"""A pass over one whole sequence that reads and writes no cache, so that it can be differentiated."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pyggml.graph.leaves import tensor
from pyggml.graph.ops.recurrent import NO_SLOT
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import I32
from pyggml.nn.step import Hook, Inputs, Pass, Step
from pyggml.nn.transformer import Transformer


def uncached_pass(
    network: Transformer, tokens: Tensor, hooks: Mapping[str, Sequence[Hook]], traced: Collection[str]
) -> tuple[Tensor, Pass]:
    """The logits of all of I32 `tokens` `[n]`, or of embeddings `[n_embd, n]` in their place, and the named tensors."""
    are_ids = tokens.type is I32
    n_tokens = tokens.ne[0 if are_ids else 1]
    no_slots = tensor(np.full(n_tokens, NO_SLOT, np.int32))
    inputs = Inputs(
        tokens=tokens if are_ids else None,
        positions=tensor(np.arange(n_tokens, dtype=np.int32)),
        cells={},
        masks={},
        reads=no_slots,
        writes=no_slots,
        wanted=None,
    )
    layouts = [block.layout for block in network.blocks]
    shared = Pass(None, inputs, hooks, traced, flash=True, all_rows=True, layouts=layouts)
    return network(network.embed(tokens) if are_ids else tokens, Step(shared)), shared


def block_results(shared: Pass) -> list[Tensor]:
    """What each block gives the next."""
    return [tensor for name, tensor in shared.tensors.items() if name.startswith("l_out-")]

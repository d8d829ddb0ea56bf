"""What a model is given while it builds the graph for one micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.tensor import Tensor, describe
from pyggml.kv.layouts import Layout
from pyggml.kv.store import Store

Hook = Callable[[Tensor], Tensor]

HIDDEN = "result_norm"  # the name of the last hidden state


class Inputs(NamedTuple):
    """The leaves that are filled anew for each micro-batch. All but the masks are `[n_tokens]`."""

    tokens: Tensor | None  # None if embeddings take their place
    positions: Tensor
    cells: Mapping[int | None, Tensor]  # for each window: where the new keys and values go
    masks: Mapping[int | None, Tensor]  # for each window: F16 [n_kv, n_tokens]
    reads: Tensor  # the slot of the state before each token, or -1 if it follows on from the token before
    writes: Tensor  # the slot for the state after each token, or -1
    wanted: Tensor | None  # [n_logits]: the rows whose logits are wanted, unless that is all of them
    # Only in a pass with pictures:
    pictures: Tensor | None = None  # [n_embd * (1 + n_deepstack), n_tokens]: the tower's rows, and zeros for text
    is_text: Tensor | None = None  # [1, n_tokens]: 1 or 0
    grid: Tensor | None = None  # [4 * n_tokens], if the network has grid positions


class Pass:
    """What the layers of one graph share. `hooks` rewrite named tensors, and those in `traced` will be read.

    The rows that are not wanted are dropped in the last block or, with `all_rows`, as late as possible.
    Without a `store`, the tokens are a whole sequence, and `layouts` has each block's.
    """

    def __init__(
        self,
        store: Store | None,
        inputs: Inputs,
        hooks: Mapping[str, Sequence[Hook]],
        traced: Collection[str],
        *,
        flash: bool,
        all_rows: bool = False,
        rounded: bool = False,
        has_logits: bool = True,
        layouts: Sequence[Layout] = (),
    ) -> None:
        self.store = store
        self.layouts = layouts
        self.inputs = inputs
        self.hooks = hooks
        self.traced = traced
        self.flash = flash
        self.all_rows = all_rows
        self.rounded = rounded  # as in `flash_attn_ext`
        self.has_logits = has_logits  # whether any row is wanted
        self.tensors: dict[str, Tensor] = {}
        self.views: dict[int, tuple[Tensor, Tensor]] = {}  # each layer's keys and values, the new ones included
        self.writes: list[Tensor] = []  # these run even if no logit depends on them

    def watches(self, name: str) -> bool:
        """Whether this tensor has to exist, although a fused op could do without it."""
        return name in self.hooks or name in self.traced

    def tap(self, name: str, x: Tensor) -> Tensor:
        """Names the tensor, and gives what the hooks make of it."""
        for hook in self.hooks.get(name, ()):
            x = hooked(hook, name, x)
        x.name = name
        self.tensors[name] = x
        if name == HIDDEN and not self.watches("result_output"):
            return self.wanted_rows(x)
        return x

    def wanted_rows(self, x: Tensor) -> Tensor:
        """The rows of `x` `[n, n_tokens]` whose logits are wanted, unless it has only those already."""
        wanted = self.inputs.wanted
        return x if wanted is None or x.ne[1] == wanted.ne[0] else ops.get_rows(x, wanted)


def hooked(hook: Hook, name: str, x: Tensor) -> Tensor:
    """What the hook makes of `x`, in a form that can take its place and its name."""
    x.name = name
    new = hook(x)
    if not isinstance(new, Tensor):
        raise TypeError(f"the hook for {name} must return a Tensor built with ops, not {type(new).__name__}")
    if new.ne != x.ne:
        raise ShapeError(f"the hook for {name} must keep the shape of {describe(x)}, but gave {describe(new)}")
    can_stand_in = new.type is x.type and new.is_contiguous and not new.name
    return new if new is x or can_stand_in else new.cast(x.type)


@dataclass(frozen=True)
class LayerCache:
    """What `attention`, `causal_conv` and `delta_rule` need besides their operands."""

    index: int
    drops_rows: bool  # whether this layer may leave out the rows whose logits are not wanted
    shared: Pass


class Step:
    """The inputs of one pass: I32 `positions` and `tokens` `[n_tokens]`, and `cache[i]` for block i.

    `tokens` is None if the caller gave embeddings, and has 0 for a picture's tokens. If the pass has pictures and the
    network `has_grid_positions`, `grid` `[4 * n_tokens]` has all the times, then the rows, the columns and zeros.
    """

    def __init__(self, shared: Pass) -> None:
        self.positions = shared.inputs.positions
        self.tokens = shared.inputs.tokens
        self.grid = shared.inputs.grid
        self._shared = shared
        store = shared.store
        n_layer = store.n_layer if store else len(shared.layouts)
        n_head_layer = store.n_head_layer if store else 0
        dropping = None if shared.all_rows else n_layer - 1  # the block that drops the rows which are not wanted
        self.cache = [LayerCache(i, i == dropping, shared) for i in range(n_layer + n_head_layer)]

    def tap(self, name: str, x: Tensor, index: int | None = None) -> Tensor:
        """Names a tensor `name`, or `name-index`, for `trace` and hooks. Go on with the tensor that this returns.

        The tokens must be its last dimension.
        """
        return self._shared.tap(name if index is None else f"{name}-{index}", x)

    def wanted_rows(self, x: Tensor, index: int) -> Tensor:
        """In the last block, only the rows of `x` `[n, n_tokens]` whose logits are wanted; elsewhere, all of `x`."""
        return self._shared.wanted_rows(x) if self.cache[index].drops_rows else x

    def with_pictures(self, x: Tensor) -> Tensor:
        """The embeddings `[n_embd, n_tokens]`, with the tower's rows in place of those of a picture's tokens."""
        rows = self._picture_part(0, x.ne[0])
        is_text = self._shared.inputs.is_text
        return x if rows is None or is_text is None else x * is_text + rows

    def with_deepstack(self, x: Tensor, index: int) -> Tensor:
        """The result of block `index`, plus whatever the tower gives for that depth."""
        rows = self._picture_part(1 + index, x.ne[0])
        return x if rows is None else x + self.wanted_rows(rows, index)

    def _picture_part(self, part: int, n_embd: int) -> Tensor | None:
        pictures = self._shared.inputs.pictures
        if pictures is None or pictures.ne[0] <= part * n_embd:
            return None
        return pictures.view_2d(n_embd, pictures.ne[1], pictures.nb[1], part * n_embd * pictures.nb[0])

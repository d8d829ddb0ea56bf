"""What a model is given while it builds the graph for one micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from pyggml.errors import ShapeError
from pyggml.graph import ops
from pyggml.graph.tensor import Tensor, describe
from pyggml.kv.buffers import LayerBuffers

Hook = Callable[[Tensor], Tensor]


class Pass:
    """What the layers of one graph share. `hooks` rewrite named tensors, and those in `traced` will be read."""

    def __init__(self, hooks: Mapping[str, Sequence[Hook]], traced: Collection[str], *, flash: bool) -> None:
        self.hooks, self.traced, self.flash = hooks, traced, flash
        self.tensors: dict[str, Tensor] = {}
        self.writes: list[Tensor] = []  # these run even if no logit depends on them

    def watches(self, name: str) -> bool:
        """Whether this tensor has to exist, although a fused op could do without it."""
        return name in self.hooks or name in self.traced

    def tap(self, name: str, x: Tensor) -> Tensor:
        """Names the tensor, and gives what the hooks make of it."""
        for hook in self.hooks.get(name, ()):
            x.name, new = name, hook(x)
            if not isinstance(new, Tensor):
                raise TypeError(f"the hook for {name} must return a Tensor built with ops, not {type(new).__name__}")
            if new.ne != x.ne:
                raise ShapeError(f"the hook for {name} must keep the shape of {describe(x)}, but gave {describe(new)}")
            x = new if new is x or (new.type is x.type and new.is_contiguous and not new.name) else new.cast(x.type)
        x.name, self.tensors[name] = name, x
        return x


@dataclass(frozen=True)
class LayerCache:
    """All that `attention` needs besides its operands."""

    index: int
    buffers: LayerBuffers
    cells: Tensor  # [n_tokens]: where the new keys and values go
    mask: Tensor  # F16 [n_kv, n_tokens]
    wanted: Tensor | None  # in the last block, the rows whose logits are wanted, unless that is all of them
    shared: Pass


class Step:
    """The inputs of one pass: I32 `positions` `[n_tokens]`, and `cache[i]` for block i to hand to `attention`."""

    def __init__(
        self,
        shared: Pass,
        layers: Sequence[LayerBuffers],
        positions: Tensor,
        cells_and_masks: Mapping[int | None, tuple[Tensor, Tensor]],  # for each window
        wanted: Tensor | None,
    ) -> None:
        self.positions, self._shared = positions, shared
        self.cache = [
            LayerCache(i, layer, *cells_and_masks[layer.layout.window], wanted if layer is layers[-1] else None, shared)
            for i, layer in enumerate(layers)
        ]

    def tap(self, name: str, x: Tensor, index: int | None = None) -> Tensor:
        """Names a tensor `name`, or `name-index`, for `trace` and hooks. Go on with the tensor that this returns.

        The tokens must be its last dimension.
        """
        return self._shared.tap(name if index is None else f"{name}-{index}", x)

    def wanted_rows(self, x: Tensor, index: int) -> Tensor:
        """In the last block, only the rows of `x` `[n, n_tokens]` whose logits are wanted; elsewhere, all of `x`."""
        wanted = self.cache[index].wanted
        return x if wanted is None or x.ne[1] == wanted.ne[0] else ops.get_rows(x, wanted)

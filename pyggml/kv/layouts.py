"""What a layer can declare that it keeps between steps, and how much memory that takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyggml.errors import ShapeError
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import Type, row_size

NO_LIMIT = 1 << 62


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """What a layer keeps for each token: `n_head_kv` keys of `k_dim` values, and as many values of `v_dim`.

    With `v_in_k`, a value is the start of its key and takes no memory (MLA). With a `window`, a token sees only that
    many positions, its own included. `shift(k, deltas)` moves keys `[k_dim, n_head_kv, n]` by `[n]` positions; without
    it, `seq_add` is refused.
    """

    n_head_kv: int
    k_dim: int
    v_dim: int
    v_in_k: bool = False
    window: int | None = None
    shift: Callable[[Tensor, Tensor], Tensor] | None = None


@dataclass(frozen=True, kw_only=True)
class SharedLayout:
    """The layer keeps nothing, and attends to the keys and values of the earlier layer `source`."""

    source: int


@dataclass(frozen=True, kw_only=True)
class StateLayout:
    """The layer keeps a state for each sequence, whatever its length: parts of these `sizes`, in floats."""

    sizes: tuple[int, ...]


Layout = CacheLayout | SharedLayout | StateLayout | None


@dataclass(frozen=True, kw_only=True)
class CacheSize:
    """The options that decide how much memory a cache takes."""

    n_ctx: int
    n_ubatch: int
    n_seq_max: int
    type_k: Type
    type_v: Type
    swa_full: bool
    snapshot_bytes: int = 0
    n_together: int = 0  # the tokens of a picture that must share a pass, even if `n_ubatch` is less
    short_length: int = NO_LIMIT  # a longer sequence runs on the model's network for long ones

    def n_cells(self, window: int | None) -> int:
        """The cells of a layer with this window."""
        if not window or self.swa_full:
            return self.n_ctx
        return min(self.n_ctx, window * self.n_seq_max + max(self.n_ubatch, self.n_together))

    def bytes(self, layouts: Sequence[Layout]) -> tuple[int, int]:
        """The bytes of K and of V in all these layers."""
        cached = [layout for layout in layouts if isinstance(layout, CacheLayout)]
        sizes = [(self.n_cells(layout.window), *self._cell_bytes(layout)) for layout in cached]
        return sum(n * k for n, k, _ in sizes), sum(n * v for n, _, v in sizes)

    def _cell_bytes(self, layout: CacheLayout) -> tuple[int, int]:
        for option, type, n in (
            ("type_k", self.type_k, layout.k_dim),
            ("type_k", self.type_k, layout.v_dim) if layout.v_in_k else ("type_v", self.type_v, layout.v_dim),
        ):
            if n % type.block_size:
                raise ShapeError(
                    f"{option}={type} needs heads of a multiple of {type.block_size} values, not {n}; use f16"
                )
        v_bytes = 0 if layout.v_in_k else row_size(self.type_v, layout.v_dim * layout.n_head_kv)
        return row_size(self.type_k, layout.k_dim * layout.n_head_kv), v_bytes


def check_keys_and_values(layout: CacheLayout, k: Tensor, v: Tensor | None, n_tokens: int) -> None:
    """Refuses any that are not `[dim, n_head_kv, n_tokens]`, as the layout has them."""
    k_shape = (layout.k_dim, layout.n_head_kv, n_tokens, 1)
    v_shape = (layout.v_dim, layout.n_head_kv, n_tokens, 1)
    v_fits = v is None if layout.v_in_k else v is not None and v.ne == v_shape
    if k.ne != k_shape or not v_fits:
        raise ShapeError(f"attention: k {k!r} and v {v!r} do not fit {n_tokens} tokens of {layout}")


def attended_layers(layouts: Sequence[Layout]) -> dict[int, int]:
    """For each layer that attends, the layer that holds its keys and values."""
    sources = {i: i for i, layout in enumerate(layouts) if isinstance(layout, CacheLayout)}
    for i, layout in enumerate(layouts):
        if isinstance(layout, SharedLayout):
            if layout.source not in sources or layout.source >= i:
                raise ShapeError(f"layer {i} shares layer {layout.source}, which is no earlier layer with a cache")
            sources[i] = sources[layout.source]
    return sources

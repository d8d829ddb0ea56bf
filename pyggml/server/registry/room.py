"""What counts as short of memory, and which models have to go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from pyggml.system.cores import available_memory
from pyggml.system.memory import own_memory

USABLE_SHARE = 0.9  # of the memory; the rest is for requests' bodies and other programs
CACHE_SHARE = 0.25  # of what a model's weights leave: half of a lone model's, so that others fit beside it


class Tenant(Protocol):
    """A model that has room set aside for it."""

    n_bytes: int


T = TypeVar("T", bound=Tenant)


class Room:
    """At most `max_models` at once, which take at most `max_bytes`, and never more than the system has for them."""

    def __init__(self, max_models: int | None = None, max_bytes: int | None = None) -> None:
        self.max_models = max_models
        self.max_bytes = max_bytes
        self._without_models = own_memory()
        self.at_start = self.capacity()

    def capacity(self) -> int:
        """The bytes for all models together. It shrinks when other programs grow."""
        in_models = max(own_memory() - self._without_models, 0)
        usable = int(USABLE_SHARE * (available_memory() + in_models))
        return min(usable, self.max_bytes or usable)

    def cache_budget(self, weight_bytes: int) -> int:
        """It does not depend on what else is loaded, so a conversation that fitted still fits after a swap."""
        return int(CACHE_SHARE * max(self.at_start - weight_bytes, 0))

    def to_unload(self, n_bytes: int, tenants: Sequence[T]) -> list[T]:
        """The first of the tenants that have to go for a model of that size; all of them, if even that is too few."""
        capacity = self.capacity()

        def fits_without(leaving: list[T]) -> bool:
            staying = [tenant for tenant in tenants if tenant not in leaving]
            if self.max_models and len(staying) >= self.max_models:
                return False
            return n_bytes + sum(tenant.n_bytes for tenant in staying) <= capacity

        leaving: list[T] = []
        for tenant in tenants:
            if not fits_without(leaving):
                leaving.append(tenant)
        for tenant in leaving[::-1]:  # a small model is spared if a large one has to go anyway
            others = [other for other in leaving if other is not tenant]
            if fits_without(others):
                leaving = others
        return leaving

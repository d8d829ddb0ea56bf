"""Find out which linear layers an architecture makes of a model's matrices."""

from __future__ import annotations

from pyggml.formats import ModelFiles, families
from pyggml.formats.stored import Selection
from pyggml.nn.weights import Weights, rows_of_parts


class Survey(Weights):
    """Weights that note what the architecture asks of them, under full names. No weight is read.

    `layers` has the `(n_in, n_out)` of each weight that can take an adapter's factors.
    `splits` has, in order, each fused weight that was cut up, with its own sizes and the rows that each part got.
    """

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, repack=False)
        self.layers: dict[str, tuple[int, ...]] = {}
        self.splits: list[tuple[str, tuple[int, ...], dict[str, Selection]]] = []
        families.architecture_of(files)(self)

    def factors(self, name: str, *ne: int) -> None:
        """Notes the layer, unless it is a stack of experts."""
        if len(ne) == 2:
            self.layers[self._find(name)] = ne

    def split(self, name: str, *, groups: int = 1, **parts: int) -> None:
        """Notes the parts, if the model has the fused layer."""
        key = f"{self._prefix}{name}.weight"
        fused = self._tensors.get(key)
        super().split(name, groups=groups, **parts)
        if fused is not None and self._tensors.get(key) is not fused:
            selections = {f"{self._prefix}{part}.weight": rows for part, rows in rows_of_parts(parts, groups).items()}
            self.splits.append((key, fused.ne, selections))

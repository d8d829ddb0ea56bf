"""Weights that are still on disk. Nothing here reads a tensor until it is asked for."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyggml.formats.settings import Settings
from pyggml.graph import ops
from pyggml.graph.leaves import constant
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import BF16, F16, F32, Type, row_size

Bytes = NDArray[np.uint8]
Selection = slice | NDArray[np.intp]

_PRECISE = re.compile(
    r"ffn_gate_inp|\.(ssm_conv1d|ssm_norm|shortconv\.conv)\.|^(v\.)?position_embd\.|^token_types\.|\.(bias|ssm_[ad])$"
)


@dataclass(frozen=True)
class StoredTensor:
    """A weight's type and sizes (ggml order), and a function that reads its bytes in ggml's layout."""

    type: Type
    ne: tuple[int, ...]
    read: Callable[[], Bytes]
    unconverted: StoredTensor | None = None  # what `converted` made it from

    @classmethod
    def of(cls, values: ArrayLike, type: Type = F32) -> StoredTensor:
        """Numbers that are at hand, as a type of floats."""
        array = np.asarray(values, type.dtype, order="C")
        return cls(type, array.shape[::-1], lambda: as_bytes(array))

    @classmethod
    def stacked(cls, parts: Sequence[StoredTensor]) -> StoredTensor:
        """Tensors of one type and shape, along a new outermost dimension."""
        return cls(parts[0].type, (*parts[0].ne, len(parts)), lambda: np.concatenate([part.read() for part in parts]))

    @classmethod
    def product(cls, a: StoredTensor, b: StoredTensor) -> StoredTensor:
        """The F32 matrix `[n, m]` that does what `a` `[n, r]` and then `b` `[r, m]` do."""
        ne = (a.ne[0], *b.ne[1:])
        return cls(F32, ne, lambda: as_bytes(ops.mul_mat(a.transposed().leaf(), b.leaf()).raw()))

    @property
    def nbytes(self) -> int:
        """The size of the stored values."""
        return row_size(self.type, math.prod(self.ne))

    def floats(self) -> NDArray[np.float32]:
        """The values as a new float32 array, in NumPy's order."""
        values: NDArray[Any]
        if self.type is BF16:  # the upper half of a float32
            values = np.left_shift(self.read().view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        elif self.type.is_quantized:
            values = self.converted(F32).read().view(np.float32)
        else:
            values = self.read().view(self.type.dtype)
        return values.astype(np.float32).reshape(self.ne[::-1])

    def converted(self, type: Type) -> StoredTensor:
        """The same weight in another type, converted each time that it is read."""

        def read() -> Bytes:
            return as_bytes(self.leaf().cast(type).raw())

        return self if type is self.type else StoredTensor(type, self.ne, read, self)

    def leaf(self, name: str = "", *, repack: bool = False) -> Tensor:
        """The weight as a read-only tensor."""
        return constant(self.type, self.ne, self.read, name=name, repack=repack)

    def plus(self, change: StoredTensor) -> StoredTensor:
        """The sum, in F16 unless this is F32. Rounding to fewer bits would lose a small change."""
        type = F32 if self.type is F32 else F16

        def read() -> Bytes:
            total = self.leaf().cast(F32) + change.leaf()
            return as_bytes(total.cast(type).raw())

        return StoredTensor(type, self.ne, read)

    def mapped(self, function: Callable[[NDArray[np.float32]], ArrayLike]) -> StoredTensor:
        """What a NumPy function makes of the values, as F32 of the same sizes."""
        return StoredTensor(F32, self.ne, lambda: as_bytes(np.asarray(function(self.floats()), np.float32)))

    def take(self, selection: Selection, dim: int) -> StoredTensor:
        """A slice, or the given indices, along `ne[dim]`. A block format's rows cannot be cut."""
        if self.unconverted and dim:  # so that each part of a fused matrix converts only its own rows
            return self.unconverted.take(selection, dim).converted(self.type)
        n = len(range(self.ne[dim])[selection] if isinstance(selection, slice) else selection)

        def read() -> Bytes:
            outer_shape = self.ne[dim:][::-1]  # in NumPy's order, so `dim` is the last of these
            return as_bytes(self._elements().reshape(*outer_shape, -1)[..., selection, :])

        return StoredTensor(self.type, (*self.ne[:dim], n, *self.ne[dim + 1 :]), read)

    def transposed(self) -> StoredTensor:
        """`[n, m, ...]` as `[m, n, ...]`. That crosses a block format's blocks, so it gives F16."""
        source = self.converted(F16) if self.type.is_quantized else self

        def read() -> Bytes:
            return as_bytes(source._elements().reshape(self.ne[::-1]).swapaxes(-1, -2))

        return StoredTensor(source.type, (self.ne[1], self.ne[0], *self.ne[2:]), read)

    def reshaped(self, *ne: int) -> StoredTensor:
        """The same bytes with other sizes."""
        return StoredTensor(self.type, ne, self.read)

    def _elements(self) -> NDArray[Any]:
        return self.read().view(np.uint8 if self.type.is_quantized else f"u{self.type.type_size}")


@dataclass(frozen=True)
class ModelFiles:
    """A model's settings and weights under GGUF's names, wherever they came from.

    `paths` are the files that hold the weights. `folder` is set for a checkpoint, whose tokenizer has its own files.
    A checkpoint that is `headless` has no output layer, tied or not, and can only embed.
    `read_as_earlier` gives the model that saved states of versions 1 and 2 name: a checkpoint without its draft head,
    which also moves a mix's types, and with an adapter merged before any conversion.
    """

    name: str
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    paths: tuple[Path, ...] = ()
    folder: Path | None = None
    headless: bool = False
    read_as_earlier: Callable[[], ModelFiles] | None = None

    @property
    def settings(self) -> Settings:
        """The architecture's own metadata, without its prefix."""
        prefix = f"{self.metadata.get('general.architecture')}."
        own = {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}
        return Settings(own, self.name)

    def renamed(self, architecture: str) -> ModelFiles:
        """The model with another name for its architecture, and so for the prefix of its settings."""
        old = f"{self.metadata['general.architecture']}."
        others = {key: value for key, value in self.metadata.items() if not key.startswith(old)}
        bare = replace(self, metadata=others | {"general.architecture": architecture})
        return bare.changed(dict(self.settings.values))

    def changed(self, settings: dict[str, Any], tensors: dict[str, StoredTensor] | None = None) -> ModelFiles:
        """The model with these `settings` set, or removed if they are None, and with `tensors` for all of its own."""
        metadata = self.metadata | {f"{self.metadata['general.architecture']}.{k}": v for k, v in settings.items()}
        metadata = {key: value for key, value in metadata.items() if value is not None}
        return replace(self, metadata=metadata, tensors=self.tensors if tensors is None else tensors)


def keeps_precision(name: str, tensor: StoredTensor) -> bool:
    """Whether a weight belongs in F32: vectors, biases, convolutions, position tables, and what chooses experts."""
    return len(tensor.ne) == 1 or bool(_PRECISE.search(name))


def as_bytes(array: NDArray[Any]) -> Bytes:
    """An array's values as one contiguous run of bytes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

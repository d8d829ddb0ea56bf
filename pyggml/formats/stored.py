"""Weights that are still on disk. Nothing here reads a tensor until it is asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyggml.graph.leaves import constant
from pyggml.graph.types import BF16, F16, F32, FLOATS, Q4_0, Q8_0, Type, row_size

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class StoredTensor:
    """A weight's type and sizes (ggml order), and a function that reads its bytes in ggml's layout."""

    type: Type
    ne: tuple[int, ...]
    read: Callable[[], Bytes]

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
            return as_bytes(constant(self.type, self.ne, self.read, repack=False).cast(type).raw())

        return self if type is self.type else StoredTensor(type, self.ne, read)


@dataclass(frozen=True)
class ModelFiles:
    """A model's settings and weights under GGUF's names, wherever they came from.

    `paths` are the files that hold the weights. `folder` is set for a checkpoint, whose tokenizer has its own files.
    """

    name: str
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    paths: tuple[Path, ...] = ()
    folder: Path | None = None

    def converted(self, type: Type) -> ModelFiles:
        """The model with its matrices in `type`. Norms, biases and expert routers stay as they are."""
        output = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"

        def type_for(name: str, tensor: StoredTensor) -> Type:
            if len(tensor.ne) == 1 or is_router(name) or not (tensor.type in FLOATS or tensor.type.is_quantized):
                return tensor.type
            if tensor.ne[0] % type.block_size:
                return F16 if tensor.type is F32 else tensor.type
            return Q8_0 if type is Q4_0 and name == output else type  # four bits cost most in the output layer

        return replace(self, tensors={name: t.converted(type_for(name, t)) for name, t in self.tensors.items()})


def is_router(name: str) -> bool:
    """Whether the matrix chooses experts. Rounding it would change the choice, so it is kept in F32."""
    return name.endswith("ffn_gate_inp.weight")


def as_bytes(array: NDArray[Any]) -> Bytes:
    """An array's values as one contiguous run of bytes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

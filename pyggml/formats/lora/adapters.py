"""Put a LoRA adapter on a model: from a PEFT folder or a GGUF file, on a checkpoint or a GGUF base.

The adapter joins the model's own tensors. For a weight W `[n_in, n_out]` it has `W.lora_a` `[n_in, r]` and `W.lora_b`
`[r, n_out]`, which already holds the scale, in the order of W's rows and columns. `nn.Weights` gives them to layers.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from pyggml.errors import ModelError
from pyggml.formats import families
from pyggml.formats.lora.readers import read_adapter
from pyggml.formats.mixes import Mix
from pyggml.formats.stored import Bytes, ModelFiles, StoredTensor, as_bytes
from pyggml.formats.stores.locate import Source, locate_adapter
from pyggml.graph import leaves, ops
from pyggml.graph.types import F16, F32, FLOATS

_PIECE = 1 << 21  # the values merged at a time
_F16_MAX = 65504


def with_adapter(files: ModelFiles, source: Source, mix: Mix | None = None, *, merges: bool = False) -> ModelFiles:
    """The model, converted to `mix`, with the adapter's weights beside its own. `merges` adds them to floats first."""
    path = locate_adapter(source)
    pairs, whole = read_adapter(path, files)
    if not pairs:
        raise ModelError(f"{path} holds no LoRA weights for a text model")
    tensors = dict(files.tensors)
    digest = hashlib.sha256()
    for name, tensor in whole.items():
        _check_replacement(files, name, tensor, path)
        tensors[name] = tensor
        digest.update(tensor.read().data)

    # The factors may be read at every step, so they are no more precise than a model needs.
    type = F32 if all(tensor.type is F32 for tensor in files.tensors.values()) else F16
    apart: dict[str, StoredTensor] = {}
    deltas: dict[str, StoredTensor] = {}  # for the weights that an upgrade has cut up
    for name, pair in sorted(pairs.items()):
        if not all(np.all(np.abs(factor) < _F16_MAX) for factor in pair):
            raise ModelError(f"{path} is damaged: its weights for {name} are not finite, or are huge")
        a, b = (StoredTensor.of(factor, type) for factor in pair)
        digest.update(name.encode() + a.read().tobytes() + b.read().tobytes())
        base = tensors.get(name)
        change = StoredTensor.product(a, b)
        parts = {name: change}
        if not base:  # an upgrade may have cut the base's weight up, and then does the same to the change
            parts = families.upgraded(replace(files, tensors=parts)).tensors
        if merges and base and name.startswith("blk.") and base.type in FLOATS and base.ne == change.ne:
            tensors[name] = merged(base, a, b)
        elif name in parts:
            apart |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        elif all(part in tensors and tensors[part].ne == delta.ne for part, delta in parts.items()):
            deltas |= parts
        else:
            raise ModelError(f"{path} does not fit {files.name}, which has no {name} of its sizes")
    # A saved state knows weights only by samples, and two steps of one training run may differ little.
    files = files.changed({"adapter_digest": digest.hexdigest()}, tensors)
    if merges:
        files = _plus(files, deltas)
    if mix:
        files = mix.applied(files)
    if not merges:
        files = _plus(files, deltas)
    return replace(files, tensors=files.tensors | apart)


def _plus(files: ModelFiles, deltas: dict[str, StoredTensor]) -> ModelFiles:
    sums = {name: files.tensors[name].plus(delta) for name, delta in deltas.items()}
    return replace(files, tensors=files.tensors | sums)


def _check_replacement(files: ModelFiles, name: str, tensor: StoredTensor, path: Path) -> None:
    """A weight that was trained whole must have the sizes of the model's own."""
    is_tied = name == "output.weight" and name not in files.tensors
    base = files.tensors.get("token_embd.weight" if is_tied else name)
    if base is None or base.ne != tensor.ne:
        has = f"has {list(base.ne)}" if base else "lacks it"
        raise ModelError(f"{path} does not fit {files.name}: it replaces {name} {list(tensor.ne)}; the model {has}")


def merged(base: StoredTensor, a: StoredTensor, b: StoredTensor) -> StoredTensor:
    """The weight with an adapter's change in it: F32 if it was, or else F16, since fewer bits would lose the change."""
    type = F32 if base.type is F32 else F16
    *inner, n = base.ne  # n counts a matrix's rows, or a stack's matrices

    def read() -> Bytes:
        rows = base.read().reshape(n, -1)
        left = a.transposed().floats()
        right = b.floats()
        result = np.empty(base.ne[::-1], type.dtype)
        step = max(1, _PIECE // math.prod(inner))
        for start in range(0, n, step):
            piece = slice(start, start + step)
            old = leaves.constant(base.type, (*inner, len(rows[piece])), rows[piece].ravel, repack=False)
            left_piece = left[piece] if left.ndim == 3 else left  # in a stack, each matrix has its own A
            change = ops.mul_mat(leaves.tensor(left_piece), leaves.tensor(right[piece]))
            result[piece] = (change + old.cast(F32)).cast(type).numpy()
        return as_bytes(result)

    return StoredTensor(type, base.ne, read)

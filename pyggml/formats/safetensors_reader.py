"""Map a checkpoint's safetensors files, one or sharded, without copying them."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import numpy as np

from pyggml.errors import ModelError
from pyggml.formats.mapped import MappedFile
from pyggml.formats.settings import Settings
from pyggml.formats.stored import Bytes, StoredTensor
from pyggml.graph.types import FLOATS, Type

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 16 << 20


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the checkpoint's weights. They may be missing."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE]
    index = Settings.read(folder / INDEX)
    shards = index.section("weight_map")
    names = sorted({shards.get(tensor, str) for tensor in shards.values})
    if not names or any(Path(name).name != name for name in names):
        raise index.error("weight_map should name files in the same folder")
    return [folder / name for name in names]


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors under their own names, with sizes in ggml order."""
    from safetensors import SafetensorError, safe_open

    file = MappedFile(path)
    data_start = 8 + int.from_bytes(file.data[:8], "little")
    if data_start > len(file.data):
        raise file.cut_off("the header")
    if data_start > MAX_HEADER_BYTES:
        raise ModelError(f"{path} is damaged: its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        with safe_open(path, "numpy") as checked:  # the library checks every size and offset, but only reads copies
            names = checked.keys()
    except SafetensorError as error:
        raise ModelError(f"{path} is cut off or damaged ({error}); download it again") from error

    header, tensors = json.loads(file.data[8:data_start]), {}
    for name in names:
        dtype, shape, (start, end) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
        if (type := Type.__members__.get(dtype)) not in FLOATS or type is None:
            raise ModelError(f"{path}: tensor {name!r} has type {dtype}; a checkpoint must hold F32, F16 or BF16")
        tensors[name] = StoredTensor(type, tuple(shape[::-1]), partial(_read, file, data_start + start, end - start))
    return tensors


def _read(file: MappedFile, offset: int, size: int) -> Bytes:
    view = file.read(offset, size)
    return np.array(view) if offset % 4 else view  # early writers did not align the data

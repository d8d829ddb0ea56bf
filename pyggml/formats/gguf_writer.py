"""Write a model as one GGUF file, a tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from pyggml.formats.stored import ModelFiles


def write_gguf(files: ModelFiles, path: Path, progress: Callable[[int], object] = lambda n_bytes: None) -> None:
    """The file appears at `path` only once it is whole. `progress` is told the size of each tensor that is written."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    writer = GGUFWriter(partial, files.metadata["general.architecture"])
    for key, value in files.metadata.items():
        if key not in ("general.architecture", "general.alignment") and value != []:
            writer.add_key_value(key, value, _value_type(value))
    for name, tensor in files.tensors.items():
        # Given bytes as the dtype, the writer would take the shape to be in bytes too.
        kind = GGMLQuantizationType(tensor.type.value)
        writer.add_tensor_info(name, tensor.ne[::-1], np.dtype(np.float32), tensor.nbytes, kind)
    try:
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in files.tensors.values():
                writer.write_tensor_data(tensor.read())
                progress(tensor.nbytes)
        finally:
            writer.close()
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _value_type(value: Any) -> GGUFValueType:
    """llama.cpp insists on UINT32 for sizes and ids; for the rest, the library's choice is the usual one."""
    if type(value) is int:
        return (
            GGUFValueType.UINT32 if 0 <= value < 2**32 else GGUFValueType.UINT64 if value > 0 else GGUFValueType.INT64
        )
    return GGUFValueType.get_type(value)

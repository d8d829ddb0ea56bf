"""The block formats. Each quantized `Type` has a file here, named after it, that defines `FORMAT`."""

import importlib

from pyggml.cpu.kernels.formats.block import Format
from pyggml.graph.types import QUANTIZED, Type

FORMATS: dict[Type, Format] = {
    type: importlib.import_module(f"{__name__}.{type.name.lower()}").FORMAT for type in QUANTIZED
}

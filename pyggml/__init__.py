"""A ggml-style compute graph, and an LLM runtime that stands on it."""

import importlib as _importlib
import typing as _typing

from pyggml.errors import ContextFullError, Error, InternalError, ModelError, ShapeError, ToolCallError
from pyggml.graph import ops as _ops
from pyggml.graph.graph import Graph
from pyggml.graph.leaves import (
    constant,
    element_size,
    new_tensor,
    new_tensor_1d,
    new_tensor_2d,
    new_tensor_3d,
    new_tensor_4d,
    quantize,
    set_name,
    tensor,
)
from pyggml.graph.ops import *  # noqa: F403
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import (
    BF16,
    F16,
    F32,
    I32,
    I64,
    IQ1_M,
    IQ1_S,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Type,
    row_size,
)
from pyggml.system import log as _log  # noqa: F401 - it sets up the logger
from pyggml.system.memory import uncollected as _uncollected

if _typing.TYPE_CHECKING:
    from pyggml.formats.plain_gguf import read_gguf
    from pyggml.graph.gradients.backward import grad
    from pyggml.runtime import LLM, Completion, Context, Encoder, Model, load
    from pyggml.text import Tokenizer
    from pyggml.train.run import finetune

__version__ = "0.1.0"

__all__ = [
    "BF16",
    "F16",
    "F32",
    "I32",
    "I64",
    "IQ1_M",
    "IQ1_S",
    "IQ2_S",
    "IQ2_XS",
    "IQ2_XXS",
    "IQ3_S",
    "IQ3_XXS",
    "IQ4_NL",
    "IQ4_XS",
    "LLM",
    "MXFP4",
    "Q2_K",
    "Q3_K",
    "Q4_0",
    "Q4_1",
    "Q4_K",
    "Q5_0",
    "Q5_1",
    "Q5_K",
    "Q6_K",
    "Q8_0",
    "Completion",
    "Context",
    "ContextFullError",
    "Encoder",
    "Error",
    "Graph",
    "InternalError",
    "Model",
    "ModelError",
    "ShapeError",
    "Tensor",
    "Tokenizer",
    "ToolCallError",
    "Type",
    "constant",
    "element_size",
    "finetune",
    "grad",
    "load",
    "new_tensor",
    "new_tensor_1d",
    "new_tensor_2d",
    "new_tensor_3d",
    "new_tensor_4d",
    "quantize",
    "read_gguf",
    "row_size",
    "set_name",
    "tensor",
]
__all__ += _ops.__all__

# These are imported on first use, so that a script starts sooner without those that it does not need.
_MODULE_OF = {
    **dict.fromkeys(("LLM", "Completion", "Context", "Encoder", "Model", "load"), "pyggml.runtime"),
    "Tokenizer": "pyggml.text",
    "finetune": "pyggml.train.run",
    "grad": "pyggml.graph.gradients.backward",
    "read_gguf": "pyggml.formats.plain_gguf",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name in _MODULE_OF:
            with _uncollected():
                globals()[name] = getattr(_importlib.import_module(_MODULE_OF[name]), name)
            return globals()[name]
        if name in ("nn", "text"):
            return _importlib.import_module(f"pyggml.{name}")
        raise AttributeError(f"module 'pyggml' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})

"""A ggml-style compute graph, and an LLM runtime that stands on it."""

from pyggml.errors import ContextFullError, Error, ModelError, ShapeError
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
from pyggml.text import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "BF16",
    "F16",
    "F32",
    "I32",
    "I64",
    "IQ4_NL",
    "IQ4_XS",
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
    "ContextFullError",
    "Error",
    "Graph",
    "ModelError",
    "ShapeError",
    "Tensor",
    "Tokenizer",
    "Type",
    "constant",
    "element_size",
    "new_tensor",
    "new_tensor_1d",
    "new_tensor_2d",
    "new_tensor_3d",
    "new_tensor_4d",
    "quantize",
    "row_size",
    "set_name",
    "tensor",
]
__all__ += _ops.__all__

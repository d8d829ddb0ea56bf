"""The rules that users give their custom ops."""

from __future__ import annotations

from pyggml.errors import Error, ShapeError
from pyggml.graph.ops.custom import CUSTOM_OPS, Custom
from pyggml.graph.tensor import Tensor, describe
from pyggml.graph.types import F32, FLOATS


def _custom(node: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
    backward = Custom(*node.params).backward
    op = "custom_4d" if node.op == "custom" else node.op
    if backward is None:
        raise Error(
            f"grad: the loss depends on {describe(node)}, and this {op} has no backward rule; "
            "give it one with `backward=lambda g, result, *operands: ...`"
        )
    returned = backward(g if g.is_contiguous else g.cont(), node, *node.src)
    parts = returned if isinstance(returned, tuple | list) else [returned]
    whose = f"the backward rule of the {op} that gives {describe(node)}"
    if returned is None or len(parts) != len(node.src):
        got = "None" if returned is None else len(parts)
        raise ShapeError(f"{whose} must return one gradient for each of {len(node.src)} operands, not {got}")
    return tuple(_checked(whose, part, source) for part, source in zip(parts, node.src, strict=True))


def _checked(whose: str, part: object, source: Tensor) -> Tensor | None:
    if part is None:
        return None
    if not isinstance(part, Tensor):
        raise TypeError(f"{whose} must build lazy tensors with ops, custom ones if need be, not {type(part).__name__}")
    if part.ne != source.ne or part.type not in FLOATS:
        raise ShapeError(f"{whose} must give floats in the shape of {describe(source)}, not {describe(part)}")
    return part if part.type is F32 else part.cast(F32)


RULES = dict.fromkeys(CUSTOM_OPS, _custom)

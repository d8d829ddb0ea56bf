"""The exceptions that pyggml raises on purpose."""


class Error(Exception):
    """Base class of pyggml's own errors."""


class ShapeError(Error, ValueError):
    """An op was given operands whose shapes, types, strides or indices do not fit."""


class ModelError(Error):
    """A model, tokenizer or saved state is missing, damaged or not supported."""


class ContextFullError(Error):
    """The KV cache has no room for the tokens, or has dropped cells that the call needs. Nothing was changed."""


class InternalError(Error):
    """pyggml or the machine failed, through no fault of the input. The same call may work when it is made again."""


class ToolCallError(Error, ValueError):
    """A model called a tool with arguments that do not fit its parameters. The tool was not run."""

"""The model architectures, one a file, and the table in which the runtime finds them by GGUF's name."""

from pyggml import nn

from .deepseek2 import DeepSeek2
from .gemma2 import Gemma2
from .gemma3 import Gemma3
from .llama import Llama
from .qwen2 import Qwen2
from .qwen3 import Qwen3

__all__ = ["register"]

ARCHITECTURES: dict[str, type[nn.Transformer]] = {
    "deepseek2": DeepSeek2,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def register(name: str, architecture: type[nn.Transformer]) -> None:
    """From now on, loads files whose `general.architecture` is `name` with this subclass of `nn.Transformer`."""
    if not (isinstance(name, str) and isinstance(architecture, type) and issubclass(architecture, nn.Transformer)):
        raise TypeError(f"register takes a name and a subclass of nn.Transformer, not {name!r} and {architecture!r}")
    ARCHITECTURES[name] = architecture

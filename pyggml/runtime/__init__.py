"""Running models: `Model` holds weights, `Context` a cache, `LLM` serves requests for text, and `Encoder` embeds."""

from pyggml.runtime.context import Context
from pyggml.runtime.encoder import Encoder
from pyggml.runtime.llm import LLM, Stream
from pyggml.runtime.model import Model, load
from pyggml.runtime.request import Completion
from pyggml.runtime.sampling import TokenLogprob

__all__ = ["LLM", "Completion", "Context", "Encoder", "Model", "Stream", "TokenLogprob", "load"]

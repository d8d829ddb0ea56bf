"""Running models. From the top:

llm.py        `LLM`: text in, text out
engine/       its scheduler, requests, samplers and streams
speculate/    drafts
embed/        `Encoder`
model.py      `load` and `Model`, which makes contexts; loaded.py has its weights, and lengths.py a cache's default size
              fingerprints.py tells models apart for saved states
context.py    `Context`: token ids in, logits out
inspect/      traces and interventions
forward/      one pass over the weights
"""

from pyggml.runtime.context import Context
from pyggml.runtime.embed.encoder import Encoder
from pyggml.runtime.engine.completion import Completion
from pyggml.runtime.engine.sampling import TokenLogprob
from pyggml.runtime.engine.stream import Stream
from pyggml.runtime.llm import LLM
from pyggml.runtime.model import Model, load

__all__ = ["LLM", "Completion", "Context", "Encoder", "Model", "Stream", "TokenLogprob", "load"]

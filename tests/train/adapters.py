"""Bases in either format, and adapters that change them."""

from pyggml.formats import open_model
from pyggml.formats.gguf.writer import write_gguf
from pyggml.train.adapter import Adapter
from tests.train import peft_cases as cases


def base(name, format, scratch):
    """A family's "checkpoint" or "gguf" file. The variants have none from llama.cpp's converter, so ours makes one."""
    folder = cases.checkpoint(name, scratch)
    if format == "checkpoint":
        return folder
    if name in cases.VARIANTS:
        write_gguf(open_model(folder), folder / "model.gguf")
    return folder / "model.gguf"


def random_adapter(model, **options):
    adapter = Adapter(model, rank=cases.RANK, alpha=cases.ALPHA, **options)
    for name, leaf in adapter.parameters.items():
        adapter.values[adapter.slices[name]] = cases.factor(name, (leaf.ne[1], leaf.ne[0])).reshape(-1)
    return adapter

"""GGUF's names for a checkpoint's weights."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

EXPERT = re.compile(r"(?<=experts\.)(\d{1,9})\.")

_NAME = re.compile(
    r"(?:(?:language_model|text_model|model|transformer)\.)*"
    r"(?:(?P<stack>[a-z_.]+?)\.(?P<layer>\d{1,9})\.)?(?P<module>.+?)(?:[._](?P<suffix>weight|bias))?",
    re.DOTALL,
)

# The gguf package takes a tenth of a second to import, which the most common models are spared.
USUAL = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "gate_up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
}


def gguf_name(name: str, own: Mapping[str, str], architecture: str) -> str | None:
    """Looks a weight's module up in a family's `own` names, in the usual ones, and in the gguf package's map.

    A parameter that is neither a weight nor a bias gets its own name as it is, and any other name with `.weight`.
    """
    match = _NAME.fullmatch(name) if len(name) <= 256 else None
    if not match:
        return None
    stack = match["stack"]
    layer = match["layer"]
    module = EXPERT.sub("", match["module"])
    suffix = match["suffix"]
    block = "" if layer is None else f"blk.{int(layer)}."
    if suffix is None and module in own:
        return block + own[module]
    found = own.get(module) or USUAL.get(module)
    if found is None:
        known = _package_names(architecture)
        first = module if layer is None else f"{stack}.0.{module}"
        found = known.get(f"model.{first}") or known.get(first) or known.get(f"transformer.{first}")
    if found is None:
        return None
    return f"{block}{found}.{suffix or 'weight'}"


@functools.cache
def _package_names(architecture: str) -> dict[str, str]:
    """For an architecture that the package does not know, the names of all that it does."""
    import gguf

    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}.get(architecture)
    kinds = gguf.MODEL_TENSORS.get(number) if number is not None else None
    found = {}
    for table in (gguf.TensorNameMap.block_mappings_cfg, gguf.TensorNameMap.mappings_cfg):
        for kind, names in reversed(table.items()):  # of two kinds with one name, the earlier is the more common
            if kinds is None or kind in kinds:
                for name in names:
                    found[name.format(bid=0)] = gguf.TENSOR_NAMES[kind].removeprefix("blk.{bid}.")
    return found

"""The bodies of /api/tags, /api/ps and /api/show. They come from the models' headers, and load none."""

from __future__ import annotations

import hashlib
import math
import re
from typing import Any, ClassVar

from pyggml.api.asks import Json
from pyggml.api.errors import ApiError
from pyggml.api.fields import Fields
from pyggml.api.models import Catalog, Header, Offer

# The release of Ollama whose API this follows. Clients compare it with the least that they need.
VERSION = "0.32.0"

_NEVER = "2200-01-01T00:00:00Z"  # a model is unloaded for room, and not by the clock
_SPEAKS_OF_THOUGHTS = re.compile(r"<think>|\[THINK\]|thinking|reasoning_(?:content|effort)")
_TAKES_SUFFIX = "{# .Suffix #}"  # Continue looks for this word in the template, and not at the capabilities


class ShowAsk(Fields):
    """The body of /api/show."""

    unused: ClassVar = frozenset(("verbose", "system", "template", "options"))

    model: str = ""
    name: str = ""  # the older spelling, beside which Ollama's own client sends an empty `model`


def tags(catalog: Catalog) -> Json:
    """Every model that can be read."""
    models = [
        _entry(offer, header) | {"modified_at": offer.modified.isoformat(), "capabilities": _capabilities(header)}
        for offer, header in _readable(catalog.offers())
    ]
    return {"models": models}


def running(catalog: Catalog) -> Json:
    """Those that are loaded."""
    loaded = [offer for offer in catalog.offers() if offer.is_loaded]
    models = [
        _entry(offer, header) | {"expires_at": _NEVER, "size_vram": 0, "context_length": offer.max_tokens}
        for offer, header in _readable(loaded)
    ]
    return {"models": models}


def shown(catalog: Catalog, ask: ShowAsk) -> Json:
    """One model. Clients fit their prompts to its context length, so that is the server's own wherever it is known."""
    offer = catalog.find(ask.model or ask.name)
    header = offer.header
    info = {key: value for key, value in header.metadata.items() if _is_plain(value) and "chat_template" not in key}
    info["general.name"] = offer.name  # a checkpoint's own is its folder's, which may be a hash
    if header.n_parameters:
        info["general.parameter_count"] = header.n_parameters
    n_ctx = offer.max_tokens or header.max_tokens
    if n_ctx:
        info[f"{_family(header)}.context_length"] = n_ctx
    return {
        "modelfile": f"FROM {offer.name}\n",
        "parameters": f"num_ctx {n_ctx}" if n_ctx else "",
        "template": (header.chat_template or "") + (_TAKES_SUFFIX if header.fills_gaps else ""),
        "details": _details(header),
        "model_info": info,
        "capabilities": _capabilities(header),
        "modified_at": offer.modified.isoformat(),
    }


def _readable(offers: list[Offer]) -> list[tuple[Offer, Header]]:
    """Clients ask /api/show for each model in the list, and some give up on all if one fails."""
    readable = []
    for offer in offers:
        try:
            readable.append((offer, offer.header))
        except ApiError:
            continue
    return readable


def _entry(offer: Offer, header: Header) -> Json:
    """Clients tell models apart by the digest. Hashing the weights would take minutes."""
    identity = repr((offer.name, offer.n_bytes, offer.modified.timestamp()))
    return {
        "name": offer.name,
        "model": offer.name,
        "size": offer.n_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(header),
    }


def _details(header: Header) -> Json:
    return {
        "parent_model": "",
        "format": "gguf" if "tokenizer.ggml.model" in header.metadata else "safetensors",
        "family": _family(header),
        "families": [_family(header)],
        "parameter_size": _rounded(header.n_parameters),
        "quantization_level": _quantization(header),
    }


def _capabilities(header: Header) -> list[str]:
    """Any chat can have tools: a template that knows none gets a generic format."""
    template = header.chat_template or ""
    has = {
        "completion": header.generates,
        "tools": header.generates and template,
        "insert": header.fills_gaps,
        "vision": header.sees,
        "thinking": header.generates and _SPEAKS_OF_THOUGHTS.search(template),
        "embedding": header.embeds,
    }
    return [name for name, is_so in has.items() if is_so]


def _family(header: Header) -> str:
    return str(header.metadata.get("general.architecture", ""))


def _quantization(header: Header) -> str:
    from gguf import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}  # MOSTLY_Q4_K_M, ALL_F32
    file_type = header.metadata.get("general.file_type")
    return (isinstance(file_type, int) and names.get(file_type)) or header.weight_type.upper()


def _rounded(n_parameters: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if n_parameters >= size:
            return f"{n_parameters / size:.1f}{unit}"
    return ""


def _is_plain(value: Any) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int)

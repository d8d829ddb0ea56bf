"""The body of llama-server's /props, from which clients learn the context's length and whether the model sees."""

from __future__ import annotations

from pyggml.api.asks import Json
from pyggml.api.models import Offer


def props(offer: Offer) -> Json:
    """Clients take the model's name from `model_path`, so that is what it holds, and no path of the server's."""
    header = offer.header
    return {
        "default_generation_settings": {"n_ctx": offer.max_tokens or header.max_tokens, "params": {}},
        "total_slots": 1,  # clients divide the context by this, and one request may have all of it
        "model_alias": offer.name,
        "model_path": offer.name,
        "modalities": {"vision": header.sees, "video": False, "audio": False},
        "chat_template": header.chat_template or "",
        "endpoint_slots": False,
        "endpoint_props": False,  # whether a POST may change them
        "endpoint_metrics": True,
        "build_info": "pyggml",
        "is_sleeping": not offer.is_loaded,
    }
